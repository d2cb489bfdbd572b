//! How much each build has still to do, from which the scheduler makes its timetable.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::feature::CPU;
use crate::scheduler::{Ticket, Timetable, Work};
use crate::{Build, Governor, Id, Stage};

/// A build that keeps fewer cores busy mostly waits, so the clock tells how far it is.
const LEAST_BUSY: f64 = 0.25;
/// A build that has done more than last time is taken to have this part of that still to do.
const OVERRUN: f64 = 0.1;
/// The timetable of a line up to this long is made anew for each build that joins it.
const SHORT_LINE: usize = 64;

impl Governor {
    pub(super) fn timetable_at(&self, now: Duration) -> Timetable {
        let builds = || self.builds.values().filter(|build| build.origin.process.is_some());
        let mut known: Vec<Work> =
            builds().filter_map(|it| whole_work(it.stage.ticket()?)).collect();
        known.sort_by(|one, other| one.cpu_seconds.total_cmp(&other.cpu_seconds));
        let usual = known.get(known.len() / 2).copied();
        let work = |build: &Build| Some((build.origin.id, self.work_left(build, usual?, now)?));
        let works: BTreeMap<Id, Work> = builds().filter_map(work).collect();
        let is_paused =
            |build: &Build| build.stage.run().is_some_and(|it| it.terms.paused_by.is_some());
        let table = self.scheduler.timetable(&works, now);
        Timetable { last_end: table.last_end.filter(|_| !builds().any(is_paused)), ..table }
    }

    /// At each tick.
    pub(super) fn update_timetable(&mut self) {
        self.timetable = self.timetable_at(self.now.awake);
    }

    /// So that the first line in its log has a time already.
    pub(crate) fn add_to_timetable(&mut self, id: Id) {
        if self.scheduler.place_of(id).is_some() && self.scheduler.waiting() <= SHORT_LINE {
            self.update_timetable();
        }
    }

    pub(super) fn builds_without_history(&self) -> usize {
        let builds = self.builds.values().filter(|build| build.origin.process.is_some());
        builds.filter_map(|it| it.stage.ticket()).filter(|it| whole_work(it).is_none()).count()
    }

    /// A build with no history is taken to be like the `usual` one, and at most half way.
    fn work_left(&self, build: &Build, usual: Work, now: Duration) -> Option<Work> {
        let whole = whole_work(build.stage.ticket()?).unwrap_or(Work { is_known: false, ..usual });
        let (run, grant) = match &build.stage {
            Stage::Waiting(_) => return Some(whole),
            Stage::Killed { .. } => return Some(Work { cpu_seconds: 0.0, ..whole }),
            stage => (stage.run()?, self.scheduler.grant(build.origin.id)?),
        };
        let age = now.saturating_sub(grant.holding.since);
        let done = match whole.cores < LEAST_BUSY {
            true => age.saturating_sub(run.relief.time_frozen(now)).as_secs_f64() * whole.cores,
            false => run.reading.cpu_time.saturating_sub(run.pace.rewound).as_secs_f64(),
        };
        let least = if whole.is_known { (done - whole.cpu_seconds) * OVERRUN } else { done };
        let cpu_seconds = (whole.cpu_seconds - done).max(least).max(0.0);
        run.terms.paused_by.is_none().then_some(Work { cpu_seconds, ..whole })
    }
}

fn whole_work(ticket: &Ticket) -> Option<Work> {
    let seconds = ticket.prediction?.time_alone?.as_secs_f64().max(0.001);
    let cores = (ticket.cpu_time()?.as_secs_f64() / seconds).max(0.001);
    let cpu_seconds = seconds * cores;
    let most = ticket.needs.base.amount(CPU).map_or(cores, |declared| declared as f64);
    Some(Work { cpu_seconds, cores: cores.min(most), is_known: true })
}
