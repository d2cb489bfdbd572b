//! What to set aside for a package's next build.
//!
//! The builds that succeeded set the estimate. One that may have been cut short says only that the
//! package needs at least as much, so it can raise the estimate and never lowers it.

use super::Sample;
use crate::feature::MIB;

/// How many of a package's latest builds count.
pub const SAMPLES_USED: usize = 5;
/// The memory that is set aside for a package with no history.
pub const DEFAULT_ESTIMATE: u64 = 256 * MIB;
const LEAST_ESTIMATE: u64 = 8 * MIB;
/// Anyone can give a build any name, so one large sample counts as at most this many times the next.
const MOST_OUTLYING: u64 = 4;

/// With an eighth more, for the program text and files that a build cannot work without.
pub fn with_margin(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 8)
}

/// Whether a build that was killed at this size would have been killed alone as well.
pub fn had_all(peak_bytes: u64, offered_bytes: u64) -> bool {
    peak_bytes >= offered_bytes - offered_bytes / 16
}

impl Sample {
    /// Whether it says enough to size another build by. One that failed in its first seconds would
    /// otherwise pass for a small one.
    pub fn is_telling(&self) -> bool {
        self.is_complete() || self.ran_out_of_memory() || self.peak_bytes > DEFAULT_ESTIMATE
    }

    /// What it would have taken with this many processes at a time.
    fn memory_with(&self, jobs: u64) -> u64 {
        let width = self.large_processes.min(self.cores);
        let largest_job = self.tmpfs_bytes.saturating_add(self.largest_process_bytes);
        let one_job = if width > 1 { self.peak_bytes.min(largest_job) } else { self.peak_bytes };
        let mut each_more = (width > 1).then(|| (self.peak_bytes - one_job).div_ceil(width - 1));
        // The jobs that were frozen or never started would each have been as large as the largest.
        if self.took_turns || self.cores == 1 {
            each_more = each_more.max(Some(self.largest_process_bytes));
        }
        let Some(each_more) = each_more else { return self.peak_bytes };
        // One that left cores unused would not use more either. Jobs that were frozen early may
        // have been too small to be counted.
        let jobs = if width < self.cores && !self.took_turns { jobs.min(width) } else { jobs };
        one_job.saturating_add(each_more.saturating_mul(jobs.saturating_sub(1)))
    }
}

/// Keeps `history` short and newest first. Only a success makes older samples leave, and only
/// successes count against a success. Any other sample can push out only a smaller one of its kind.
pub fn add_sample(history: &mut Vec<Sample>, sample: Sample) {
    history.reserve_exact(1);
    history.insert(0, sample);
    if sample.is_complete() {
        let (mut all, mut successes): (usize, usize) = (0, 0);
        return history.retain(|it| {
            (all, successes) = (all + 1, successes + usize::from(it.is_complete()));
            (if it.is_complete() { successes } else { all }) <= SAMPLES_USED
        });
    }
    let is_alike =
        |it: &Sample| !it.is_complete() && it.ran_out_of_memory() == sample.ran_out_of_memory();
    let alike = || history.iter().enumerate().filter(|(_, other)| is_alike(other));
    let smallest = alike().rev().min_by_key(|(_, other)| other.peak_bytes);
    if let Some((index, _)) = smallest.filter(|_| alike().count() > SAMPLES_USED) {
        history.remove(index);
    }
}

/// All of `history`, if it has no success.
pub fn since_last_success(history: &[Sample]) -> impl Iterator<Item = &Sample> {
    history.iter().take_while(|sample| !sample.is_complete())
}

/// The memory for a build that runs this many processes at a time. `history` is newest first.
pub fn estimate_memory(history: &[Sample], jobs: u64) -> Option<u64> {
    let usual = usual(history, |sample| Some(sample.memory_with(jobs)))?;
    let kills = history.iter().filter(|sample| sample.ran_out_of_memory()).count() as u64;
    // A kill says only that it needs more than it had, until a build gets to the end.
    let killed = since_last_success(history).filter(|sample| sample.ran_out_of_memory());
    let doubled = killed.map(|sample| sample.memory_with(jobs).saturating_mul(2));
    let estimate = with_margin(usual).saturating_add((usual / 4).saturating_mul(kills));
    Some(doubled.fold(estimate, u64::max).max(LEAST_ESTIMATE))
}

/// Whether a build since the last success, if there is one, was cut short beyond the peak of every
/// success. Nothing then says how much more the package needs.
pub fn is_outgrown(history: &[Sample]) -> bool {
    let successes = history.iter().filter(|it| it.is_complete());
    let most = successes.map(|it| with_margin(it.peak_bytes)).max().unwrap_or(0);
    since_last_success(history).any(|it| it.peak_bytes > most)
}

/// The space for its build directory and its outputs. Nothing, until a measured success.
pub fn estimate_disk(history: &[Sample]) -> Option<[u64; 2]> {
    let parts = [|it: &Sample| it.build_directory_bytes, |it: &Sample| it.output_bytes];
    has_measured_success(history).then(|| parts.map(|part| with_margin(most(history, part))))
}

/// One that `asks` for KVM is taken to make a VM, until it has been seen to the end.
pub fn estimate_vms(history: &[Sample], asks: bool) -> u64 {
    most(history, |it| it.vms).max(u64::from(asks && !has_measured_success(history)))
}

/// A sandbox always has some files. A sample with none is from before disks and VMs were measured.
fn has_measured_success(history: &[Sample]) -> bool {
    history.iter().any(|it| it.is_complete() && it.output_bytes > 0)
}

/// For an amount that is 0 where it was not measured. The newest always counts in full.
fn most(history: &[Sample], amount: fn(&Sample) -> u64) -> u64 {
    let usual = usual(history, |sample| Some(amount(sample)).filter(|amount| *amount > 0));
    usual.max(history.first().map(amount)).unwrap_or(0)
}

/// The largest amount in `history`, but for an outlier. Only successes can make a success one.
fn usual(history: &[Sample], amount: impl Fn(&Sample) -> Option<u64>) -> Option<u64> {
    let [successes, cut_short]: [Vec<u64>; 2] = [true, false].map(|complete| {
        history.iter().filter(|it| it.is_complete() == complete).filter_map(&amount).collect()
    });
    let least = match successes[..] {
        [] => return cut_short.into_iter().max(),
        // The first of all stands until two disagree with it, or one tiny sample would undo it.
        [last, first] => last.max(first),
        [last, ..] => last.max(without_outlier(successes)),
    };
    Some(least.max(without_outlier([cut_short, vec![least]].concat())))
}

/// The largest, but no more than `MOST_OUTLYING` times the next.
fn without_outlier(mut needs: Vec<u64>) -> u64 {
    needs.sort_unstable();
    let largest = needs.pop().unwrap_or(0);
    largest.min(needs.pop().map_or(u64::MAX, |next| next.saturating_mul(MOST_OUTLYING)))
}
