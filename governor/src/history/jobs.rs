//! What a build's jobs used, and what that says of the jobs to come.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::with_margin;
use crate::feature::MIB;
use crate::tool::Call;

/// How many of a build's jobs are stored: half for their size, and half for their length.
pub const JOBS_KEPT: usize = 256;
/// How many programs are told apart. A build names its own programs, so there must be a bound.
const MOST_PROGRAMS: usize = 32;
/// Shorter ones, such as a configure script's, say nothing of their siblings.
const LEAST_TELLING_MS: u64 = 100;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobSample {
    pub call: Call,
    pub shape: Shape,
    /// Whether its shape comes from a build that succeeded. Otherwise it may have been killed half
    /// way, or while it was held, and its shape is only the least that it needs.
    pub is_complete: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    pub peak_bytes: u64,
    /// Its size when it had had half of its CPU time.
    pub half_way_bytes: u64,
    pub cpu_ms: u64,
}

/// The usual job of each program, which follows the latest.
#[derive(Clone, Debug, Default)]
pub(crate) struct Usual(BTreeMap<String, Shape>);

/// The jobs of one running build.
#[derive(Clone, Debug, Default)]
pub(crate) struct JobHistory {
    /// From its package's last build.
    earlier: BTreeMap<Call, JobSample>,
    finished: BTreeMap<Call, JobSample>,
    siblings: Usual,
}

impl Shape {
    /// For a program that has not run on this host.
    const FIRST_GUESS: Self =
        Self { peak_bytes: 128 * MIB, half_way_bytes: 96 * MIB, cpu_ms: 2000 };

    /// It grows in a straight line to each of its two known sizes.
    pub fn bytes_after(&self, cpu_ms: u64) -> u64 {
        let halves = 2.0 * cpu_ms as f64 / self.cpu_ms.max(1) as f64;
        let first = self.half_way_bytes.min(self.peak_bytes);
        let second = (self.peak_bytes - first) as f64 * (halves - 1.0).clamp(0.0, 1.0);
        (first as f64 * halves.min(1.0) + second) as u64
    }

    fn blend(self, other: Self, blend: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            peak_bytes: blend(self.peak_bytes, other.peak_bytes),
            half_way_bytes: blend(self.half_way_bytes, other.half_way_bytes),
            cpu_ms: blend(self.cpu_ms, other.cpu_ms),
        }
    }
}

impl Usual {
    /// It rises at once and falls slowly, since too low a guess costs more than too high a one.
    pub fn add(&mut self, program: &str, shape: Shape) {
        let has_room = self.0.len() < MOST_PROGRAMS || self.0.contains_key(program);
        if shape.cpu_ms >= LEAST_TELLING_MS && has_room {
            let usual = self.0.entry(program.to_owned()).or_insert(shape);
            *usual = usual.blend(shape, |old, new| new.max(old - old.saturating_sub(new) / 4));
        }
    }
}

impl JobHistory {
    pub fn recall(&mut self, earlier: Vec<JobSample>) {
        self.earlier = by_call(earlier);
    }

    pub fn add(&mut self, call: &Call, shape: Shape) {
        self.siblings.add(&call.program, shape);
        raise(&mut self.finished, JobSample { call: call.clone(), shape, is_complete: false });
        if self.finished.len() > 2 * JOBS_KEPT {
            self.finished = by_call(most_telling(std::mem::take(&mut self.finished)));
        }
    }

    /// What this very call used before. One with no name, such as `clang @file`, is never known.
    pub fn known(&self, call: &Call) -> Option<Shape> {
        let job = self.earlier.get(call).filter(|it| it.is_complete).or(self.finished.get(call));
        job.filter(|_| !call.output.is_empty()).map(|job| self.raised(call, job.shape))
    }

    pub fn guess(&self, call: &Call, on_host: &Usual) -> Shape {
        let usual = self.siblings.0.get(&call.program).or(on_host.0.get(&call.program));
        self.raised(call, *usual.unwrap_or(&Shape::FIRST_GUESS))
    }

    /// To what the call has reached in the last build, however that ended.
    fn raised(&self, call: &Call, shape: Shape) -> Shape {
        let earlier = self.earlier.get(call).filter(|_| !call.output.is_empty());
        earlier.map_or(shape, |job| shape.blend(job.shape, u64::max))
    }

    /// The jobs to store. A build that was cut short keeps those of the build before it, and can
    /// only raise their sizes.
    pub fn summary(&self, is_complete: bool) -> Vec<JobSample> {
        let mut all = if is_complete { BTreeMap::new() } else { self.earlier.clone() };
        for job in self.finished.values() {
            raise(&mut all, JobSample { is_complete, ..job.clone() });
        }
        most_telling(all)
    }
}

