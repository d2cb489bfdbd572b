//! The memory of the jobs that share one limit: the pool's, or that which a build declares.
//!
//! This is the banker's rule. The jobs are *safe* if they can finish one after another, each with
//! what those before it have returned. While they stay so, pausing is enough, and no work is lost.

use std::time::Duration;

use super::Job;

#[derive(Debug, Default)]
pub(super) struct Room<'a> {
    pub bytes: u64,
    /// What the jobs have, with the next step of each that has been let run.
    pub taken: u64,
    /// The most that one job can count on: the room, less what jobs outside `claims` have.
    most: u64,
    /// Least need first, which is the best order to finish in.
    claims: Vec<Claim<'a>>,
}

#[derive(Clone, Copy, Debug)]
struct Claim<'a> {
    job: &'a Job,
    has: u64,
    needs: u64,
    runs: bool,
}

impl<'a> Room<'a> {
    /// `begun` are those of the `jobs` that keep their memory until they are through.
    pub fn new(bytes: u64, jobs: &[&'a Job], begun: &[&'a Job]) -> Self {
        let sum = |jobs: &[&Job]| jobs.iter().map(|job| job.reading.bytes).sum::<u64>();
        let (taken, claims) = (sum(jobs), Vec::new());
        let mut room =
            Self { bytes, taken, most: bytes.saturating_sub(taken - sum(begun)), claims };
        room.claims = begun.iter().map(|job| room.claim_of(job, 0)).collect();
        room.claims.sort_by_key(|claim| claim.needs);
        room
    }

    pub fn free(&self) -> u64 {
        self.bytes.saturating_sub(self.taken)
    }

    /// The job goes on for one more step.
    pub fn let_run(&mut self, job: &'a Job) {
        let claim = Claim { runs: true, ..self.claim_of(job, job.step()) };
        self.claims.retain(|other| other.job.pid() != job.pid());
        self.claims.insert(self.claims.partition_point(|it| it.needs < claim.needs), claim);
        self.taken += job.step();
    }

    pub fn has_step_for(&self, job: &Job) -> bool {
        job.step() <= self.free()
    }

    /// Whether it can still finish after its next step, once those that can finish before it have.
    /// It then returns all that it has taken, so the others are no worse off.
    pub fn stays_safe(&self, job: &'a Job) -> bool {
        let Some(mut free) = self.free().checked_sub(job.step()) else { return false };
        let needs = self.claim_of(job, job.step()).needs;
        for other in self.claims.iter().filter(|it| it.job.pid() != job.pid()) {
            if needs <= free || other.needs > free {
                break;
            }
            free += other.has;
        }
        needs <= free
    }

    /// Whether it could run for this long with no job being paused.
    pub fn fits_for(&self, job: &'a Job, time: Duration) -> bool {
        let running = self.claims.iter().copied().filter(|it| it.runs);
        let growth = |it: Claim<'_>| it.job.bytes_after(time).saturating_sub(it.has).min(it.needs);
        running.chain([self.claim_of(job, 0)]).map(growth).sum::<u64>() <= self.free()
    }

    /// Whether `waiter` has room beside it and the others, once those that are too large have ended.
    pub fn leaves_room(&self, job: &Job, waiter: &Job) -> bool {
        let beside = self.most.saturating_sub(waiter.most_needed(self.bytes));
        let peaks = self.claims.iter().map(|claim| claim.job.expected_peak());
        peaks.filter(|peak| *peak <= beside).sum::<u64>() + job.expected_peak() <= beside
    }

    /// A job that is expected to be too large claims all that there is, and so runs alone.
    fn claim_of(&self, job: &'a Job, step: u64) -> Claim<'a> {
        let has = job.reading.bytes + step;
        let needs = job.most_needed(self.bytes).min(self.most).saturating_sub(has);
        Claim { job, has, needs, runs: false }
    }
}
