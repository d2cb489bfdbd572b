mod pressure;
mod scenarios;
mod sizing;

use super::*;
use crate::feature::{Needs, Offer};
use crate::history::{Outcome, Sample};

impl Scheduler {
    fn handle(&mut self, event: Event, now: Duration) -> Vec<Action> {
        [self.note(event, now), self.serve()].concat()
    }
}

/// `gpu` comes in units.
fn capacity(offer: &str) -> Capacity {
    let offer = Offer::of(offer);
    let units = offer
        .amount("gpu")
        .map(|count| ("gpu".to_owned(), (0..count).map(|index| format!("card{index}")).collect()));
    Capacity {
        offer,
        units: units.into_iter().collect(),
        cores: vec![0, 1, 2, 3],
        ..Capacity::default()
    }
}

fn ticket(scheduler: &Scheduler, needs: &str) -> Ticket {
    scheduler.size(Needs::of(needs), Turn::default(), &[])
}

/// In a pool so large that only the ledger minds.
fn using(builds: impl IntoIterator<Item = (Id, u64)>) -> Event {
    let usage = |(id, resident)| (id, Reading { resident, ..Reading::default() });
    let builds = builds.into_iter().map(usage).collect();
    Event::Observed(Readings { builds, pool_bytes: 1 << 50, ..Readings::default() })
}

/// A build that ran on one core of four.
fn sample(mebibytes: u64, seconds: u64) -> Sample {
    Sample {
        peak_bytes: mebibytes << 20,
        cores: 4,
        cpu_ms: seconds * 1000,
        duration_ms: seconds * 1000,
        outcome: Outcome::Succeeded,
        ..Sample::default()
    }
}