fn by_call(jobs: Vec<JobSample>) -> BTreeMap<Call, JobSample> {
    jobs.into_iter().map(|job| (job.call.clone(), job)).collect()
}

/// Calls that cannot be told apart count as the largest of them.
fn raise(jobs: &mut BTreeMap<Call, JobSample>, job: JobSample) {
    let JobSample { shape, is_complete, .. } = job;
    let kept = jobs.entry(job.call.clone()).or_insert(job);
    kept.is_complete &= is_complete || shape.peak_bytes <= with_margin(kept.shape.peak_bytes);
    kept.shape = kept.shape.blend(shape, u64::max);
}

/// The largest and the longest by turns, so the first two set a build's peak and its length.
fn most_telling(jobs: BTreeMap<Call, JobSample>) -> Vec<JobSample> {
    let mut left: Vec<JobSample> = jobs.into_values().collect();
    let mut kept: Vec<JobSample> = Vec::new();
    while kept.len() < JOBS_KEPT {
        let measure = |it: &Shape| if kept.len() % 2 == 0 { it.peak_bytes } else { it.cpu_ms };
        let next = (0..left.len()).min_by_key(|index| Reverse(measure(&left[*index].shape)));
        let Some(index) = next else { break };
        kept.push(left.swap_remove(index));
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(output: impl ToString) -> Call {
        Call { program: "cc1".into(), output: output.to_string() }
    }

    fn shape(mebibytes: u64, cpu_ms: u64) -> Shape {
        Shape { peak_bytes: mebibytes * MIB, half_way_bytes: 0, cpu_ms }
    }

    fn complete(output: &str, shape: Shape) -> JobSample {
        JobSample { call: call(output), shape, is_complete: true }
    }

    #[test]
    fn of_very_many_jobs_the_largest_and_the_longest_are_kept() {
        let mut history = JobHistory::default();
        (1..=5000).for_each(|number| history.add(&call(number), shape(number, 5001 - number)));
        let kept = history.summary(true);
        assert_eq!((kept.len(), &kept[0].call, &kept[1].call), (JOBS_KEPT, &call(5000), &call(1)));
    }

    #[test]
    fn only_a_build_that_succeeds_lowers_the_size_of_a_job() {
        let mut history = JobHistory::default();
        history.recall(vec![complete("a.c", shape(900, 5000))]);
        history.add(&call("a.c"), shape(100, 500));
        let stored = [false, true].map(|is_complete| history.summary(is_complete)[0].shape);
        assert_eq!(stored, [shape(900, 5000), shape(100, 500)]);
    }

    #[test]
    fn a_job_of_a_build_that_was_cut_short_only_raises_a_guess() {
        let (mut first, mut second) = (JobHistory::default(), JobHistory::default());
        first.recall(["old.c", "grown.c"].map(|output| complete(output, shape(56, 500))).into());
        for (output, mebibytes) in
            [("old.c", 60), ("grown.c", 99), ("small.c", 1), ("large.c", 900)]
        {
            first.add(&call(output), shape(mebibytes, 10));
        }
        second.recall(first.summary(false));
        let known =
            ["old.c", "grown.c", "small.c", "large.c"].map(|output| second.known(&call(output)));
        assert_eq!(known, [Some(shape(60, 500)), None, None, None]);
        let guess = |output| second.guess(&call(output), &Usual::default()).peak_bytes;
        assert_eq!([guess("small.c"), guess("large.c")], [guess("new.c"), 900 * MIB]);
        second.add(&call("large.c"), shape(20, 10));
        assert_eq!(second.known(&call("large.c")), Some(shape(900, 10)), "another of that name");
    }

    #[test]
    fn a_job_is_sized_by_its_call_then_its_siblings_and_then_its_program() {
        let (mut history, mut on_host) = (JobHistory::default(), Usual::default());
        on_host.add("cc1", shape(30, 1000));
        history.add(&call("conftest.c"), shape(5, 10));
        assert_eq!(history.guess(&call("new.c"), &on_host), shape(30, 1000));
        history.add(&call("a.c"), shape(70, 1000));
        assert_eq!(history.guess(&call("new.c"), &on_host), shape(70, 1000));
        history.recall(vec![complete("b.c", shape(900, 1))]);
        assert_eq!(history.known(&call("b.c")), Some(shape(900, 1)));
        assert_eq!([true, false].map(|complete| history.summary(complete).len()), [2, 3]);
        history.add(&call(""), shape(5, 10));
        assert_eq!(history.known(&call("")), None);
    }
}
