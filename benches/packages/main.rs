//! Real packages under a private agent, against what hosts do without one. See docs/performance.md.
//!
//! Arguments choose among the batches, the memory sizes, and `governed` or `peers`. With `record`,
//! the packages named after it are recorded for the simulator instead. `cost` measures the cost
//! of seeing jobs.
//!
//! The packages use make, autoconf, CMake, Meson and cargo, with `-j` on the command line. The peers
//! share one cgroup with as much memory as the agent offers. They are one or two builds by `-j1` or
//! `-j2`, `make -l`, and one shared jobserver. One job at a time runs only in ample memory.

mod agent;
mod catalogue;
mod contender;
mod cost;
mod limit;
mod recorder;
mod sources;

use std::collections::BTreeMap;

use test_kit::recording::{BATCHES, Batch, SIZES};

use catalogue::{PACKAGES, package};
use contender::{Contender, Run, cores};

/// For each contender, the sum of its times. Nothing once it has lost a build.
type Totals = BTreeMap<Contender, Option<f64>>;

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let has = |word: &str| words.iter().any(|given| given == word);
    let is_chosen = |word: &str, among: &[&str]| has(word) || !among.iter().any(|other| has(other));
    sources::install_tools();
    if has("cost") {
        return cost::compare();
    }
    if has("record") {
        for package in PACKAGES.iter().filter(|it| is_chosen(it.name, &PACKAGES.map(|it| it.name)))
        {
            package.fetch();
            recorder::record(package).write(package.name);
        }
        return;
    }
    let all = cores();
    let fixed = [(1, 1), (1, all), (all, 1), (all, all)]
        .map(|(builds, jobs)| Contender::Fixed { builds, jobs });
    let others = [
        Contender::LoadLimit,
        Contender::SharedJobserver,
        Contender::FirstSight,
        Contender::WithHistory,
    ];
    let mut contenders = Vec::from_iter(fixed.into_iter().chain(others));
    contenders.retain(|it| {
        is_chosen(if it.is_governed() { "governed" } else { "peers" }, &["governed", "peers"])
    });
    let mut totals = Totals::new();
    for batch in BATCHES.iter().filter(|it| is_chosen(it.name, &BATCHES.map(|it| it.name))) {
        batch.packages.iter().for_each(|name| package(name).fetch());
        let sizes = SIZES.into_iter().filter(|(name, _)| is_chosen(name, &SIZES.map(|it| it.0)));
        let mut runs: Vec<(Contender, Run)> = Vec::new();
        for size in sizes {
            runs.extend(compare(batch, size, &contenders, &runs));
        }
        compare_outputs(batch, &runs);
        for (contender, run) in runs {
            let total = totals.entry(contender).or_insert(Some(0.0));
            *total = total.filter(|_| run.lost.is_empty()).map(|sum| sum + run.seconds);
        }
    }
    for (contender, total) in totals {
        println!(
            "=> in all, {contender}: {}",
            total.map_or("lost builds".into(), |it| format!("{it:.0} s"))
        );
    }
}

/// A machine's speed drifts, so each run is also held against its own CPU time.
fn compare(
    batch: &Batch,
    (size, tenths): (&str, u64),
    contenders: &[Contender],
    in_more_memory: &[(Contender, Run)],
) -> Vec<(Contender, Run)> {
    let mebibytes = batch.mebibytes(tenths);
    let run = |contender: &Contender| {
        let settled = in_more_memory.iter().find(|(it, run)| it == contender && it.is_settled(run));
        let run =
            settled.map_or_else(|| contender.build(batch.packages, mebibytes), |it| it.1.clone());
        let (seconds, stretch) = (run.seconds, run.seconds * cores() as f64 / run.cpu_seconds);
        let outcome = match run.lost.first() {
            _ if settled.is_some() => "as in more memory".to_owned(),
            Some(name) => format!("lost {name} after {seconds:.0} s"),
            None => format!(
                "{seconds:.1} s, {stretch:.3} times its CPU time a core, {} rewinds{}",
                run.rewinds, run.forecasts
            ),
        };
        println!("=> {}, {size} ({mebibytes}M), {contender:13} {outcome}", batch.name);
        (*contender, run)
    };
    contenders.iter().map(run).collect()
}

fn compare_outputs(batch: &Batch, runs: &[(Contender, Run)]) {
    let whole = |is_governed: bool| {
        let chosen = runs
            .iter()
            .filter(move |(it, run)| it.is_governed() == is_governed && run.lost.is_empty());
        chosen.map(|(_, run)| &run.outputs)
    };
    let Some(mut agreed) = whole(false).nth(1).cloned() else { return };
    agreed.retain(|path, hash| whole(false).all(|outputs| outputs.get(path) == Some(hash)));
    let differs =
        |(path, hash): &(_, &u64)| whole(true).any(|outputs| outputs.get(*path) != Some(hash));
    let different = Vec::from_iter(agreed.iter().filter(differs).map(|(path, _)| path));
    assert!(different.is_empty(), "governing has changed {different:?}");
    println!(
        "=> {}: the {} outputs that the peers agree on are the same",
        batch.name,
        agreed.len()
    );
}
