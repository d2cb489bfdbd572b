//! What one decision costs while many wait: a build ends, or another arrives.

use std::time::{Duration, Instant};

use governor::feature::{Needs, Offer};
use governor::scheduler::{Capacity, Event, Scheduler, Turn};

use crate::governed::Governed;
use crate::host::{CORES, Host, MEMORY};
use crate::policies::Policy;
use crate::workload::{self, Build};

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

/// With the words for logs, the targets and the signals.
fn mean_step(waiting: usize) -> Duration {
    let builds = workload::generate(1, waiting + ROUNDS);
    let (mut governed, mut host) = (Governed::new(), Host::new(&builds));
    governed.learn(&builds);
    (0..waiting).for_each(|index| governed.submit(index, &mut host));
    let started = Instant::now();
    for index in waiting..builds.len() {
        let (oldest, _) = host.running.pop_first().unwrap();
        host.now += 0.001;
        governed.ended(oldest, None, &mut host);
        governed.submit(index, &mut host);
    }
    started.elapsed() / (2 * ROUNDS as u32)
}

fn mean_decision(waiting: usize) -> Duration {
    let offer = Offer::of(&format!("cpu:{CORES} mem:{}", MEMORY >> 30));
    let cores = (0..CORES as u32).collect();
    let mut scheduler = Scheduler::new(Capacity { offer, cores, ..Capacity::default() });
    let mut arrivals = workload::generate(1, waiting + ROUNDS).into_iter().enumerate();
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

fn submit(scheduler: &mut Scheduler, (index, build): (usize, Build)) {
    let arrived = Duration::from_millis(index as u64);
    let turn = Turn { user: index as u32 % 4, arrived, ..Turn::default() };
    let ticket = scheduler.size(Needs::default(), turn, build.history.as_slice());
    scheduler.note(Event::Submitted { id: index as u64, ticket }, arrived);
    scheduler.serve();
}
