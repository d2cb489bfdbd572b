//! Reading how the cores are built: threads, NUMA nodes, and fast and slow kinds.

use std::path::Path;

use governor::scheduler::{Seat, Topology};

use super::{entries, read_text};

/// `devices` is /sys/devices except in tests.
pub fn read_topology(devices: &Path, cores: &[u32]) -> Topology {
    let directory = |core: u32| devices.join(format!("system/cpu/cpu{core}"));
    let first_number = |core: u32, file: &str| -> Option<u32> {
        read_text(directory(core).join(file)).ok()?.split([',', '-', '\n']).next()?.parse().ok()
    };
    // Arm's cores have a capacity each. Intel's small ones have performance counters of their own.
    let most_capacity = cores.iter().filter_map(|core| first_number(*core, "cpu_capacity")).max();
    let small_cores = read_text(devices.join("cpu_atom/cpus")).unwrap_or_default();
    let seat = |core: u32| {
        let capacities = first_number(core, "cpu_capacity").zip(most_capacity);
        let node = |entry: &Path| entry.file_name()?.to_str()?.strip_prefix("node")?.parse().ok();
        Seat {
            is_slow: capacities.is_some_and(|(own, most)| own < most - most / 5)
                || is_listed(&small_cores, core),
            node: entries(directory(core)).find_map(|entry| node(&entry)).unwrap_or(0),
            physical: first_number(core, "topology/thread_siblings_list").unwrap_or(core),
        }
    };
    Topology(cores.iter().map(|core| (*core, seat(*core))).collect())
}

fn is_listed(list: &str, core: u32) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first
            .parse()
            .ok()
            .zip(last.parse().ok())
            .is_some_and(|(first, last)| (first..=last).contains(&core))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sysfs_gives_each_cores_seat() {
        let devices = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("system/cpu/cpu0/cpu_capacity", "1024\n"),
            ("system/cpu/cpu1/cpu_capacity", "446\n"),
            ("system/cpu/cpu2/cpu_capacity", "1012\n"),
            ("system/cpu/cpu2/topology/thread_siblings_list", "0,2\n"),
            ("system/cpu/cpu3/node1/distance", ""),
            ("cpu_atom/cpus", "4-5,9\n"),
        ] {
            let path = devices.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let cores = Vec::from_iter(0..7);
        assert_eq!(read_topology(devices.path(), &cores).in_order(cores), [0, 2, 6, 3, 1, 4, 5]);
    }
}
