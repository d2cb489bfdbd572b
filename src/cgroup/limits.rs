//! Setting CPU and memory limits, and reading what came of them.

use std::io;
use std::path::Path;

use governor::Limits;
use governor::text::join;

use super::{Branch, Cgroup, keyed};

/// The kernel's default period.
pub(super) const QUOTA_PERIOD_MICROS: u64 = 100_000;
const MAX_WEIGHT: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutOfMemory {
    AtOwnLimit,
    /// In the pool around it, or on the whole host.
    Above,
}

impl Branch {
    pub(super) fn memory_limit_file(&self) -> &'static str {
        self.either("memory.max", "memory.limit_in_bytes")
    }

    fn swap_limit_file(&self) -> &'static str {
        self.either("memory.swap.max", "memory.memsw.limit_in_bytes")
    }

    fn limits_swap(&self) -> bool {
        self.directory.join(self.swap_limit_file()).exists()
    }

    /// A number that is too large for the kernel is no limit either.
    fn set_limit(&self, file: &str, limit: Option<u64>) -> io::Result<()> {
        let limit = limit.and_then(|limit| i64::try_from(limit).ok());
        self.write(file, &limit.map_or(self.either("max", "-1").to_owned(), |it| it.to_string()))
    }

    fn limit_memory_and_swap(&self, bytes: u64) -> io::Result<()> {
        let memory = || self.set_limit(self.memory_limit_file(), Some(bytes));
        let swap = || self.set_limit(self.swap_limit_file(), Some(self.either(0, bytes)));
        if !self.limits_swap() {
            return memory();
        }
        if self.unified {
            return swap().and_then(|()| memory());
        }
        // v1 limits the sum of the two, which must never be below the limit on memory alone.
        memory().or_else(|_| swap().and_then(|()| memory()))?;
        swap()
    }
}

impl Cgroup {
    /// For the cgroup of one build.
    pub fn apply(&self, limits: &Limits) -> io::Result<()> {
        // A build that lost one process could still finish, with the wrong result.
        if let Some(branch) = self.branch("memory").filter(|branch| branch.unified) {
            branch.write("memory.oom.group", "1")?;
        }
        if let Some((branch, bytes)) = self.branch("memory").zip(limits.memory_bytes) {
            branch.limit_memory_and_swap(bytes)?;
        }
        self.limit_tasks(limits.tasks)?;
        if let Some(branch) = self.branch("cpuset").filter(|_| !limits.allowed_cores.is_empty()) {
            branch.write("cpuset.cpus", &join(&limits.allowed_cores, ","))?;
        }
        self.set_cpu_weight(limits.cpu_weight)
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

    /// Leaves swap alone.
    pub fn limit_memory(&self, bytes: Option<u64>) -> io::Result<()> {
        let Some(branch) = self.branch("memory") else { return Ok(()) };
        branch.set_limit(branch.memory_limit_file(), bytes)
    }

    /// v1 can limit only the sum of memory and swap, so there this does nothing.
    pub fn limit_swap(&self, bytes: u64) -> io::Result<()> {
        let branch = self.branch("memory").filter(|it| it.unified && it.limits_swap());
        branch.map_or(Ok(()), |branch| branch.set_limit(branch.swap_limit_file(), Some(bytes)))
    }

    /// Sets `memory.high`, which v1 does not have. Without swap it can stall a process for good, so
    /// it must be set only while the agent can make room.
    pub fn set_tripwire(&self, bytes: Option<u64>) -> io::Result<()> {
        let Some(branch) = self.branch("memory").filter(|it| it.unified) else { return Ok(()) };
        branch.set_limit("memory.high", bytes)
    }

    /// Whether the kernel kills all of a build's processes when it must kill one.
    pub fn dies_whole(&self) -> bool {
        self.branch("memory").is_some_and(|branch| branch.unified)
    }

    pub fn limit_cpu(&self, cores: Option<u64>) -> io::Result<()> {
        let Some(branch) = self.branch("cpu") else { return Ok(()) };
        let quota = cores.map(|cores| cores.saturating_mul(QUOTA_PERIOD_MICROS));
        let outcome = branch.set_limit(branch.either("cpu.max", "cpu.cfs_quota_us"), quota);
        // v1 refuses a quota that is looser than one above it, which then applies anyway.
        let is_looser = || self.cpu_bound().is_some_and(|bound| Some(bound) <= cores);
        outcome.or_else(|error| if !branch.unified && is_looser() { Ok(()) } else { Err(error) })
    }

    pub fn set_cpu_weight(&self, weight: u64) -> io::Result<()> {
        let Some(branch) = self.branch("cpu") else { return Ok(()) };
        let weight = weight.clamp(1, MAX_WEIGHT);
        let (file, value) =
            branch.either(("cpu.weight", weight), ("cpu.shares", weight * 1024 / 100));
        branch.write(file, &value.to_string())
    }

    /// Lowers one build's limit, unless that could kill it. True if it did.
    pub fn try_lowering_memory(&self, bytes: u64) -> bool {
        let Some(branch) = self.branch("memory") else { return true };
        // An eighth is added for the program text and the files that it cannot work without.
        let needed = self.memory().map(|memory| memory.resident + memory.resident / 8);
        needed <= Some(bytes) && branch.limit_memory_and_swap(bytes).is_ok()
    }

    /// Whether the kernel has killed one of its processes for want of memory.
    pub fn out_of_memory(&self) -> Option<OutOfMemory> {
        let branch = self.branch("memory")?;
        let events =
            branch.read(branch.either("memory.events.local", "memory.oom_control")).ok()?;
        // v1 does not say whose limit caused the kill. It was not the build's own if the build
        // never came near that.
        let came_near = || self.came_near_its_memory_limit();
        let was_own = keyed(&events, "oom").map_or_else(came_near, |own| own > 0);
        let cause = if was_own { OutOfMemory::AtOwnLimit } else { OutOfMemory::Above };
        let killed = keyed(&events, "oom_kill").max(keyed(&events, "oom_group_kill"));
        (killed > Some(0)).then_some(cause)
    }

    pub fn came_near_its_memory_limit(&self) -> bool {
        self.memory_limit().is_some_and(|most| self.most_memory_charged() >= Some(most - most / 16))
    }

    pub fn memory_limit(&self) -> Option<u64> {
        self.number("memory", "memory.max", "memory.limit_in_bytes")
    }

    /// The name by which the kernel's log calls this cgroup when it reports such a kill.
    pub fn memory_name(&self) -> Option<&Path> {
        self.branch("memory").map(|branch| branch.name.as_path())
    }

    /// Whether a limit on memory also keeps a build from using swap beyond it.
    pub fn limits_swap(&self) -> bool {
        self.branch("memory").is_some_and(Branch::limits_swap)
    }
}
