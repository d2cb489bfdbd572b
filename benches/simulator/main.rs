//! Recorded packages on simulated hosts, under the real governor. See docs/performance.md.
//!
//! Arguments choose among `batches`, `laptop`, `farm`, `fleet` and `decisions`. With `tuning`, the hosts get
//! the seeds that the policy may be tuned on.

mod bound;
mod decisions;
mod fleet;
mod governed;
mod host;
mod run;
mod workload;

use std::ops::RangeInclusive;

use governor::feature::{GIB, MIB};
use test_kit::forecast::Forecasts;
use test_kit::recording::{BATCHES, SIZES};

use governed::{Governed, History};
use host::{Host, Setting};
use workload::{Build, Machine};

const LAPTOP: Machine = Machine { cores: 8, bytes: 16 * GIB, tick: 0.01 };
const FARM: Machine = Machine { cores: 64, bytes: 128 * GIB, tick: 0.04 };
const TUNING_SEEDS: RangeInclusive<u64> = 1..=3;
const SEEDS: RangeInclusive<u64> = 11..=15;
const FLEET_SEEDS: usize = 3;

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let has = |word: &str| words.iter().any(|given| given == word);
    let is_chosen = |part: &str| has(part) || words.iter().all(|given| given == "tuning");
    let batches =
        BATCHES.iter().filter(|it| is_chosen("batches") && !(has("tuning") && it.name == "unseen"));
    for (batch, (size, tenths)) in batches.flat_map(|batch| SIZES.map(|size| (batch, size))) {
        let builds: Vec<Build> =
            batch.packages.iter().map(|name| workload::recorded(name)).collect();
        let machine = Machine { cores: 2, bytes: batch.mebibytes(tenths) * MIB, tick: 0.002 };
        compare(&format!("{}, {size}", batch.name), &builds, &builds, machine);
    }
    for (name, machine) in
        [("laptop", LAPTOP), ("farm", FARM)].into_iter().filter(|it| is_chosen(it.0))
    {
        for seed in if has("tuning") { TUNING_SEEDS } else { SEEDS } {
            let builds = workload::generate(seed, machine);
            compare(
                &format!("{name} {seed}"),
                &workload::next_versions(&builds, seed),
                &builds,
                machine,
            );
        }
    }
    if is_chosen("fleet") {
        let seeds = if has("tuning") { TUNING_SEEDS } else { SEEDS };
        // Each takes about ten minutes.
        std::thread::scope(|scope| {
            seeds.take(FLEET_SEEDS).for_each(|seed| _ = scope.spawn(move || fleet::compare(seed)))
        });
    }
    if is_chosen("decisions") {
        decisions::compare();
    }
}

/// History comes from building the `earlier` versions.
fn compare(title: &str, earlier: &[Build], builds: &[Build], machine: Machine) {
    let all =
        Setting { builds: governor::job_slots(machine.cores as u64) as usize, jobs: machine.cores };
    let govern = |builds: &[Build], history: History, is_known: bool| {
        let mut governed = Governed::new(machine, history);
        // The governor sees only those builds whose inputs are ready.
        governed.forecasts =
            (is_known && builds.iter().all(|it| it.inputs.is_empty())).then(Vec::new);
        let totals = Host::new(builds, machine, all).run(Some(&mut governed));
        let ratio = totals.seconds / bound::lower_bound(builds, &[machine]);
        let Governed { history, wasted_seconds, restarts, forecasts, .. } = governed;
        let forecasts = Forecasts { made: forecasts.unwrap_or_default(), end: totals.seconds };
        let wasted = 100.0 * wasted_seconds / totals.cpu_seconds;
        (
            format!(
                "{ratio:.3} (lost {}, {restarts} restarts, {wasted:.1}% thrown away{forecasts})",
                totals.lost
            ),
            history,
        )
    };
    let (first_sight, history) = govern(earlier, History::default(), false);
    let (with_history, bound) =
        (govern(builds, history, true).0, bound::lower_bound(builds, &[machine]));
    let best = best_fixed(builds, machine).map(|(Setting { builds, jobs }, seconds)| {
        format!("{:.3} ({builds} of -j{jobs})", seconds / bound)
    });
    println!(
        "=> {title}, over a bound of {bound:.0} s: first sight {first_sight}; with history {with_history}; best fixed {}",
        best.unwrap_or("none".to_owned())
    );
}

/// Of those that lose no build, chosen in hindsight.
fn best_fixed(builds: &[Build], machine: Machine) -> Option<(Setting, f64)> {
    let counts =
        || (0..).map(|power| 1usize << power).take_while(|count| *count <= 2 * machine.cores);
    let settings = counts().flat_map(|builds| counts().map(move |jobs| Setting { builds, jobs }));
    // The others could not fill half of the cores.
    let settings =
        settings.filter(|it| it.jobs <= machine.cores && 2 * it.builds * it.jobs >= machine.cores);
    let runs = settings.map(|setting| (setting, Host::new(builds, machine, setting).run(None)));
    let safe = runs
        .filter(|(_, totals)| totals.lost == 0)
        .map(|(setting, totals)| (setting, totals.seconds));
    safe.min_by(|left, right| left.1.total_cmp(&right.1))
}
