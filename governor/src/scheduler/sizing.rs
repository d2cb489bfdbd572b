//! Sizing a build from what earlier builds of its package used.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Request, Scheduler, Turn};
use crate::feature::{CPU, Feature, MEM, MIB, Needs};

/// How many of a package's latest builds count.
pub const SAMPLES_USED: usize = 5;
const DEFAULT_ESTIMATE: u64 = 256 * MIB;
/// On a small host the default shrinks, so that it alone never holds back this many builds.
const UNKNOWN_BUILDS_THAT_ALWAYS_FIT: u64 = 16;
const LEAST_ESTIMATE: u64 = 8 * MIB;
/// Anyone can give a build any name, so one large sample counts as at most this many times the next.
const MOST_OUTLYING: u64 = 4;

/// What one build used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The most memory that could not be reclaimed.
    pub peak_bytes: u64,
    /// At about that moment: what was in a tmpfs, the largest process, and how many were large.
    pub tmpfs_bytes: u64,
    pub largest_process_bytes: u64,
    pub large_processes: u64,
    /// Whether some of those were frozen before they had their full size.
    pub was_thinned: bool,
    /// The cores that it was given.
    pub cores: u64,
    pub cpu_ms: u64,
    /// From admission to the end, and the part of that in which it was frozen.
    pub duration_ms: u64,
    pub frozen_ms: u64,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Succeeded,
    Failed,
    OutOfMemory,
    /// Cancelled, or killed for another reason.
    Stopped,
    /// The kernel did not say how.
    #[default]
    #[serde(other)]
    Ended,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Outcome::Succeeded => "succeeded",
            Outcome::Failed => "failed",
            Outcome::OutOfMemory => "out-of-memory",
            Outcome::Stopped => "stopped",
            Outcome::Ended => "ended",
        }
    }

    /// A name from a later version is an end of unknown kind.
    pub fn named(name: &str) -> Self {
        let known = [Self::Succeeded, Self::Failed, Self::OutOfMemory, Self::Stopped];
        known.into_iter().find(|outcome| outcome.name() == name).unwrap_or_default()
    }

    pub fn is_complete(self) -> bool {
        matches!(self, Outcome::Succeeded | Outcome::Ended)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prediction {
    /// Absent until a build has run to its end.
    pub duration: Option<Duration>,
    pub cpu_time: Option<Duration>,
    pub job_limit: Option<u64>,
}

/// What is known of a request besides its needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Applicant<'a> {
    pub user: u32,
    pub priority: i32,
    pub arrived: Duration,
    /// Newest first.
    pub history: &'a [Sample],
}

/// With an eighth more, for the program text and files that a build cannot work without.
pub fn with_margin(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 8)
}

impl Sample {
    /// Whether it says enough to size another build by. One that failed in its first seconds would
    /// otherwise pass for a small one.
    pub fn is_telling(&self) -> bool {
        self.outcome.is_complete()
            || self.outcome == Outcome::OutOfMemory
            || self.peak_bytes > DEFAULT_ESTIMATE
    }

    /// What it would have taken with this many jobs at a time.
    fn memory_with(&self, jobs: u64) -> u64 {
        let width = self.large_processes.min(self.cores);
        let largest_job = self.tmpfs_bytes.saturating_add(self.largest_process_bytes);
        let one_job = if width > 1 { self.peak_bytes.min(largest_job) } else { self.peak_bytes };
        let mut each_more = (width > 1).then(|| (self.peak_bytes - one_job).div_ceil(width - 1));
        // The jobs that were frozen or never started would each have been as large as the largest.
        if self.was_thinned || self.cores == 1 {
            each_more = each_more.max(Some(self.largest_process_bytes));
        }
        let Some(each_more) = each_more else { return self.peak_bytes };
        // One that left cores unused would not use more either. Jobs that were frozen early may
        // have been too small to be counted.
        let jobs = if width < self.cores && !self.was_thinned { jobs.min(width) } else { jobs };
        one_job.saturating_add(each_more.saturating_mul(jobs.saturating_sub(1)))
    }
}

