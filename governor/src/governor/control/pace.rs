//! Measuring each running build's pace, so that history can tell how long it takes alone.

use std::time::Duration;

use crate::feature::MEM;
use crate::history::Progress;
use crate::scheduler::Job;
use crate::{Governor, Id};

impl Governor {
    pub(super) fn note_pace(&mut self, id: Id, demand: Duration) {
        let Some(it) = self.admitted(id) else { return };
        let memory = it.grant.cap(MEM).unwrap_or(self.offered_memory());
        let mut room = memory.saturating_sub(it.run.reading.floor());
        let fits =
            |job: &&Job| room.checked_sub(job.expected_peak()).map(|left| room = left).is_some();
        let jobs =
            self.jobs.of(id).filter(|job| !job.runs() || !job.reading.is_asleep).filter(fits);
        let width = (jobs.count() as u64).min(it.own_cores().unwrap_or(self.offered_cpu()));
        let age = self.now.awake.saturating_sub(it.grant.holding.since);
        let progress = Progress {
            age,
            cpu_time: it.run.reading.cpu_time,
            demand,
            is_frozen: it.run.is_frozen(),
        };
        if let Some(run) = self.builds.get_mut(&id).and_then(|build| build.stage.live_run()) {
            run.pace.note(progress, width);
        }
    }
}
