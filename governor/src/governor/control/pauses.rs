//! Pausing one build, all of one user's, or the host.
//!
//! Anyone may build through a daemon, so such a user's pause must not keep others waiting for good.
//! It does not hold a build that another user wants too, and it ends once others have waited beside
//! it for `PATIENCE`. Root's pause, and that of a command, last until they are undone.

use std::time::Duration;

use super::Done;
use crate::scheduler::Ticket;
use crate::text::whole_seconds;
use crate::{Admitted, Build, Caller, Denial, Governor, Id, Location, Stage};

/// For each build, over all of its pauses.
const PATIENCE: Duration = Duration::from_secs(600);

impl Build {
    /// Who has paused it, if that is a pause which gives way to others.
    fn yielding_pauser(&self) -> Option<u32> {
        self.stage.run()?.terms.paused_by.filter(|uid| *uid != 0 && self.origin.source.is_sandbox())
    }
}

impl Governor {
    pub(crate) fn pause(&mut self, caller: &Caller, id: Id, paused: bool) -> Done {
        self.set_paused(caller, id, paused)?;
        self.hold_line();
        Ok(())
    }

    /// The operator's is for the host, and undoes the users' too. A build that cannot be paused or
    /// resumed is passed over.
    pub(crate) fn pause_all(&mut self, caller: &Caller, paused: bool) {
        let steering = &mut self.steering;
        match (caller.is_operator, paused) {
            (true, true) => steering.paused = true,
            (true, false) => (steering.paused, steering.paused_users) = Default::default(),
            (false, true) => _ = steering.paused_users.insert(caller.uid),
            (false, false) => _ = steering.paused_users.remove(&caller.uid),
        }
        for id in Vec::from_iter(self.with_processes().map(|it| it.id)) {
            let _ = self.set_paused(caller, id, paused);
        }
        self.hold_line();
    }

    fn set_paused(&mut self, caller: &Caller, id: Id, paused: bool) -> Done {
        let Admitted { build, run, .. } = self.steerable(caller, id)?;
        let before = run.terms.paused_by;
        if before.is_some() && caller.may_steer(before).is_err() {
            let rule = format!("root has paused grant {id}, and only root may resume it");
            return if paused { Ok(()) } else { Err(Denial::Forbidden(rule)) };
        }
        let after = paused.then_some(caller.uid);
        if before == after {
            return Ok(());
        }
        if !self.host.has_cgroups || build.location() == Some(Location::Daemon) {
            return Err(Denial::Failed(format!("grant {id} has no cgroup to freeze")));
        }
        if run.restarting.is_some() {
            let advice = "pause its next try, which has another id";
            return Err(Denial::Busy(format!("grant {id} is being restarted; {advice}")));
        }
        let must_yield = paused && !caller.is_operator && build.origin.source.is_sandbox();
        if let Some(why) = self.objection_to_pause(build).filter(|_| must_yield) {
            return Err(Denial::Forbidden(format!("only root may pause grant {id}: {why}")));
        }
        self.change_run(id, |run| run.terms.paused_by = after);
        self.explain_stop(id, paused, "resumed");
        Ok(())
    }

    /// These users' clients wait for what the sandbox builds.
    pub(crate) fn set_wanted_by(&mut self, id: Id, users: &[u32]) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        let is_another = |user: &u32| build.requester().is_some_and(|own| own != *user);
        build.is_wanted_by_another |= users.iter().any(is_another);
    }

    /// At each tick.
    pub(crate) fn review_pauses(&mut self) {
        let passed = self.now.awake.saturating_sub(self.pauses_reviewed);
        self.pauses_reviewed = self.now.awake;
        let paused = self.with_processes().filter(|it| it.build.yielding_pauser().is_some());
        for (id, obstructs) in Vec::from_iter(paused.map(|it| (it.id, self.obstructs(it.build)))) {
            if obstructs {
                self.change_run(id, |run| run.time_in_the_way += passed);
                let most = whole_seconds(PATIENCE);
                self.say_once(
                    id,
                    format!("other users wait, so it stays paused for at most {most}"),
                );
            }
            if let Some(why) = self.builds.get(&id).and_then(|it| self.objection_to_pause(it)) {
                self.change_run(id, |run| run.terms.paused_by = None);
                self.explain_end_of_wait(id, "resumed");
                self.say(id, format!("the pause is over: {why}"));
            }
        }
        if self.steering.paused || !self.steering.paused_users.is_empty() {
            self.hold_line();
        }
    }

    /// Whether it matters who else wants a sandbox's outputs.
    pub(crate) fn has_yielding_pause(&self) -> bool {
        !self.steering.paused_users.is_empty()
            || self.with_processes().any(|it| it.build.yielding_pauser().is_some())
    }

    /// A build that goes on must get what it waits for, or it would keep its grant for good.
    pub(crate) fn is_held_by_pause(&self, ticket: &Ticket, is_wanted_by_another: bool) -> bool {
        let by_user = self.steering.paused_users.contains(&ticket.turn.user);
        let goes_on = |id| self.admitted(id).is_some_and(|it| it.run.terms.paused_by.is_none());
        (self.steering.paused || by_user && !is_wanted_by_another) && !ticket.parents().any(goes_on)
    }

    fn hold_line(&mut self) {
        let changed = self.builds.values().filter_map(|build| {
            let Stage::Waiting(ticket) = &build.stage else { return None };
            let is_held = self.is_held_by_pause(ticket, build.is_wanted_by_another);
            (is_held != ticket.is_paused).then_some((build.origin.id, is_held))
        });
        for (id, is_held) in Vec::from_iter(changed) {
            self.change_ticket(id, |ticket| ticket.is_paused = is_held);
            if is_held {
                self.explain_wait(id);
            }
        }
    }

    fn objection_to_pause(&self, build: &Build) -> Option<String> {
        let is_spent = build.stage.run()?.time_in_the_way >= PATIENCE;
        if build.is_wanted_by_another || build.owner().is_none() {
            Some("another user waits for this build too".to_owned())
        } else {
            let spent =
                || format!("other users have waited beside it for {}", whole_seconds(PATIENCE));
            (is_spent && self.obstructs(build)).then(spent)
        }
    }

    /// Whether another user waits for anything, which may be what `paused` holds.
    fn obstructs(&self, paused: &Build) -> bool {
        let is_anothers =
            |it: &&Build| it.requester() != paused.requester() || it.is_wanted_by_another;
        let mut others = self.builds.values().filter(is_anothers);
        others.any(|Build { origin, stage, .. }| match stage {
            Stage::Waiting(ticket) => !ticket.is_paused,
            Stage::Running(run) => {
                run.is_frozen_for_room()
                    || self.scheduler.waits_for_groups(origin.id).next().is_some()
            }
            _ => false,
        })
    }
}
