//! A dispatcher's decisions: which builders to ask about a build, and in what order.
//!
//! What a dispatcher knows may be out of date, so the agent that it asks has the last word.

mod patience;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

pub use patience::Patience;

use crate::feature::{Amounts, CPU, MEM, spell_rounded};
use crate::history::{Key, Recent, Sample, estimate_memory, package_of, since_last_success};
use crate::text::roughly;
use crate::{HostView, Source};

/// What a build with no history adds to a backlog.
const UNKNOWN_CPU_TIME: Duration = Duration::from_secs(60);
/// Builders that would end a build within this of each other are equals.
const SAME_END: Duration = Duration::from_secs(10);
/// A builder is too slow if a build would take over the best time, times this and plus this.
const TOO_SLOW: (f64, Duration) = (1.5, Duration::from_secs(30));
/// How long a build that was sent to wait in a line may take to show there.
const QUEUEING_INTERVAL: Duration = Duration::from_secs(30);
/// From this tolerance on (16 minutes), no build waits for a large builder that takes no work.
const OUT_OF_PATIENCE: u32 = 5;
/// A build that suits every builder joins no line for a job slot until its tolerance passes this.
/// Nix can then give each freed slot to whatever needed the build that just ended, which keeps long
/// chains of dependencies moving.
const SLOT_PATIENCE: u32 = 7;

/// What is known of a build.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    /// The memory that it needs with one job at a time.
    pub least_bytes: u64,
    pub cpu_time: Option<Duration>,
    pub declares_amounts: bool,
}

/// The work that a dispatcher has sent to one builder.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub builds: u32,
    cpu_time: Duration,
    done_at: Duration,
    pub last_queued: Option<Duration>,
}

/// A builder whose agent answers.
#[derive(Clone, Debug)]
pub struct Candidate {
    memory_bytes: u64,
    /// The CPU time that it gets through in a second.
    rate: f64,
    is_in_service: bool,
    is_overloaded: bool,
    has_slot: bool,
    waiting: u32,
    score: f64,
    /// How many things it counts, and its free memory and cores.
    left: (usize, u64, u64),
    backlog: Backlog,
}

#[derive(Debug, Default, PartialEq)]
pub struct Shortlist {
    /// By their indices, the best first.
    pub suited: Vec<usize>,
    pub unsuited: Vec<(usize, Drawback)>,
    /// Those in whose lines it may wait, if none has room.
    pub lines: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drawback {
    /// History says that the build needs this many bytes.
    TooSmall(u64),
    /// The build would take this long.
    TooSlow(Duration),
    TooBusy,
}

impl fmt::Display for Drawback {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::TooSmall(bytes) => write!(
                formatter,
                "too small for the mem:{} that history gives it",
                spell_rounded(MEM, bytes)
            ),
            Self::TooSlow(time) => write!(formatter, "too slow, at {}", roughly(time)),
            Self::TooBusy => write!(formatter, "busy with longer builds"),
        }
    }
}

impl Size {
    /// What history says of the Nix derivation of this name.
    pub fn of(name: &str, history: &Recent) -> Self {
        let samples = history.samples(&Key::new(Source::Nix.name(), 0, &package_of(name)));
        let floor = estimate_memory(&Vec::from_iter(samples.iter().map(Sample::floor)), 1);
        let largest_job = samples.iter().map(|sample| sample.job_bytes).max().unwrap_or(0);
        // It may have been killed in a job, which is no part of its floor.
        let unfinished = since_last_success(samples);
        let killed = unfinished.filter(|it| it.ran_out_of_memory()).map(|it| it.peak_bytes * 2);
        let last_success = samples.iter().find(|sample| sample.is_complete());
        Self {
            least_bytes: killed.fold(floor.unwrap_or(0) + largest_job, u64::max),
            cpu_time: last_success.map(|sample| Duration::from_millis(sample.cpu_ms)),
            declares_amounts: false,
        }
    }
}

impl Backlog {
    pub fn add(&mut self, size: Size, rate: f64, now: Duration) {
        let cpu_time = size.cpu_time.unwrap_or(UNKNOWN_CPU_TIME);
        (self.builds, self.cpu_time) = (self.builds + 1, self.cpu_time + cpu_time);
        self.done_at = self.done_at.max(now) + cpu_time.div_f64(rate);
    }

    pub fn remove(&mut self, size: Size, rate: f64, now: Duration) {
        self.builds = self.builds.saturating_sub(1);
        self.cpu_time = self.cpu_time.saturating_sub(size.cpu_time.unwrap_or(UNKNOWN_CPU_TIME));
        self.done_at = self.done_at.min(now + self.cpu_time.div_f64(rate));
    }
}

impl HostView {
    /// The free part of `cpu` or of `mem`, whichever is smaller.
    pub fn share_left(&self) -> f64 {
        let share = |name: &str| {
            let capacity = self.capacity.stated(name)?;
            Some(self.remaining.get(name) as f64 / capacity.max(1) as f64)
        };
        [CPU, MEM].into_iter().filter_map(share).fold(1.0, f64::min)
    }