/// The memory to set aside for a build with this many jobs. `history` is newest first.
pub fn estimate_memory(history: &[Sample], jobs: u64) -> Option<u64> {
    let was_killed = |sample: &&Sample| sample.outcome == Outcome::OutOfMemory;
    let mut needs: Vec<u64> = history.iter().map(|sample| sample.memory_with(jobs)).collect();
    // The first of all stands until two disagree with it, or one tiny sample would undo it.
    let first = if let [_, first] = needs[..] { first } else { 0 };
    needs.sort_unstable();
    let largest = needs.pop()?;
    let usual = largest
        .min(needs.pop().map_or(u64::MAX, |next| next.saturating_mul(MOST_OUTLYING)))
        .max(first);
    let kills = history.iter().filter(was_killed).count() as u64;
    // A kill says only that it needs more than it had, until a build gets to the end.
    let unfinished = history.iter().take_while(|sample| !sample.outcome.is_complete());
    let doubled =
        unfinished.filter(was_killed).map(|sample| sample.memory_with(jobs).saturating_mul(2));
    let estimate = with_margin(usual).saturating_add((usual / 4).saturating_mul(kills));
    Some(doubled.fold(estimate, u64::max).max(LEAST_ESTIMATE))
}

fn median(history: &[Sample], milliseconds: impl Fn(&Sample) -> u64) -> Option<Duration> {
    let complete = history.iter().filter(|sample| sample.outcome.is_complete());
    let mut values: Vec<u64> = complete.map(milliseconds).collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied().map(Duration::from_millis)
}

impl Scheduler {
    /// The request of a build with processes, which use memory whether or not they say so. CPU time
    /// gets no estimate: the kernel shares it, so running short only slows a build down.
    pub fn size(&self, needs: Needs, applicant: Applicant<'_>) -> Request {
        let (history, capacity) = (applicant.history, self.capacity());
        let mut request = Request { needs, ..Request::default() };
        let mut prediction = Prediction {
            duration: median(history, |sample| sample.duration_ms.saturating_sub(sample.frozen_ms)),
            cpu_time: median(history, |sample| sample.cpu_ms),
            job_limit: None,
        };
        let mut memory_share: f64 = 0.0;
        if let (None, Some(offered)) = (request.needs.base.amount(MEM), capacity.stated(MEM)) {
            let declared = request.needs.base.amount(CPU);
            let cores = declared.unwrap_or(self.offered_cores().len().max(1) as u64);
            // Not up to the brim, where it could start only on an empty host.
            let fits = |jobs: &u64| estimate_memory(history, *jobs) <= Some(offered - offered / 4);
            let helps =
                declared.is_none() && estimate_memory(history, 1) < estimate_memory(history, cores);
            let jobs = if helps { (1..=cores).rev().find(fits).unwrap_or(1) } else { cores };
            prediction.job_limit = (jobs < cores).then_some(jobs);
            let known = estimate_memory(history, jobs)
                .map(|bytes| bytes.min(offered).next_multiple_of(MIB).min(offered));
            memory_share = known.unwrap_or(0) as f64 / offered.max(1) as f64;
            let default = DEFAULT_ESTIMATE.min(offered / UNKNOWN_BUILDS_THAT_ALWAYS_FIT);
            request.estimate.set(MEM, known.unwrap_or(default));
        }
        request.prediction = (!history.is_empty()).then_some(prediction);
        self.place(request, applicant, memory_share)
    }

    /// The request of a grant that only counts.
    pub fn size_exactly(&self, needs: Needs, applicant: Applicant<'_>) -> Request {
        self.place(Request { needs, ..Request::default() }, applicant, 0.0)
    }

    /// The request of a build that is only observed: it takes nothing, and so never waits.
    pub fn waive(&self, needs: Needs, applicant: Applicant<'_>) -> Request {
        let offered = needs.features().filter(|feature| self.offered().offer.names(&feature.name));
        let bare: Needs = offered.map(|feature| Feature { amount: None, ..feature }).collect();
        Request { waived: Some(needs), ..self.size_exactly(bare, applicant) }
    }

    fn place(&self, mut request: Request, applicant: Applicant<'_>, memory_share: f64) -> Request {
        let Applicant { user, priority, arrived, .. } = applicant;
        request.turn = Turn { user, priority, arrived, rank: 0 };
        request.turn.rank = self.queue.rank(&request, memory_share);
        request
    }
}
