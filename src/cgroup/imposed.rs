//! The limits that an operator has imposed on a cgroup outside our subtree, and copies of them in it.
//!
//! A build that we move out of its daemon's cgroup would leave those limits behind.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use governor::text::label;

use super::{Branch, Cgroup, bpf};
use crate::host::{self, AtPath};

/// v1 spells "no limit" as a number above this.
const LARGEST_LIMIT: u64 = 1 << 62;
const PROGRAMS: &str = "BPF filters";
pub(super) const IO_FILE: &str = "io.max";
const NO_IO_LIMIT: &str = "rbps=max wbps=max riops=max wiops=max";
const TASKS_FILE: &str = "pids.max";

/// How a limit is divided between two copies.
#[derive(Clone, Copy)]
enum Kind {
    Memory,
    Tasks,
    Rate,
    Undivided,
}

/// The files of v2 and v1 that are copied.
const COPIED: [(&str, Kind); 12] = [
    ("memory.max", Kind::Memory),
    ("memory.high", Kind::Memory),
    ("memory.swap.max", Kind::Undivided),
    ("memory.zswap.max", Kind::Undivided),
    ("memory.limit_in_bytes", Kind::Memory),
    ("memory.memsw.limit_in_bytes", Kind::Memory),
    ("cpu.max", Kind::Rate),
    ("cpu.cfs_period_us", Kind::Undivided),
    ("cpu.cfs_quota_us", Kind::Rate),
    ("cpuset.mems", Kind::Undivided),
    (TASKS_FILE, Kind::Tasks),
    (IO_FILE, Kind::Rate),
];

/// One cgroup's own limits.
#[derive(Debug)]
pub struct Imposed {
    /// As /proc/PID/cgroup spells it.
    pub name: PathBuf,
    /// The files that have a limit, with their text.
    limits: Vec<(String, String)>,
    /// The hooks that have a BPF program attached.
    hooks: Vec<bpf::Hook>,
}

/// A daemon's limits can have two copies, one in the pool and one outside. This is what the other
/// copy takes, and this one must therefore leave.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Remainder {
    pub memory_taken: u64,
    pub tasks_taken: u64,
    pub has_half_the_rates: bool,
}

impl Imposed {
    /// The most memory that it can have.
    pub fn memory(&self) -> Option<u64> {
        self.number("memory.max", 0).or(self.number("memory.limit_in_bytes", 0))
    }

    /// The most that it can have without being slowed down.
    pub fn unthrottled_memory(&self) -> Option<u64> {
        self.memory().into_iter().chain(self.number("memory.high", 0)).min()
    }

    /// Its quota, rounded up.
    pub fn cores(&self) -> Option<u64> {
        let quota = self.number("cpu.max", 0).or(self.number("cpu.cfs_quota_us", 0))?;
        let period = self.number("cpu.max", 1).or(self.number("cpu.cfs_period_us", 0));
        Some(quota.div_ceil(period.unwrap_or(super::limits::QUOTA_PERIOD_MICROS).max(1)))
    }

    pub fn tasks(&self) -> Option<u64> {
        self.number(TASKS_FILE, 0)
    }

    /// Whether it has limits beyond those that every service gets: a limit on tasks, and on NixOS
    /// programs that count packets. Such programs cannot be told from packet filters, so they count
    /// as limits if the build has a network.
    pub fn restricts(&self, has_network: bool) -> bool {
        self.limits.iter().any(|(file, _)| file != TASKS_FILE)
            || self.hooks.iter().any(|hook| has_network || !bpf::PACKET_HOOKS.contains(hook))
    }

    pub fn kinds(&self) -> impl Iterator<Item = &str> {
        let files = self.limits.iter().map(|(file, _)| file.as_str());
        files.chain((!self.hooks.is_empty()).then_some(PROGRAMS))
    }

    /// Says which limit we have no way to copy, if there is one.
    pub fn obstacle(&self) -> Option<String> {
        let (file, _) = self.limits.iter().find(|(file, _)| kind_of(file).is_none())?;
        Some(format!("{file} of {} cannot be carried over", label(&self.name.to_string_lossy())))
    }

