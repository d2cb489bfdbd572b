//! Setting CPU and memory limits, and reading what came of them.

use std::io;
use std::path::{Path, PathBuf};

use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::cpuset::CpuSetController;
use cgroups_rs::fs::memory::MemController;
use governor::text::join;

use super::{Branch, Cgroup, keyed};

/// The kernel's default period.
pub(super) const QUOTA_PERIOD_MICROS: u64 = 100_000;
const MAX_WEIGHT: u64 = 10_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    /// Its CPU set is left alone if this is empty.
    pub cores: Vec<u32>,
    /// Whether those cores are its own, with a quota of as many.
    pub owns_cores: bool,
    /// Processes and threads.
    pub tasks: Option<u64>,
}

/// A declared core outweighs a hundred builds that declare none, which makes it a guarantee and
/// still lets them use it while it is idle.
pub fn cpu_weight(own_cores: usize) -> u64 {
    (1000 * own_cores as u64).clamp(10, MAX_WEIGHT)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutOfMemory {
    AtOwnLimit,
    /// In the pool around it, or on the whole host.
    Above,
}

impl Branch {
    pub(super) fn controller<C>(&self, new: fn(PathBuf, PathBuf, bool) -> C) -> C {
        new(self.directory.clone(), self.directory.clone(), self.unified)
    }

    fn offers(&self, file: &str) -> bool {
        self.directory.join(file).exists()
    }
}

fn limit_or_none(limit: Option<u64>) -> i64 {
    limit.and_then(|limit| i64::try_from(limit).ok()).unwrap_or(-1)
}

impl Cgroup {
    /// For the cgroup of one build.
    pub fn apply(&self, limits: &Limits) -> io::Result<()> {
        if let Some(branch) = self.branch("memory") {
            if branch.unified {
                // A build that lost one process could still finish, with the wrong result.
                branch.write("memory.oom.group", "1")?;
            }
            if let Some(bytes) = limits.memory_bytes {
                limit_memory_and_swap(branch, bytes).map_err(io::Error::other)?;
            }
        }
        self.limit_tasks(limits.tasks)?;
        if !limits.cores.is_empty() {
            self.pin_to(&limits.cores)?;
            self.limit_cpu(limits.owns_cores.then_some(limits.cores.len() as u64))?;
        }
        self.set_cpu_weight(cpu_weight(if limits.owns_cores { limits.cores.len() } else { 0 }))
    }

    pub fn limit_tasks(&self, most: Option<u64>) -> io::Result<()> {
        let Some(branch) = self.branch("pids") else { return Ok(()) };
        branch.write("pids.max", &most.map_or("max".to_owned(), |most| most.to_string()))
    }

    pub fn task_limit_if_reached(&self) -> Option<u64> {
        let branch = self.branch("pids")?;
        keyed(&branch.read("pids.events").ok()?, "max").filter(|refusals| *refusals > 0)?;
        branch.number("pids.max")
    }

    fn pin_to(&self, cores: &[u32]) -> io::Result<()> {
        let Some(branch) = self.branch("cpuset") else { return Ok(()) };
        branch
            .controller(CpuSetController::new)
            .set_cpus(&join(cores, ","))
            .map_err(io::Error::other)
    }

    /// Leaves swap alone.
    pub fn limit_memory(&self, bytes: Option<u64>) -> io::Result<()> {
        let Some(branch) = self.branch("memory") else { return Ok(()) };
        branch
            .controller(MemController::new)
            .set_limit(limit_or_none(bytes))
            .map_err(io::Error::other)
    }

    fn limit_cpu(&self, cores: Option<u64>) -> io::Result<()> {
        let Some(branch) = self.branch("cpu") else { return Ok(()) };
        let quota = limit_or_none(cores.map(|cores| cores.saturating_mul(QUOTA_PERIOD_MICROS)));
        match branch.controller(CpuController::new).set_cfs_quota(quota) {
            // v1 refuses a quota that is looser than one above it, which then holds anyway.
            Err(_)
                if !branch.unified
                    && self.cpu_bound().is_some_and(|bound| Some(bound) <= cores) =>
            {
                Ok(())
            }
            outcome => outcome.map_err(io::Error::other),
        }
    }

    pub fn set_cpu_weight(&self, weight: u64) -> io::Result<()> {
        let Some(branch) = self.branch("cpu") else { return Ok(()) };
        let weight = weight.clamp(1, MAX_WEIGHT);
        let shares = if branch.unified { weight } else { weight * 1024 / 100 };
        branch.controller(CpuController::new).set_shares(shares).map_err(io::Error::other)
    }

    /// Lowers one build's limit, unless that could kill it. True if it did.
    pub fn try_lowering_memory(&self, bytes: u64) -> bool {
        self.branch("memory").is_none_or(|branch| {
            // With room for the program text and files that it cannot work without.
            let needed = self.memory().map(|memory| memory.resident + memory.resident / 8);
            needed <= Some(bytes) && limit_memory_and_swap(branch, bytes).is_ok()
        })
    }

    /// Whether the kernel has killed one of its processes for want of memory.
    pub fn out_of_memory(&self) -> Option<OutOfMemory> {
        let branch = self.branch("memory")?;
        let events = branch
            .read(if branch.unified { "memory.events.local" } else { "memory.oom_control" })
            .ok()?;
        // v1 does not count whose limit it was, but a build that never came near its own is innocent.
        let came_near = || self.came_near_its_memory_limit();
        let was_own = keyed(&events, "oom").map_or_else(came_near, |own| own > 0);
        let cause = if was_own { OutOfMemory::AtOwnLimit } else { OutOfMemory::Above };
        ["oom_kill", "oom_group_kill"]
            .iter()
            .any(|key| keyed(&events, key) > Some(0))
            .then_some(cause)
    }

    pub fn came_near_its_memory_limit(&self) -> bool {
        let limit = self.branch("memory").and_then(|branch| {
            branch.number(if branch.unified { "memory.max" } else { "memory.limit_in_bytes" })
        });
        limit.is_some_and(|limit| self.most_memory_charged() >= Some(limit - limit / 16))
    }

    /// Its name in the kernel's reports of such kills.
    pub fn memory_name(&self) -> Option<&Path> {
        self.branch("memory").map(|branch| branch.name.as_path())
    }

    /// Whether a limit on memory also keeps a build from using swap beyond it.
    pub fn limits_swap(&self) -> bool {
        self.branch("memory").is_some_and(|branch| branch.offers(swap_file(branch)))
    }
}

fn swap_file(branch: &Branch) -> &'static str {
    if branch.unified { "memory.swap.max" } else { "memory.memsw.limit_in_bytes" }
}

fn limit_memory_and_swap(branch: &Branch, bytes: u64) -> cgroups_rs::fs::error::Result<()> {
    let memory = branch.controller(MemController::new);
    let limit = limit_or_none(Some(bytes));
    if !branch.offers(swap_file(branch)) {
        return memory.set_limit(limit);
    }
    if branch.unified {
        return memory.set_memswap_limit(0).and_then(|()| memory.set_limit(limit));
    }
    // v1 limits the sum of the two, which must never be below the limit on memory alone.
    memory
        .set_limit(limit)
        .or_else(|_| memory.set_memswap_limit(limit).and_then(|()| memory.set_limit(limit)))?;
    memory.set_memswap_limit(limit)
}
