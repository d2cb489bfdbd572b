//! Showing the scheduler what builds use, and doing to each what its plan says.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::feature::{MEM, MIB, spell_rounded};
use crate::scheduler::{Event, Readings, processes_to_freeze};
use crate::{Admitted, Governor, Id, Location, MemoryKill, Relief};

/// So that not every write to the disk signals a change.
const DISK_STEP: u64 = 64 * MIB;
/// The processes that run may be spinning until a frozen one answers.
const LONGEST_WAIT_FOR_A_TURN: Duration = Duration::from_secs(600);

impl Governor {
    pub(crate) fn relieve_pressure(&mut self, mut readings: Readings) {
        self.complete(&mut readings);
        let processes = readings.processes.take();
        self.tell(Event::Observed(readings));
        let pooled = self.with_processes().filter(|it| it.grant.ticket.is_pooled());
        let changed = pooled.filter_map(|admitted| {
            let relief = self.relief_for(admitted, &processes);
            (relief != admitted.run.relief).then_some((admitted.id, relief))
        });
        for (id, relief) in changed.collect::<Vec<(Id, Relief)>>() {
            self.set_relief(id, relief);
        }
        let lost = self.scheduler.plan().kill.and_then(|id| self.admitted(id));
        if let Some(Admitted { id, run, .. }) = lost {
            let (victim, peak_bytes) = ("it".to_owned(), run.reading.peak_bytes);
            self.kill_for_memory(id, &MemoryKill { victim, peak_bytes, ..MemoryKill::default() });
        }
        // Memory is taken back only on a fresh reading of what is in use.
        self.expire_overrides_of_builds();
    }

    /// The limit that the pool's builds meet first.
    pub(crate) fn pool_memory(&self) -> Option<u64> {
        self.pool().and_then(|pool| pool.memory_bytes).into_iter().chain(self.pool_cap).min()
    }

    /// Adds what only the governor knows.
    fn complete(&mut self, readings: &mut Readings) {
        // Other work takes from the offer only once it has filled the cores that are not offered.
        let not_offered = readings.all_cores.saturating_sub(self.offered_cpu());
        readings.foreign_cores = (readings.foreign_cores - not_offered as f64).max(0.0);
        readings.pool_bytes = self.pool_memory().unwrap_or_else(|| self.offered_memory());
        readings.free_disk = readings.free_disk.map(|free| free - free % DISK_STEP);
        for (id, reading) in &mut readings.builds {
            if let Some(run) = self.builds.get_mut(id).and_then(|build| build.stage.live_run()) {
                (reading.paused, run.reading) = (run.terms.paused_by.is_some(), *reading);
            }
        }
    }

    fn relief_for(&self, admitted: Admitted<'_>, busy: &Option<(Id, Vec<(u32, u64)>)>) -> Relief {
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
        let is_close = |(old, new): (u64, u64)| old.abs_diff(new) < plan.pool_bytes / 512;
        if !relief.kill_limit.zip(kill_limit).is_some_and(is_close) {
            relief.kill_limit = kill_limit;
        }
        relief.is_swapped_out =
            cause.is_some() && (relief.is_swapped_out || plan.swap_out.contains(&id));
        let mut waiting: BTreeSet<u32> = match busy {
            _ if plan.takes_turns != Some(id) => BTreeSet::new(),
            Some((of, busy)) if *of == id => processes_to_freeze(busy.clone(), plan.room),
            _ => return relief,
        };
        relief.waiting_processes.retain(|pid, _| waiting.contains(pid));
        waiting.retain(|pid| {
            now < *relief.waiting_processes.entry(*pid).or_insert(now) + LONGEST_WAIT_FOR_A_TURN
        });
        relief.took_turns |= !waiting.is_empty();
        Relief { frozen_processes: waiting, ..relief }
    }

    fn set_relief(&mut self, id: Id, mut relief: Relief) {
        let (is_frozen, takes_turns) = (relief.frozen.is_some(), relief.took_turns);
        let Some(run) = self.builds.get_mut(&id).and_then(|it| it.stage.live_run()) else { return };
        std::mem::swap(&mut run.relief, &mut relief);
        let (before, used) = (relief, spell_rounded(MEM, run.reading.resident));
        self.touch(id);
        match (before.frozen.is_some(), is_frozen) {
            (false, true) => self.explain_wait(id),
            (true, false) => self.explain_end_of_wait(id, "thawed"),
            _ => {}
        }
        if takes_turns && !before.took_turns {
            let pool = spell_rounded(MEM, self.scheduler.plan().pool_bytes);
            self.say(id, format!("its largest processes now take turns, since it has mem:{used} of a pool of mem:{pool}; lower its -j, or declare mem"));
        }
    }
}