    fn number(&self, wanted: &str, field: usize) -> Option<u64> {
        let (_, text) = self.limits.iter().find(|(file, _)| file == wanted)?;
        text.split_whitespace().nth(field)?.parse().ok()
    }
}

impl Cgroup {
    /// The limits that a process would leave behind by a move from here to `destination`, outermost
    /// first.
    pub fn limits_lost_in(&self, destination: &Cgroup) -> Vec<Imposed> {
        let mut left: BTreeSet<&Path> = BTreeSet::new();
        for to in &destination.branches {
            let from = self.branches.iter().filter(|from| from.mount_point == to.mount_point);
            let around = from.flat_map(|from| from.name.ancestors());
            left.extend(around.filter(|name| !to.name.starts_with(name)));
        }
        let imposed = left.into_iter().map(|name| destination.imposed_on(name));
        imposed.filter(|imposed| imposed.kinds().next().is_some()).collect()
    }

    /// In the hierarchies of this cgroup.
    pub fn imposed_on(&self, name: &Path) -> Imposed {
        let source = self.at(name);
        let cgroup = source.unified().and_then(|branch| File::open(&branch.directory).ok());
        let has_program =
            |hook: &bpf::Hook| cgroup.as_ref().is_some_and(|it| !programs_of(it, *hook).is_empty());
        Imposed {
            name: name.to_owned(),
            limits: source.branches.iter().flat_map(limits_in).collect(),
            hooks: bpf::hooks().filter(has_program).collect(),
        }
    }

    /// Copies the present limits of the cgroup `name`, less what the other copy takes.
    pub fn copy_limits_of(&self, name: &Path, remainder: Remainder) -> io::Result<()> {
        let source = self.at(name);
        let copy_all = || {
            let mut outcome = Ok(());
            for (from, to) in source.branches.iter().zip(&self.branches) {
                for (file, _) in COPIED {
                    outcome = outcome.and(copy_file(from, to, file, remainder));
                }
            }
            outcome
        };
        // v1 takes some limits only after others, in an order that depends on the values.
        copy_all().or_else(|_| copy_all())?;
        source.unified().zip(self.unified()).map_or(Ok(()), |(from, to)| copy_programs(from, to))
    }

    pub fn tasks_running(&self) -> u64 {
        self.branch("pids").and_then(|branch| branch.number("pids.current")).unwrap_or(0)
    }
}

fn kind_of(file: &str) -> Option<Kind> {
    COPIED.iter().find(|(known, _)| *known == file).map(|(_, kind)| *kind)
}

/// Every controller of v2 calls its limits `max`, so those that we have never heard of are found too.
fn limits_in(branch: &Branch) -> Vec<(String, String)> {
    let entries = fs::read_dir(&branch.directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()))
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|file| kind_of(file).is_some() || file.ends_with(".max") || file == "devices.list")
        .filter(|file| file != "cpu.uclamp.max")
        .filter_map(|file| limit_in(branch, &file).map(|text| (file, text)))
        .collect()
}

/// The file's text, if it adds a limit.
pub(super) fn limit_in(branch: &Branch, file: &str) -> Option<String> {
    branch.read(file).ok().filter(|text| adds_a_limit(branch, file, text))
}

/// A value that equals the parent's adds nothing, and v1 fills in every new cgroup that way.
fn adds_a_limit(branch: &Branch, file: &str, text: &str) -> bool {
    let is_limit = match file {
        "devices.list" => true,
        TASKS_FILE => text.trim().parse().is_ok_and(|most: u64| most < host::task_limit()),
        _ => states_a_limit(text),
    };
    is_limit && branch.read(&format!("../{file}")).ok().as_deref() != Some(text)
}

fn states_a_limit(text: &str) -> bool {
    let mut words = text.split(|c: char| c.is_whitespace() || "=,-".contains(c));
    !text.starts_with("max")
        && !text.starts_with('-')
        && words.any(|word| word.parse().is_ok_and(|number: u64| number < LARGEST_LIMIT))
}