    /// Its speed, halved when it is wholly busy. Tenths keep noise in the load from deciding.
    pub fn score(&self, speed: f64, most_jobs: u32) -> f64 {
        let jobs = f64::from(self.running) / f64::from(most_jobs.max(1));
        let busy = self.load.max(jobs).max(1.0 - self.share_left()).min(1.0);
        speed / (1.0 + (busy * 10.0).floor() / 10.0)
    }

    /// Whether it is accepting, or may be kept from that only by its load.
    fn is_in_service(&self) -> bool {
        self.accepting
            || (self.overloaded && !self.drained && self.free_disk >= self.minimum_free_disk)
    }

    pub fn rate(&self, speed: f64) -> f64 {
        (speed * self.capacity.get(CPU).max(1) as f64).max(0.001)
    }

    /// Why it is not worth asking. Its agent may not have told us yet of all that we have `sent`.
    pub fn lack_of_room(&self, wanted: &Amounts, most_jobs: u32, sent: u32) -> Option<String> {
        let jobs = self.running.max(sent);
        let left = |name: &str| spell_rounded(name, self.remaining.get(name));
        // The load may be of our own builds, and takes a while to fall after they end.
        let is_worth_asking = self.accepting || (sent > 0 && self.is_in_service());
        match wanted.exceeding(&self.remaining).next() {
            _ if !is_worth_asking => Some(self.reason.clone()),
            Some(name) => Some(format!("only {name}:{} is free", left(name))),
            None => (jobs >= most_jobs).then(|| format!("it has its {jobs} jobs")),
        }
    }
}

impl Candidate {
    pub fn new(view: &HostView, speed: f64, most_jobs: u32, backlog: Backlog) -> Self {
        let left = &view.remaining;
        Self {
            memory_bytes: view.capacity.stated(MEM).unwrap_or(u64::MAX),
            rate: view.rate(speed),
            is_in_service: most_jobs > 0 && view.is_in_service(),
            is_overloaded: view.overloaded,
            has_slot: view.running.saturating_add(view.waiting).max(backlog.builds) < most_jobs,
            waiting: view.waiting,
            score: view.score(speed, most_jobs),
            left: (left.iter().count(), left.get(MEM), left.get(CPU)),
            backlog,
        }
    }

    fn time_to_end(&self, cpu_time: Duration, now: Duration) -> Duration {
        self.backlog.done_at.saturating_sub(now) + cpu_time.div_f64(self.rate)
    }
}

/// History never rules out every builder. Of equals the plainer and smaller comes first, which keeps
/// the other free for what only it can build. `tolerance` comes from `Patience`.
pub fn shortlist(candidates: &[Candidate], size: Size, tolerance: u32, now: Duration) -> Shortlist {
    let takes_work = |it: &&Candidate| it.is_in_service && it.waiting <= tolerance;
    let awaited = candidates.iter().filter(|it| tolerance < OUT_OF_PATIENCE || takes_work(it));
    let least_bytes = size.least_bytes.min(awaited.map(|it| it.memory_bytes).max().unwrap_or(0));
    let time_to_end = |it: &Candidate| size.cpu_time.map(|cpu_time| it.time_to_end(cpu_time, now));
    let rivals = candidates.iter().filter(takes_work).filter(|it| it.memory_bytes >= least_bytes);
    let longest =
        rivals.filter_map(time_to_end).min().map(|it| it.mul_f64(TOO_SLOW.0) + TOO_SLOW.1);
    let is_too_long = |time: &Duration| longest.is_some_and(|longest| *time > longest);
    let mut list = Shortlist::default();
    for (index, candidate) in candidates.iter().enumerate() {
        let alone = size.cpu_time.map(|cpu_time| cpu_time.div_f64(candidate.rate));
        let drawback = match alone.filter(is_too_long) {
            _ if candidate.memory_bytes < least_bytes => Some(Drawback::TooSmall(least_bytes)),
            Some(time) => Some(Drawback::TooSlow(time)),
            None => time_to_end(candidate)
                .filter(|it| candidate.is_overloaded && is_too_long(it))
                .map(|_| Drawback::TooBusy),
        };
        match drawback {
            Some(drawback) => list.unsuited.push((index, drawback)),
            None => list.suited.push(index),
        }
    }
    let is_choosy =
        size.declares_amounts || list.unsuited.iter().any(|it| it.1 != Drawback::TooBusy);
    list.suited.sort_by_cached_key(|index| {
        let candidate = &candidates[*index];
        let end = time_to_end(candidate).map(|time| time.as_secs() / SAME_END.as_secs());
        // A score is never negative, so its bits are in its own order.
        (end, Reverse(candidate.score.to_bits()), candidate.left)
    });
    let is_open = |it: &Candidate| {
        let waits_for_slot = !(is_choosy || it.has_slot);
        it.waiting < tolerance.saturating_sub(if waits_for_slot { SLOT_PATIENCE } else { 0 })
            && it.backlog.last_queued.is_none_or(|then| now >= then + QUEUEING_INTERVAL)
    };
    list.lines = list.suited.iter().copied().filter(|it| is_open(&candidates[*it])).collect();
    list.lines.sort_by_key(|index| candidates[*index].waiting);
    list
}
