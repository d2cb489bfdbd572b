//! What the whole machine has left, whoever uses the rest.

use std::io;
use std::time::Duration;

use governor::feature::MIB;
use procfs::{CurrentSI, KernelStats};

const ZFS_STATISTICS: &str = "/proc/spl/kstat/zfs/arcstats";
/// What is left for the programs that keep the host usable, unless a thirty-second of the memory is
/// less.
const MOST_KEPT_BACK: u64 = 256 * MIB;

#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    /// Less a little for the programs that keep the host usable.
    pub memory_bytes: u64,
    /// Whether memory can be freed by swapping.
    pub has_swap: bool,
    pub uses_swap: bool,
}

impl Headroom {
    pub fn read() -> Option<Self> {
        let [total, available, swap, free_swap] =
            sizes(["MemTotal:", "MemAvailable:", "SwapTotal:", "SwapFree:"]);
        let zfs = std::fs::read_to_string(ZFS_STATISTICS).map_or(0, |text| zfs_cache(&text));
        let kept_back = MOST_KEPT_BACK.min(total? / 32);
        Some(Self {
            memory_bytes: available?.saturating_add(zfs).saturating_sub(kept_back),
            has_swap: swap > Some(0)
                && has_room_on_disk(&super::read_text("/proc/swaps").unwrap_or_default()),
            uses_swap: free_swap < swap,
        })
    }
}

/// Some lines of /proc/meminfo. Parsing them all would take a good part of each sample.
fn sizes<const N: usize>(names: [&str; N]) -> [Option<u64>; N] {
    let memory = super::read_text("/proc/meminfo").unwrap_or_default();
    names.map(|name| {
        let line = memory.lines().find_map(|line| line.strip_prefix(name))?;
        line.strip_suffix("kB")?.trim().parse::<u64>().ok()?.checked_mul(1024)
    })
}

pub fn memory_bytes() -> io::Result<u64> {
    let [total] = sizes(["MemTotal:"]);
    total.ok_or_else(|| io::Error::other("cannot read MemTotal from /proc/meminfo"))
}

pub fn swap_bytes() -> u64 {
    let [total] = sizes(["SwapTotal:"]);
    total.unwrap_or(0)
}

/// An eighth is left to the host.
pub fn pools_share_of_swap(size: u64) -> u64 {
    size - size / 8
}

/// Whether a swap device on a disk has room. zram does not count, since it is memory, and neither
/// does the part that the pool may not use.
fn has_room_on_disk(swaps: &str) -> bool {
    let device = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [name, _, size, used, ..] if !name.contains("/zram") => {
            Some((size.parse::<u64>().ok()?, used.parse::<u64>().ok()?))
        }
        _ => None,
    };
    swaps.lines().filter_map(device).any(|(size, used)| used < pools_share_of_swap(size))
}

/// What ZFS would give back, which the kernel does not count as available.
fn zfs_cache(statistics: &str) -> u64 {
    let of = |name: &str| {
        let line = statistics.lines().find(|line| line.split(' ').next() == Some(name))?;
        line.split_whitespace().last()?.parse::<u64>().ok()
    };
    of("size").unwrap_or(0).saturating_sub(of("c_min").unwrap_or(0))
}

/// The CPU time that all cores have been busy since boot, and the number of cores.
pub fn busy_time() -> Option<(Duration, usize)> {
    let KernelStats { total, cpu_time, .. } = KernelStats::current().ok()?;
    let busy = total.user_duration() + total.nice_duration() + total.system_duration();
    Some((busy, cpu_time.len()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_cache_of_zfs_counts_down_to_its_minimum() {
        let statistics = "name  type data\nc_min    4    100\nsize     4    900\ndata_size 4 1\n";
        assert_eq!(super::zfs_cache(statistics), 800);
    }

    #[test]
    fn only_swap_on_a_disk_is_room() {
        let zram = "Filename Type Size Used Priority\n/dev/zram0 partition 8000 0 100\n";
        let with_file =
            |used| super::has_room_on_disk(&format!("{zram}/swap file 800 {used} -2\n"));
        assert_eq!(
            [super::has_room_on_disk(zram), with_file(0), with_file(790)],
            [false, true, false]
        );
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
