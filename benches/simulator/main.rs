//! Seeded workloads on a simulated host, under the real governor. See docs/performance.md.

mod decisions;
mod governed;
mod host;
mod policies;
mod workload;

use governor::text;

use governed::Governed;
use host::{CORES, Host, Totals};
use policies::{FixedSlots, LoadThreshold, Policy};
use workload::Build;

const BUILDS: usize = 10_000;
/// The policy's constants were chosen on other seeds.
const SEEDS: std::ops::RangeInclusive<u64> = 11..=20;

fn main() {
    let wanted = |part: &str| {
        let mut filters = std::env::args().skip(1).filter(|word| !word.starts_with('-')).peekable();
        filters.peek().is_none() || filters.any(|filter| filter == part)
    };
    let workloads: Vec<Vec<Build>> = SEEDS.map(|seed| workload::generate(seed, BUILDS)).collect();
    if wanted("governed") {
        report("governed", &workloads, Governed::new);
    }
    if wanted("unknown") {
        let forget = |build: &Build| Build { history: None, ..*build };
        let unknown: Vec<Vec<Build>> =
            workloads.iter().map(|builds| builds.iter().map(forget).collect()).collect();
        report("governed, with no history at all", &unknown, Governed::new);
    }
    if wanted("peers") {
        for slots in [16, 24, 32, CORES] {
            report(&format!("{slots} fixed slots"), &workloads, || FixedSlots::new(slots));
        }
        report("Guix's load threshold of 0.8, with 64 slots", &workloads, LoadThreshold::new);
    }
    if wanted("decisions") {
        decisions::compare();
    }
}

fn report<P: Policy>(title: &str, workloads: &[Vec<Build>], policy: impl Fn() -> P) {
    let runs: Vec<(f64, Totals)> = workloads
        .iter()
        .map(|builds| (host::lower_bound(builds), Host::new(builds).run(&mut policy())))
        .collect();
    let ratios = runs.iter().map(|(bound, totals)| format!("{:.3}", totals.seconds / bound));
    let killed = runs.iter().map(|(_, totals)| totals.killed);
    println!(
        "=> {title}: {} times the lower bound; {} of {BUILDS} killed",
        text::join(ratios, ", "),
        text::join(killed, ", ")
    );
}