fn copy_file(from: &Branch, to: &Branch, file: &str, remainder: Remainder) -> io::Result<()> {
    let (limit, present) = (limit_in(from, file), to.read(file).unwrap_or_default());
    if file == IO_FILE {
        let limited: Vec<&str> = limit.iter().flat_map(|it| it.split_whitespace()).collect();
        let devices = present.lines().filter_map(|line| line.split(' ').next());
        for device in devices.filter(|device| !limited.contains(device)) {
            to.write(file, &format!("{device} {NO_IO_LIMIT}"))?;
        }
    }
    let Some(limit) = limit else {
        // The limit may have been lifted since it was copied.
        if adds_a_limit(to, file, &present) {
            let _ = from.read(file).and_then(|text| to.write(file, &text));
        }
        return Ok(());
    };
    let wanted = limit.lines().map(|line| divide(line, kind_of(file), remainder));
    let mut changed = wanted.filter(|line| !present.lines().any(|known| known == line));
    changed.try_for_each(|line| to.write(file, &line))
}

fn divide(line: &str, kind: Option<Kind>, remainder: Remainder) -> String {
    let part = |whole: u64| match kind {
        // Never 0, which would kill what runs there.
        Some(Kind::Memory) => whole.saturating_sub(remainder.memory_taken).max(whole / 16),
        Some(Kind::Tasks) => whole.saturating_sub(remainder.tasks_taken),
        Some(Kind::Rate) if remainder.has_half_the_rates => whole.div_ceil(2),
        _ => whole,
    };
    let part_of = |text: &str| text.parse().map_or(text.to_owned(), |it| part(it).to_string());
    // The limit comes first or after a `=`. Another word is a period.
    let words = line.split(' ').enumerate().map(|(index, word)| match word.split_once('=') {
        Some((key, value)) => format!("{key}={}", part_of(value)),
        None if index == 0 => part_of(word),
        None => word.to_owned(),
    });
    governor::text::join(words, " ")
}

/// A kernel refuses a hook that it does not have.
fn programs_of(cgroup: &File, hook: bpf::Hook) -> Vec<u32> {
    bpf::attached(cgroup, hook).unwrap_or_default()
}

fn copy_programs(from: &Branch, to: &Branch) -> io::Result<()> {
    // The daemon has gone, and its builds keep what they have.
    let Ok(source) = File::open(&from.directory) else { return Ok(()) };
    let copy = File::open(&to.directory).at(&to.directory)?;
    for hook in bpf::hooks() {
        let (wanted, present) = (programs_of(&source, hook), programs_of(&copy, hook));
        for id in wanted.iter().filter(|id| !present.contains(id)) {
            bpf::attach(&copy, hook, &bpf::open(*id)?)?;
        }
        for id in present.iter().filter(|id| !wanted.contains(id)) {
            bpf::detach(&copy, hook, *id)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_told_from_none() {
        for limit in ["0", "314572800", "50000 100000", "8:0 rbps=max wbps=9", "0-1", "sev 3"] {
            assert!(states_a_limit(limit), "{limit}");
        }
        for none in ["", "max", "max 100000", "-1", "9223372036854771712", "drm/0:03/vram0 max"] {
            assert!(!states_a_limit(none), "{none}");
        }
    }

    #[test]
    fn two_copies_together_stay_within_the_limit() {
        let remainder = Remainder { memory_taken: 100, tasks_taken: 7, has_half_the_rates: true };
        let left = |file, line| divide(line, kind_of(file), remainder);
        assert_eq!(left("memory.max", "300"), "200");
        assert_eq!(left("pids.max", "10"), "3");
        assert_eq!(left("cpu.max", "50000 100000"), "25000 100000");
        assert_eq!(left("io.max", "8:0 rbps=max wbps=4096"), "8:0 rbps=max wbps=2048");
        assert_eq!(left("cpuset.mems", "2"), "2");
    }
}
