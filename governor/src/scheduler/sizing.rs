//! Turning needs and history into a ticket.

use std::time::Duration;

use super::{Prediction, Scheduler, Ticket, Turn};
use crate::feature::{CPU, Feature, MEM, MIB, Needs};
use crate::history::{DEFAULT_ESTIMATE, Sample, estimate_memory, is_outgrown};

/// On a small host the default shrinks, so that it alone never holds back this many builds.
const UNKNOWN_BUILDS_THAT_ALWAYS_FIT: u64 = 16;

pub(super) fn default_estimate(offered_bytes: u64) -> u64 {
    DEFAULT_ESTIMATE.min(offered_bytes / UNKNOWN_BUILDS_THAT_ALWAYS_FIT)
}

fn median(history: &[Sample], milliseconds: impl Fn(&Sample) -> u64) -> Option<Duration> {
    let complete = history.iter().filter(|sample| sample.is_complete());
    let mut values: Vec<u64> = complete.map(milliseconds).collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied().map(Duration::from_millis)
}

impl Scheduler {
    /// The ticket of a build with processes, which use memory whether or not they say so. CPU time
    /// gets no estimate: the kernel shares it, so running short only slows a build down.
    /// `history` is newest first.
    pub fn size(&self, needs: Needs, turn: Turn, history: &[Sample]) -> Ticket {
        let capacity = self.capacity();
        let history: &[Sample] = &Vec::from_iter(history.iter().map(Sample::floor));
        let mut ticket = Ticket { needs, turn, ..Ticket::default() };
        let mut prediction = Prediction {
            duration: median(history, |sample| sample.duration_ms.saturating_sub(sample.frozen_ms)),
            cpu_time: median(history, |sample| sample.cpu_ms),
            time_alone: median(history, Sample::time_alone_ms),
            is_outgrown: is_outgrown(history),
            job_limit: None,
            largest_job: history.iter().map(|sample| sample.job_bytes).max().unwrap_or(0),
        };
        let mut memory_share: f64 = 0.0;
        if let (None, Some(offered)) = (ticket.needs.base.amount(MEM), capacity.stated(MEM)) {
            let declared = ticket.needs.base.amount(CPU);
            let cores = declared.unwrap_or(self.offered_cores().len().max(1) as u64);
            // Not up to the brim, where it could start only on an empty host.
            let fits = |jobs: &u64| estimate_memory(history, *jobs) <= Some(offered - offered / 4);
            let helps =
                declared.is_none() && estimate_memory(history, 1) < estimate_memory(history, cores);
            let jobs = if helps { (1..=cores).rev().find(fits).unwrap_or(1) } else { cores };
            prediction.job_limit = (jobs < cores).then_some(jobs);
            let known = estimate_memory(history, jobs);
            memory_share = known.unwrap_or(0).saturating_add(prediction.largest_job) as f64
                / self.limits.get(MEM).max(1) as f64;
            let known = known.map(|bytes| bytes.min(offered).next_multiple_of(MIB).min(offered));
            prediction.largest_job = prediction.largest_job.min(offered);
            let default = default_estimate(offered);
            let least = if history.iter().any(Sample::is_complete) { 0 } else { default };
            ticket.estimate.set(MEM, known.unwrap_or(0).max(least));
        }
        ticket.prediction = (!history.is_empty()).then_some(prediction);
        self.ranked(ticket, memory_share)
    }

    /// The ticket of a grant that only counts.
    pub fn size_exactly(&self, needs: Needs, turn: Turn) -> Ticket {
        self.ranked(Ticket { needs, turn, ..Ticket::default() }, 0.0)
    }

    /// The ticket of a build that is only observed: it takes nothing, and so never waits.
    pub fn waive(&self, needs: Needs, turn: Turn) -> Ticket {
        let offered = needs.features().filter(|feature| self.offered.offer.names(&feature.name));
        let bare: Needs = offered.map(|feature| Feature { amount: None, ..feature }).collect();
        Ticket { waived: Some(needs), ..self.size_exactly(bare, turn) }
    }

    fn ranked(&self, mut ticket: Ticket, memory_share: f64) -> Ticket {
        ticket.turn.rank = self.queue.rank(&ticket, memory_share);
        ticket
    }
}
