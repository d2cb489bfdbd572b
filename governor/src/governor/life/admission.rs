//! From a ticket to a running build.

use super::requests::bind_to_daemon;
use crate::feature::MEM;
use crate::scheduler::{Event, Ticket};
use crate::{DaemonLimits, Governor, Id, KillCause, Record, Run, Stage, Terms};

impl Governor {
    /// What was running must be confined again, since the last agent may have died half way.
    pub(crate) fn restore(&mut self, records: Vec<Record>) {
        let mut waiting: Vec<(Id, Ticket)> = Vec::new();
        for Record { origin, ticket, holding, terms, sharers } in records {
            let stage = match (ticket, holding) {
                (None, _) => Stage::Arriving,
                (Some(ticket), None) => {
                    waiting.push((origin.id, ticket.clone()));
                    Stage::Waiting(ticket)
                }
                (Some(ticket), Some(holding)) => {
                    self.scheduler.restore(origin.id, ticket.clone(), holding);
                    Stage::Starting(Box::new(Run { ticket, terms, sharers, ..Run::default() }))
                }
            };
            self.add(origin, stage);
        }
        for (id, ticket) in waiting {
            self.tell(Event::Submitted { id, ticket });
        }
    }

    /// Puts a build that has its ticket into the line, or into the place of `reservation`.
    pub(super) fn submit(&mut self, id: Id, reservation: Option<Id>) {
        let Some(ticket) = self.waiting_ticket(id).cloned() else { return };
        self.touch(id);
        self.serve();
        self.tell(match reservation {
            Some(reservation) => Event::Claimed { id, ticket, reservation },
            None => Event::Submitted { id, ticket },
        });
        reservation.into_iter().for_each(|claimed| self.end(claimed, None));
        self.serve();
        self.add_to_timetable(id);
        self.explain_wait(id);
    }

    fn waiting_ticket(&mut self, id: Id) -> Option<&mut Ticket> {
        match &mut self.builds.get_mut(&id)?.stage {
            Stage::Waiting(ticket) => Some(ticket),
            _ => None,
        }
    }

    /// For a build that waits. It keeps its place in line.
    pub(crate) fn change_ticket(&mut self, id: Id, change: impl FnOnce(&mut Ticket)) {
        let Some(ticket) = self.waiting_ticket(id) else { return };
        let before = ticket.clone();
        change(ticket);
        if *ticket != before {
            let ticket = ticket.clone();
            self.touch(id);
            self.tell(Event::Submitted { id, ticket });
        }
    }

    /// So that a build which has waited is admitted by the limits that will bind it.
    pub(crate) fn follow_daemon_limits(&mut self, id: Id, limits: DaemonLimits) {
        self.change_ticket(id, |ticket| bind_to_daemon(ticket, &limits));
        if let Some(build) = self.builds.get_mut(&id).filter(|it| it.stage.run().is_none()) {
            build.origin.daemon_limits = limits;
            self.touch(id);
        }
    }

    pub(crate) fn admit(&mut self, id: Id) {
        let waiting = self.builds.get_mut(&id).filter(|it| matches!(it.stage, Stage::Waiting(_)));
        let (Some(build), Some(grant)) = (waiting, self.scheduler.grant(id)) else { return };
        let memory_offered = self.scheduler.capacity().stated(MEM);
        let (ticket, terms) = (grant.ticket.clone(), Terms { memory_offered, ..Terms::default() });
        let job_limit = ticket.job_limit();
        let waited = grant.holding.since.saturating_sub(build.origin.arrived);
        self.totals.count_wait(build.origin.source, waited);
        build.stage = Stage::Starting(Box::new(Run { ticket, terms, ..Run::default() }));
        self.touch(id);
        self.ask_for_earlier_jobs(id);
        self.explain_end_of_wait(id, "admitted");
        if let Some(jobs) = job_limit {
            let cores = self.scheduler.offered_cores().len();
            self.say(id, format!("it gets {jobs} of {cores} cores, since by its history more would not fit in memory; declare cpu to choose"));
        }
        self.explain_daemon_cgroup(id);
    }

    pub(crate) fn mark_started(&mut self, id: Id) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        build.stage.advance(|stage| match stage {
            Stage::Starting(run) => Stage::Running(run),
            other => other,
        });
        self.touch(id);
    }

    /// For a sandbox that has not started. It must not run without those limits.
    pub(crate) fn leave_with_daemon(&mut self, id: Id, error: &str) {
        let Some(origin) = self.builds.get_mut(&id).map(|build| &mut build.origin) else { return };
        let obstacle = format!("its daemon's limits cannot be carried over ({error})");
        if origin.cgroup_owner.is_some() {
            return self.kill(id, KillCause::Fault, format!("killed, because {obstacle}"));
        }
        origin.daemon_limits.obstacle = Some(obstacle);
        self.touch(id);
        self.explain_daemon_cgroup(id);
    }

    fn explain_daemon_cgroup(&mut self, id: Id) {
        let origin = self.builds.get(&id).map(|build| &build.origin);
        if let Some(why) = origin.and_then(|origin| origin.daemon_limits.obstacle.as_ref()) {
            let line = format!("it runs in its daemon's cgroup, with no limits of its own: {why}");
            self.say_once(id, line);
        }
    }
}
