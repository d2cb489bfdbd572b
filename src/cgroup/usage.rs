//! Reading what a cgroup's processes use.

use std::time::Duration;

use super::{Branch, Cgroup, keyed};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    /// What the kernel could not take back without swap. A tmpfs counts, and the page cache does not.
    pub resident: u64,
    pub tmpfs: u64,
    pub reclaimable: u64,
}

impl Branch {
    /// One value from the `full` line of a pressure file, which is about the time in which every
    /// task was stalled.
    fn stall(&self, file: &str, figure: &str) -> Option<f64> {
        let text = self.read(file).ok()?;
        let mut figures = text.lines().find_map(|line| line.strip_prefix("full "))?.split(' ');
        figures.find_map(|word| word.strip_prefix(figure)?.strip_prefix('=')?.parse().ok())
    }
}

impl Cgroup {
    pub fn memory(&self) -> Option<Memory> {
        let branch = self.branch("memory")?;
        let stat = branch.read("memory.stat").ok()?;
        let of = |key: &str| keyed(&stat, key).unwrap_or(0);
        let (private, tmpfs, files, slabs) = if branch.unified {
            let slabs = of("slab_reclaimable");
            (of("anon") + of("kernel").saturating_sub(slabs), of("shmem"), of("file"), slabs)
        } else {
            (of("total_rss"), of("total_shmem"), of("total_cache"), 0)
        };
        let reclaimable = files.saturating_sub(tmpfs) + slabs;
        Some(Memory { resident: private + tmpfs, tmpfs, reclaimable })
    }

    /// What is in swap and not in memory as well.
    pub fn swapped(&self) -> Option<u64> {
        match self.branch("memory")? {
            branch if branch.unified => Some(only_in_swap(
                branch.number("memory.swap.current")?,
                &branch.read("memory.stat").ok()?,
            )),
            branch => keyed(&branch.read("memory.stat").ok()?, "total_swap"),
        }
    }

    /// With the page cache. It is much cheaper to read than `memory`.
    pub fn memory_charged(&self) -> Option<u64> {
        self.number("memory", "memory.current", "memory.usage_in_bytes")
    }

    pub fn most_memory_charged(&self) -> Option<u64> {
        self.number("memory", "memory.peak", "memory.max_usage_in_bytes")
    }

    /// The part of the last ten seconds in which all of its processes waited for memory.
    pub fn memory_stall(&self) -> Option<f64> {
        Some(self.unified()?.stall("memory.pressure", "avg10")? / 100.0)
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        if let Some(branch) = self.unified() {
            return keyed(&branch.read("cpu.stat").ok()?, "usage_usec").map(Duration::from_micros);
        }
        self.branches.iter().find_map(|it| it.number("cpuacct.usage")).map(Duration::from_nanos)
    }

    /// How long it has had work and no core.
    pub fn cpu_stall(&self) -> Option<Duration> {
        Some(Duration::from_micros(self.unified()?.stall("cpu.pressure", "total")? as u64))
    }
}

/// A page in the swap cache is still in memory, and so is the compressed copy that zswap keeps.
fn only_in_swap(charged: u64, stat: &str) -> u64 {
    let also_in_memory = ["swapcached", "zswap"].into_iter().filter_map(|key| keyed(stat, key));
    also_in_memory.fold(charged, u64::saturating_sub)
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_page_counts_twice() {
        assert_eq!(
            super::only_in_swap(900, "anon 500\nzswapped 400\nzswap 100\nswapcached 200\n"),
            600
        );
    }
}
