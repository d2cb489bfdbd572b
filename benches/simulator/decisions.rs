//! What one decision costs while many wait: a build ends, or another arrives.

use std::time::{Duration, Instant};

use governor::feature::Needs;
use governor::scheduler::{Applicant, Event, Scheduler};

use crate::policies::Governed;
use crate::workload::{self, Build};

const ROUNDS: usize = 5000;

pub fn compare() {
    let (few, many) = (mean_decision(10_000), mean_decision(100_000));
    println!(
        "=> a decision: {few:.1?} with 10,000 waiting, and {many:.1?} with 100,000, {:.2} times as long",
        many.div_duration_f64(few)
    );
}

fn mean_decision(waiting: usize) -> Duration {
    let Governed(mut scheduler) = Governed::new();
    let mut arrivals = workload::generate(1, waiting + ROUNDS).into_iter().enumerate();
    arrivals.by_ref().take(waiting).for_each(|arrival| submit(&mut scheduler, arrival));
    let started = Instant::now();
    for arrival in arrivals {
        let (oldest, _) = scheduler.grants().min_by_key(|(_, grant)| grant.holding.since).unwrap();
        scheduler.handle(Event::Ended(oldest), Duration::from_millis(arrival.0 as u64));
        submit(&mut scheduler, arrival);
    }
    started.elapsed() / (2 * ROUNDS as u32)
}

fn submit(scheduler: &mut Scheduler, (index, build): (usize, Build)) {
    let arrived = Duration::from_millis(index as u64);
    let applicant = Applicant {
        user: index as u32 % 4,
        arrived,
        history: build.history.as_slice(),
        priority: 0,
    };
    let request = scheduler.size(Needs::default(), applicant);
    scheduler.handle(Event::Submitted { id: index as u64, request }, arrived);
}
