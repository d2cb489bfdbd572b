//! What the whole machine has left, whoever uses the rest.

use std::path::Path;
use std::time::Duration;

use governor::feature::MIB;
use procfs::{Current, CurrentSI, KernelStats, Meminfo};

const ZFS_STATISTICS: &str = "/proc/spl/kstat/zfs/arcstats";
const MOST_KEPT_BACK: u64 = 256 * MIB;

#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    /// Less a little for the programs that keep the host usable.
    pub memory_bytes: u64,
    pub has_swap: bool,
    pub uses_swap: bool,
}

impl Headroom {
    pub fn read() -> Option<Self> {
        let memory = Meminfo::current().ok()?;
        let zfs = std::fs::read_to_string(ZFS_STATISTICS).map_or(0, |text| zfs_cache(&text));
        let kept_back = MOST_KEPT_BACK.min(memory.mem_total / 32);
        Some(Self {
            memory_bytes: memory.mem_available?.saturating_add(zfs).saturating_sub(kept_back),
            has_swap: memory.swap_free > memory.swap_total / 16,
            uses_swap: memory.swap_free < memory.swap_total,
        })
    }
}

/// What ZFS would give back, which the kernel does not count as available.
fn zfs_cache(statistics: &str) -> u64 {
    let of = |name: &str| {
        let line = statistics.lines().find(|line| line.split(' ').next() == Some(name))?;
        line.split_whitespace().last()?.parse::<u64>().ok()
    };
    of("size").unwrap_or(0).saturating_sub(of("c_min").unwrap_or(0))
}

/// Since boot, over all cores, and how many there are.
pub fn busy_time() -> Option<(Duration, usize)> {
    let KernelStats { total, cpu_time, .. } = KernelStats::current().ok()?;
    let busy = total.user_duration() + total.nice_duration() + total.system_duration();
    Some((busy, cpu_time.len()))
}

/// The size of the file system that has `directory`, and what is free on it.
pub fn disk_space(directory: &Path) -> std::io::Result<(u64, u64)> {
    let disk = rustix::fs::statvfs(directory)?;
    Ok((disk.f_blocks.saturating_mul(disk.f_frsize), disk.f_bavail.saturating_mul(disk.f_frsize)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_cache_of_zfs_counts_down_to_its_minimum() {
        let statistics = "name  type data\nc_min    4    100\nsize     4    900\ndata_size 4 1\n";
        assert_eq!(super::zfs_cache(statistics), 800);
    }

    #[test]
    fn fuzz_statistics() {
        governor::fuzz::text(&["c_min 4 100\nsize 4 900\n"], |statistics| {
            let bytes = super::zfs_cache(statistics);
            assert!(bytes == 0 || statistics.contains("size"));
            bytes > 0
        });
    }
}
