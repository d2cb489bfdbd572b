//! Load, free disk and pressure stalls.

use governor::feature::MIB;
use governor::health::{Vitals, normalise_load};
use procfs::{CpuPressure, Current, IoPressure, LoadAverage, MemoryPressure};

pub const STORES: [&str; 2] = ["/nix/store", "/gnu/store"];

pub fn read_vitals(cores: usize) -> Vitals {
    let free_in = |path: &str| super::disk_space(path.as_ref()).ok().map(|space| space.free);
    let free = STORES.into_iter().filter_map(free_in).min().or_else(|| free_in("/"));
    // For processors the kernel counts only the time in which some task waited, not all.
    let percentages = [
        ("cpu", CpuPressure::current().map(|stalls| stalls.some.avg10)),
        ("memory", MemoryPressure::current().map(|stalls| stalls.full.avg10)),
        ("io", IoPressure::current().map(|stalls| stalls.full.avg10)),
    ];
    let shares = percentages.into_iter().filter_map(|(name, percent)| {
        Some((name.to_owned(), f64::from(percent.ok()?).round() / 100.0))
    });
    Vitals {
        load: normalise_load(LoadAverage::current().map_or(0.0, |it| f64::from(it.one)), cores),
        free_disk: free.map_or(0, |bytes| bytes - bytes % MIB),
        pressure: shares.collect(),
        ..Vitals::default()
    }
}
