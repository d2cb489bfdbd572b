//! Free disk and pressure stalls, as coarse figures so that noise signals no change.

use std::collections::BTreeMap;

use governor::feature::MIB;
use procfs::{CpuPressure, Current, IoPressure, MemoryPressure};

const STORES: [&str; 2] = ["/nix/store", "/gnu/store"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vitals {
    /// In the fullest store, or on the root file system of a host that has none.
    pub free_disk: u64,
    /// The share of the last ten seconds that was lost. Empty if the kernel keeps no account.
    pub pressure: BTreeMap<String, f64>,
}

impl Vitals {
    pub fn read() -> Self {
        let free_in = |path: &str| super::disk_space(path.as_ref()).ok().map(|(_, free)| free);
        let free = STORES.into_iter().filter_map(free_in).min().or_else(|| free_in("/"));
        // For processors the kernel counts only the time in which some task waited, not all.
        let percentages = [
            ("cpu", CpuPressure::current().map(|stalls| stalls.some.avg10)),
            ("memory", MemoryPressure::current().map(|stalls| stalls.full.avg10)),
            ("io", IoPressure::current().map(|stalls| stalls.full.avg10)),
        ];
        Self {
            free_disk: free.map_or(0, |bytes| bytes - bytes % MIB),
            pressure: percentages
                .into_iter()
                .filter_map(|(name, percent)| {
                    Some((name.to_owned(), f64::from(percent.ok()?).round() / 100.0))
                })
                .collect(),
        }
    }
}
