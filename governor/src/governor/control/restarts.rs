//! Restarting a build inside its sandbox. Its next try is a new build, with the old place in line.
//!
//! Each try has twice the estimate of the last, until it has the pool and then the offer. One that
//! has the offer runs with no company but trials, which give way to it. So every batch ends.

use crate::feature::{CPU, MEM, MIB};
use crate::history::with_margin;
use crate::scheduler::{Recourse, Restart, Ticket};
use crate::{Admitted, Governor, Id, Location, MemoryKill, Restarting, Retry, Stage};

/// A build that keeps this many cores busy outside its jobs may use less memory with fewer.
const PARALLEL_CORES: f64 = 1.5;

impl Governor {
    /// Completes "it cannot be restarted, because".
    pub(crate) fn obstacle_to_restart<'a>(&self, admitted: Admitted<'a>) -> Option<&'a str> {
        let Admitted { build, run, .. } = admitted;
        let origin = &build.origin;
        let obstacle = match &origin.restart_obstacle {
            _ if !origin.source.is_sandbox() => "it is a command",
            Some(obstacle) => obstacle,
            _ if build.location() != Some(Location::Pool) || run.is_only_observed() => {
                "it is not in the pool"
            }
            _ if !self.host.config.may_restart(&origin.name, &run.ticket.needs) => {
                "the configuration says so"
            }
            _ if !run.sharers.is_empty() => "another build shares its grant",
            _ if run.terms.paused_by.is_some() => "it is paused",
            None => return None,
        };
        Some(obstacle)
    }

    pub(crate) fn recourse(&self, admitted: Admitted<'_>) -> Recourse {
        let Admitted { build, run, .. } = admitted;
        let has_all = |retry: Retry| {
            let trials = self.all_admitted().filter(|it| it.run.ticket.may_be_trivial);
            let with_trials: u64 = trials.map(|it| it.run.reading.peak_bytes).sum();
            retry.least_bytes >= self.offered_memory() && with_trials <= self.offered_memory() / 32
        };
        let is_cornered =
            self.jobs.of(admitted.id).any(|job| Some(job.pid()) == self.jobs.cornered);
        match self.obstacle_to_restart(admitted) {
            _ if run.restarting.is_some() => Recourse::Restarting,
            Some(_) if build.origin.is_download || is_cornered => Recourse::None,
            Some(_) => Recourse::Freeze,
            None if matches!(build.stage, Stage::Killed { .. }) => Recourse::Restarting,
            None if build.origin.retry.is_some_and(has_all) => Recourse::LastRestart,
            None => Recourse::Restart,
        }
    }

    /// The cores for its next try, if there is a sign that fewer would take less memory.
    pub(crate) fn fewer_cores(&self, admitted: Admitted<'_>) -> Option<u64> {
        let Admitted { build, run, grant, .. } = admitted;
        let offered = self.scheduler.offered_cores().len() as u64;
        let cores = admitted.core_limit().map_or(offered, |limit| limit.min(offered));
        let (large, busy) = (run.reading.large_processes, run.reading.floor_cores);
        let width = large.max(if busy >= PARALLEL_CORES { busy.ceil() as u64 } else { 1 });
        let was_narrowed = build.origin.retry.is_some_and(|retry| retry.most_cores.is_some());
        let takes_no_notice = was_narrowed && large > cores;
        let is_possible = grant.cap(CPU).is_none() && self.obstacle_to_restart(admitted).is_none();
        Some(width.min(cores) / 2).filter(|fewer| *fewer > 0 && is_possible && !takes_no_notice)
    }

    pub(crate) fn begin_restart(&mut self, restart: Restart) {
        let (Restart::Later(id) | Restart::Narrower(id)) = restart;
        let Some(admitted) = self.admitted(id).filter(|it| it.run.restarting.is_none()) else {
            return;
        };
        let Admitted { build, run, grant, .. } = admitted;
        let earlier = build.origin.retry.unwrap_or_default();
        let largest_job = self.jobs.of(id).map(|job| job.reading.bytes).max().unwrap_or(0);
        let reached = run.reading.floor() + run.reading.swapped + largest_job;
        let had = reached.max(grant.held.get(MEM)).max(earlier.least_bytes);
        // Beyond the pool it waits for declared builds too, and those may never end.
        let pool = self.pool_memory().unwrap_or(u64::MAX);
        let beyond = if reached >= pool - pool / 8 { with_margin(had) } else { 0 };
        let least_bytes =
            had.saturating_mul(2).next_multiple_of(MIB).min(pool).max(beyond.next_multiple_of(MIB));
        let fewer_cores = self.fewer_cores(admitted).filter(|_| restart == Restart::Narrower(id));
        let next = Retry {
            reached_bytes: run.reading.resident + run.reading.swapped,
            least_bytes: least_bytes.min(self.offered_memory()),
            most_cores: fewer_cores.or(earlier.most_cores),
            ..admitted.next_try()
        };
        let is_too_wide = fewer_cores.is_some();
        let restarting = Restarting { next, is_too_wide, full_disk: None, kill: None };
        self.change_run(id, |run| run.restarting = Some(restarting));
        self.explain_wait(id);
    }

    /// The kernel has killed a process, so this try must not succeed. False if no other can follow.
    pub(crate) fn restart_after(&mut self, id: Id, kill: &MemoryKill) -> bool {
        // The last sample may be from well before its peak.
        self.change_run(id, |run| run.reading.resident = run.reading.resident.max(kill.peak_bytes));
        let Some(admitted) = self.admitted(id) else { return false };
        let others = self.all_admitted().filter(|other| other.id != id);
        let theirs = others.map(|it| it.grant.cap(MEM).unwrap_or(it.run.reading.peak_bytes));
        let is_in_company = theirs.sum::<u64>() > self.offered_memory() / 32;
        match self.recourse(admitted) {
            Recourse::Restarting => {}
            _ if !kill.has_spared_first_process => return false,
            Recourse::Restart if is_in_company => self.begin_restart(Restart::Later(id)),
            _ if self.fewer_cores(admitted).is_some() => self.begin_restart(Restart::Narrower(id)),
            _ => return false,
        }
        self.change_run(id, |run| {
            run.restarting.iter_mut().for_each(|it| it.kill = Some(kill.clone()))
        });
        true
    }

    /// For a restart that could not begin. The build goes on, unless it has lost a process already.
    pub(crate) fn give_up_restart(&mut self, id: Id, obstacle: String) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        let line = format!("it cannot be restarted, because {obstacle}");
        build.origin.restart_obstacle = Some(obstacle);
        if let Some(restarting) = build.stage.live_run().and_then(|run| run.restarting.take()) {
            build.wait = None;
            self.say(id, line);
            restarting.kill.inspect(|kill| self.kill_for_memory(id, kill));
        }
        self.touch(id);
    }
}

impl Admitted<'_> {
    /// Counts one more restart. The caller raises the estimates.
    pub fn next_try(&self) -> Retry {
        let earlier = self.build.origin.retry.unwrap_or_default();
        Retry {
            restarts: earlier.restarts + 1,
            lost_cpu_time: earlier.lost_cpu_time + self.run.reading.cpu_time,
            rank: self.run.ticket.turn.rank,
            ..earlier
        }
    }
}

impl Retry {
    pub(crate) fn apply_to(self, ticket: &mut Ticket) {
        if let Some(estimate) = ticket.estimate.stated(MEM) {
            // Admission adds that job again.
            let floor = self.least_bytes.saturating_sub(ticket.largest_job());
            ticket.estimate.set(MEM, estimate.max(floor));
        }
        if let Some(cores) = self.most_cores {
            let limit = &mut ticket.prediction.get_or_insert_default().job_limit;
            *limit = Some(limit.map_or(cores, |limit| limit.min(cores)));
        }
        ticket.turn.rank = self.rank;
    }
}
