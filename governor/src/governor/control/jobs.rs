//! Following the jobs of running builds, and telling the scheduler what they may draw on.

use std::collections::BTreeSet;
use std::mem::take;
use std::time::Duration;

use crate::feature::{GIB, MEM};
use crate::history::{JobSample, Key};
use crate::scheduler::{Birth, Job, JobGoal, JobReading, Supply, Tenant, tripwire};
use crate::{Admitted, Governor, Id, JobNews, Location, Stage};

/// This part of a limit is left to program text and files, without which no job can run.
const PART_FOR_FILES: u64 = 32;
const MOST_FOR_FILES: u64 = GIB;
/// A build that uses less than this outside its jobs is only waiting for them.
const LEAST_OTHER_WORK: f64 = 0.1;
/// After this many tiny jobs in a row, the next is likely to be another.
const TINY_STREAK: u64 = 16;
/// The room that each core must have before new jobs are looked at late. It is three times what a
/// job can grow by in that time.
const ROOM_TO_LOOK_LATE: u64 = GIB / 2;

impl Admitted<'_> {
    /// A build in its daemon's cgroup cannot be told from its neighbours.
    fn has_jobs_followed(&self) -> bool {
        matches!(self.build.location(), Some(Location::Own | Location::Pool))
    }
}

impl Governor {
    pub(crate) fn hear_of_job(&mut self, pid: u32, news: JobNews) {
        self.output.are_jobs_due = true;
        match (news, self.jobs.all.get_mut(&pid)) {
            (JobNews::Born(id, birth), _) => self.add_job(id, *birth),
            (JobNews::Ended, _) => self.end_job(pid),
            (JobNews::CannotBeHeld, Some(job)) => {
                job.escape(self.now.awake);
                // A goal that was sent meanwhile may have held it again.
                self.output.effects.job_goals.push((job.birth.process, JobGoal::Run));
            }
            (JobNews::Rewound(cpu_time), Some(job)) => {
                let has_lost_work = cpu_time.is_some() && job.has_begun();
                let (id, call, lost) = (job.build, job.birth.call.clone(), job.progress());
                job.end_rewind(cpu_time);
                if has_lost_work {
                    self.change_run(id, |run| run.pace.rewound += lost);
                    self.say(id, format!("{call} will begin again after {:.1} s, since memory ran short; its output does not change", lost.as_secs_f64()));
                }
            }
            (_, None) => {}
        }
    }

    pub(crate) fn recall_jobs(&mut self, id: Id, earlier: Vec<JobSample>) {
        if let Some(run) = self.builds.get_mut(&id).and_then(|build| build.stage.live_run()) {
            run.jobs.recall(earlier);
        }
        self.revise_expectations(id);
    }

    /// Asks for the jobs of an admitted build's last run, if its history says that it had any.
    pub(crate) fn ask_for_earlier_jobs(&mut self, id: Id) {
        let key = self.admitted(id).and_then(|it| it.build.origin.key(it.run.ticket.turn.user));
        let has_jobs = |key: &Key| self.history.samples(key).iter().any(|it| it.job_bytes > 0);
        self.output.effects.wanted_jobs.extend(key.filter(has_jobs).map(|key| (id, key)));
    }

    pub(crate) fn read_jobs(&mut self, readings: Vec<(u32, JobReading)>) {
        for (pid, reading) in readings {
            self.jobs.all.entry(pid).and_modify(|job| job.read(reading, self.now.awake));
        }
        self.output.are_jobs_due = true;
    }

    /// Decides which jobs run. It is called at the end of each step.
    pub(crate) fn schedule_jobs(&mut self) {
        let is_due = take(&mut self.output.are_jobs_due) || !self.output.touched.is_empty();
        if !is_due || self.jobs.all.is_empty() && self.stalled.is_empty() {
            return;
        }
        let goals = self.jobs.plan(&self.supply(), self.now.awake);
        self.output.effects.job_goals.extend(goals);
        let builds_with = |test: fn(&Job) -> bool| -> BTreeSet<Id> {
            self.jobs.all.values().filter(|job| test(job)).map(|job| job.build).collect()
        };
        let stalled =
            &builds_with(|it| !it.runs()) - &builds_with(|it| it.runs() && !it.reading.is_asleep);
        let (now, earlier) = (self.now.awake, take(&mut self.stalled));
        let since = |id: Id| (id, earlier.get(&id).copied().unwrap_or(now));
        self.stalled = stalled.into_iter().map(since).collect();
        for (id, since) in earlier.into_iter().filter(|(id, _)| !self.stalled.contains_key(id)) {
            let run = self.builds.get_mut(&id).and_then(|build| build.stage.live_run());
            run.into_iter().for_each(|run| run.time_stalled += now - since);
        }
    }

    /// Whether new jobs may be looked at late. Following a tiny job costs much of its own time.
    pub(crate) fn expects_tiny_jobs(&self) -> bool {
        let has_room = |supply: Supply| {
            let rooms = supply.tenants.values().map(|it| it.own_room.unwrap_or(supply.room));
            rooms.min() >= Some(ROOM_TO_LOOK_LATE * self.host().resources.cpu)
        };
        self.jobs.tiny_in_a_row >= TINY_STREAK
            && !self.jobs.all.values().any(Job::has_begun)
            && has_room(self.supply())
    }

