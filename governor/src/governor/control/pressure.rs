//! Showing the scheduler what builds use, and doing to each what its plan says.

use crate::scheduler::{Event, Readings};
use crate::{Admitted, Governor, Id, Location, MemoryKill, Pool, Relief};

impl Governor {
    pub(crate) fn relieve_pressure(&mut self, mut readings: Readings) {
        self.read_jobs(std::mem::take(&mut readings.jobs));
        self.complete(&mut readings);
        self.note_shortages(false);
        self.read_disks(std::mem::take(&mut readings.disks));
        self.charge_what_is_used();
        self.tell(Event::Observed(readings));
        let pooled = self.with_processes().filter(|it| it.grant.ticket.is_pooled());
        let changed = pooled.filter_map(|admitted| {
            let relief = self.relief_for(admitted);
            (relief != admitted.run.relief).then_some((admitted.id, relief))
        });
        for (id, relief) in changed.collect::<Vec<(Id, Relief)>>() {
            self.set_relief(id, relief);
        }
        self.scheduler.plan().restart.into_iter().for_each(|restart| self.begin_restart(restart));
        let lost = self.scheduler.plan().kill.and_then(|id| self.admitted(id));
        if let Some(Admitted { id, run, .. }) = lost {
            let (victim, peak_bytes) = ("it".to_owned(), run.reading.peak_bytes);
            self.kill_for_memory(id, &MemoryKill { victim, peak_bytes, ..MemoryKill::default() });
        }
        self.relieve_disks();
        // Memory is taken back only on a fresh reading of what is in use.
        self.expire_overrides_of_builds();
    }

    /// The limit that the pool's builds meet first.
    pub(crate) fn pool_memory(&self) -> Option<u64> {
        self.pool().and_then(|pool| self.capped(pool))
    }

    /// The same, once the pool has shrunk to what it should be.
    pub(super) fn pool_for_jobs(&self) -> Option<u64> {
        self.settled_pool().and_then(|pool| self.capped(pool))
    }

    pub(crate) fn capped(&self, pool: Pool) -> Option<u64> {
        pool.memory_bytes.into_iter().chain(self.pool_cap).min()
    }

    /// Adds what only the governor knows.
    fn complete(&mut self, readings: &mut Readings) {
        // Other work takes from the offer only once it has filled the cores that are not offered.
        let not_offered = readings.all_cores.saturating_sub(self.offered_cpu());
        readings.foreign_cores = (readings.foreign_cores - not_offered as f64).max(0.0);
        readings.pool_bytes = self.pool_memory().unwrap_or_else(|| self.offered_memory());
        readings.kept_for_jobs = self.kept_for_jobs();
        let (builds, jobs, disks) = Default::default();
        self.last_sample = Readings { builds, jobs, disks, ..*readings };
        for (id, reading) in &mut readings.builds {
            let Some(run) = self.builds.get_mut(id).and_then(|it| it.stage.live_run()) else {
                continue;
            };
            run.floor_growth =
                reading.floor().saturating_sub(run.reading.floor()).max(run.floor_growth / 2);
            if reading.disk_bytes.iter().sum::<u64>() > run.reading.disk_bytes.iter().sum() {
                run.last_write = self.now.awake;
            }
            run.reading = *reading;
            reading.paused = run.terms.paused_by.is_some() || run.awaited_disk.is_some();
            // A build whose jobs are held would be using a core otherwise.
            let stalled = self.stalled.get(id).map(|since| self.now.awake.saturating_sub(*since));
            reading.cpu_demand =
                reading.cpu_demand.map(|it| it + run.time_stalled + stalled.unwrap_or_default());
            // Jobs give way by themselves, so whole builds are disturbed only when that is not enough.
            if self.jobs.cornered.is_none() {
                (reading.resident, reading.in_jobs) = (reading.floor(), 0);
            }
        }
        for (id, reading) in &mut readings.builds {
            let Some(admitted) = self.admitted(*id) else { continue };
            reading.recourse = self.recourse(admitted);
            reading.can_narrow = self.fewer_cores(admitted).is_some();
            reading.cpu_demand.into_iter().for_each(|demand| self.note_pace(*id, demand));
        }
    }

    fn charge_what_is_used(&mut self) {
        let used = self.with_processes().filter(|it| !it.run.is_only_observed()).map(|it| {
            let mut used = self.used_of_disks(it);
            used.add(&self.used_of_vms(it));
            (it.id, used)
        });
        for (id, used) in Vec::from_iter(used) {
            if self.scheduler.charge(id, used) {
                self.touch(id);
            }
        }
    }

    fn relief_for(&self, admitted: Admitted<'_>) -> Relief {
        let (id, plan, now) = (admitted.id, self.scheduler.plan(), self.now.awake);
        let mut relief = admitted.run.relief.clone();
        let cause = plan.frozen.get(&id).copied();
        if cause.is_none() {
            relief.frozen_before = relief.time_frozen(now);
        }
        relief.frozen = cause.map(|cause| (cause, relief.frozen.map_or(now, |(_, since)| since)));
        // A `uid-range` build is not in the pool, and its cgroups are its own to arrange.
        if admitted.build.location() != Some(Location::Pool) {
            return relief;
        }
        let kill_limit = plan.kill_limit.filter(|(of, _)| *of == id).map(|(_, bytes)| bytes);
        let hidden = if self.jobs.cornered.is_none() { admitted.run.reading.in_jobs } else { 0 };
        // The plan has not seen the jobs, and a limit must never be met for their sake.
        let kill_limit = kill_limit.filter(|_| hidden == 0);
        let is_close = |(old, new): (u64, u64)| old.abs_diff(new) < plan.pool_bytes / 512;
        if !relief.kill_limit.zip(kill_limit).is_some_and(is_close) {
            relief.kill_limit = kill_limit;
        }
        relief.is_swapped_out =
            cause.is_some() && (relief.is_swapped_out || plan.swap_out.contains(&id));
        relief
    }

    fn set_relief(&mut self, id: Id, relief: Relief) {
        let is_frozen = relief.frozen.is_some();
        let Some(run) = self.builds.get_mut(&id).and_then(|it| it.stage.live_run()) else { return };
        let before = std::mem::replace(&mut run.relief, relief);
        self.touch(id);
        if before.frozen.is_some() != is_frozen {
            self.explain_stop(id, is_frozen, "thawed");
        }
    }
}
