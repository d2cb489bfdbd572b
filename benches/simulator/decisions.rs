//! What one decision costs while many wait: a build ends, or another arrives.

use std::time::{Duration, Instant};

use governor::feature::{GIB, Needs, Offer};
use governor::history::{Entry, Outcome, Sample};
use governor::scheduler::{Capacity, Event, Scheduler, Turn};

use crate::FARM;
use crate::governed::{Governed, History};
use crate::host::{Host, Setting};
use crate::workload::{Build, log_normal};

const ROUNDS: usize = 5000;

/// The mean time, with this many waiting.
type Measure = fn(usize) -> Duration;

pub fn compare() {
    let measures: [(&str, Measure); 2] =
        [("a scheduling decision", mean_decision), ("a step of the governor", mean_step)];
    for (what, mean) in measures {
        let (few, many) = (mean(10_000), mean(100_000));
        println!(
            "=> {what}: {few:.1?} with 10,000 waiting, and {many:.1?} with 100,000, {:.2} times as long",
            many.div_duration_f64(few)
        );
    }
}

/// One package in ten has no history.
fn histories(count: usize) -> Vec<Option<Sample>> {
    let mut random = fastrand::Rng::with_seed(1);
    let one = |_| {
        let cpu_ms = log_normal(&mut random, 60_000.0, 1.5) as u64;
        let sample = Sample {
            peak_bytes: (log_normal(&mut random, GIB as f64, 1.3) as u64).min(64 * GIB),
            cores: FARM.cores as u64,
            cpu_ms,
            duration_ms: cpu_ms / if random.bool() { 1 } else { random.u64(2..=32) },
            outcome: Outcome::Succeeded,
            ..Sample::default()
        };
        (random.u32(0..10) > 0).then_some(sample)
    };
    (0..count).map(one).collect()
}

/// A whole step, which also makes the log lines, the targets and the signals.
/// Its cost follows the number of builds that run, and several times as many do with the longer line.
fn mean_step(waiting: usize) -> Duration {
    let (mut history, mut builds) = (History::default(), Vec::<Build>::new());
    for (index, sample) in histories(waiting + ROUNDS).into_iter().enumerate() {
        let (package, source, ended_ms) = (format!("p{index}"), "nix".to_owned(), index as u64);
        builds.push(Build { name: package.clone(), ..Build::default() });
        if let Some(sample) = sample {
            history.recent.add(&Entry { package, source, sample, ended_ms, ..Entry::default() });
        }
    }
    let mut governed = Governed::new(FARM, history);
    let mut host = Host::new(&builds, FARM, Setting { builds: usize::MAX, jobs: 1 });
    (0..waiting).for_each(|index| governed.submit(index, None, &host));
    governed.step(&mut host);
    let started = Instant::now();
    for index in waiting..builds.len() {
        let oldest = *host.running.keys().next().unwrap();
        host.now += 0.001;
        governed.end(oldest, false, &host);
        host.running.remove(&oldest);
        governed.step(&mut host);
        governed.submit(index, None, &host);
        governed.step(&mut host);
    }
    started.elapsed() / (2 * ROUNDS as u32)
}

fn mean_decision(waiting: usize) -> Duration {
    let offer = Offer::of(&format!("cpu:{} mem:{}", FARM.cores, FARM.bytes >> 30));
    let cores = (0..FARM.cores as u32).collect();
    let mut scheduler = Scheduler::new(Capacity { offer, cores, ..Capacity::default() });
    let mut arrivals = histories(waiting + ROUNDS).into_iter().enumerate();
    arrivals.by_ref().take(waiting).for_each(|arrival| submit(&mut scheduler, arrival));
    let started = Instant::now();
    for arrival in arrivals {
        let (oldest, _) = scheduler.grants().min_by_key(|(_, grant)| grant.holding.since).unwrap();
        scheduler.note(Event::Ended(oldest), Duration::from_millis(arrival.0 as u64));
        scheduler.serve();
        submit(&mut scheduler, arrival);
    }
    started.elapsed() / (2 * ROUNDS as u32)
}

fn submit(scheduler: &mut Scheduler, (index, history): (usize, Option<Sample>)) {
    let arrived = Duration::from_millis(index as u64);
    let turn = Turn { user: index as u32 % 4, arrived, ..Turn::default() };
    let ticket = scheduler.size(Needs::default(), turn, history.as_slice());
    scheduler.note(Event::Submitted { id: index as u64, ticket }, arrived);
    scheduler.serve();
}