    /// For a build that has ended, or is being killed.
    pub(crate) fn forget_jobs_of(&mut self, id: Id) {
        let pids: Vec<u32> = self.jobs.of(id).map(Job::pid).collect();
        pids.into_iter().for_each(|pid| self.end_job(pid));
    }

    /// What the pool's jobs have, or must be able to get, that no rewind could give to another build.
    pub(crate) fn kept_for_jobs(&self) -> u64 {
        let is_pooled =
            |job: &&Job| self.scheduler.grant(job.build).is_some_and(|it| it.ticket.is_pooled());
        let pooled = || self.jobs.all.values().filter(is_pooled);
        let is_kept = |job: &&Job| job.was_started && !job.birth.can_repeat;
        let largest =
            pooled().filter(|job| job.is_known || job.was_started).map(Job::expected_peak);
        largest.fold(pooled().filter(is_kept).map(Job::expected_peak).sum(), u64::max)
    }

    fn add_job(&mut self, id: Id, birth: Birth) {
        self.end_job(birth.process.pid);
        let live = self.admitted(id).filter(|it| !matches!(it.build.stage, Stage::Killed { .. }));
        let Some(admitted) = live.filter(Admitted::has_jobs_followed) else { return };
        let mut job = Job::new(id, birth, self.now.awake);
        if admitted.run.is_only_observed() {
            job.can_be_held_from = Duration::MAX;
        }
        job.expect(&admitted.run.jobs, &self.usual_jobs);
        self.jobs.all.insert(job.pid(), job);
    }

    fn end_job(&mut self, pid: u32) {
        let Some(job) = self.jobs.all.remove(&pid) else { return };
        if !job.runs() {
            self.output.effects.job_goals.push((job.birth.process, JobGoal::Run));
        }
        self.jobs.tiny_in_a_row = if job.has_begun() { 0 } else { self.jobs.tiny_in_a_row + 1 };
        let (call, shape) = (&job.birth.call, job.shape());
        self.usual_jobs.add(&call.program, shape);
        let run = self.builds.get_mut(&job.build).and_then(|build| build.stage.live_run());
        run.into_iter().for_each(|run| run.jobs.add(call, shape));
        self.revise_expectations(job.build);
    }

    fn revise_expectations(&mut self, id: Id) {
        let Some(run) = self.builds.get(&id).and_then(|build| build.stage.run()) else { return };
        let guessed = self.jobs.all.values_mut().filter(|job| job.build == id && !job.is_known);
        guessed.for_each(|job| job.expect(&run.jobs, &self.usual_jobs));
    }

    fn supply(&self) -> Supply {
        let usable = |limit: u64| limit - (limit / PART_FOR_FILES).min(MOST_FOR_FILES);
        let (mut in_jobs, mut floors, mut other_work) = (0, self.last_sample.left_behind, 0.0);
        let mut supply = Supply { cores: self.offered_cpu(), ..Supply::default() };
        for admitted in self.all_admitted() {
            let Admitted { id, run, grant, .. } = admitted;
            let floor = run.reading.floor() + 2 * run.floor_growth;
            let own_cores = admitted.own_cores();
            supply.cores =
                supply.cores.saturating_sub(own_cores.filter(|_| !run.is_frozen()).unwrap_or(0));
            other_work += if own_cores.is_none() { run.reading.floor_cores } else { 0.0 };
            if grant.cap(MEM).is_none() {
                (in_jobs, floors) = (in_jobs + run.reading.in_jobs, floors + floor);
            }
            let age = self.now.awake.saturating_sub(grant.holding.since);
            let cpu_left =
                run.ticket.cpu_time().and_then(|it| it.checked_sub(run.reading.cpu_time));
            let tenant = Tenant {
                user: run.ticket.turn.user,
                weight: run.ticket.turn.weight(),
                own_cores,
                most_cores: admitted.most_cores(),
                own_room: grant.cap(MEM).map(|cap| usable(cap).saturating_sub(floor)),
                is_frozen: run.is_frozen(),
                has_other_work: run.reading.floor_cores >= LEAST_OTHER_WORK && !run.is_frozen(),
                // One that is unknown, or overdue, is taken to be half way.
                time_left: cpu_left.unwrap_or(age),
                stalled_since: self.stalled.get(&id).copied(),
            };
            supply.tenants.insert(id, tenant);
        }
        // Other work comes and goes faster than it is measured, so half a core of it is overlooked.
        let taken = (other_work + self.last_sample.foreign_cores - 0.5).max(0.0) as u64;
        supply.cores = supply.cores.saturating_sub(taken);
        let pool = self.pool_for_jobs().unwrap_or_else(|| self.offered_memory());
        let on_host =
            self.last_sample.host_room.map_or(u64::MAX, |room| room.saturating_add(in_jobs));
        let slowed_from = if self.scheduler.plan().has_tripwire { tripwire(pool) } else { pool };
        supply.room = usable(slowed_from).saturating_sub(floors).min(on_host);
        supply.has_swap = self.last_sample.has_swap;
        supply
    }
}
