//! Killing a build, and its end.

use std::time::Duration;

use crate::feature::{Feature, MEM, MIB, spell_amount};
use crate::history::{Outcome, Point, Role, Sample, had_all};
use crate::scheduler::Event;
use crate::{Build, Denial, Governor, Id, KillCause, MemoryKill, Source, Stage};

const ENDED_BUILDS_KEPT: usize = 256;
/// A second try gets a multiple of this.
const RETRY_STEP: u64 = 64 * MIB;

impl Governor {
    /// The `mem` to declare after a kill for want of it. Nothing, if that is not how it ended.
    pub fn next_try(&self, id: Id) -> Result<Option<u64>, Denial> {
        let build = self.live_or_ended(id).ok_or(Denial::NoSuchGrant(id))?;
        let (Stage::Killed { memory_had: Some(had), .. }, Some(ticket)) =
            (&build.stage, build.stage.ticket())
        else {
            return Ok(None);
        };
        let offered = self.offered_memory();
        let allowed = ticket.allowances.values().filter_map(|most| most.stated(MEM));
        let most = allowed.fold(offered, u64::min);
        let more = had.saturating_mul(2).next_multiple_of(RETRY_STEP).min(most);
        let mut larger = ticket.needs.clone();
        larger.insert(Feature { group: None, name: MEM.to_owned(), amount: Some(more) });
        let is_declared = ticket.needs.base.amount(MEM).is_some();
        let after_rules = self.host.config.apply_rules(&build.origin.name, Role::Main, &larger);
        if *had >= offered || (!is_declared && had_all(*had, offered)) {
            let offered = spell_amount(MEM, offered);
            Err(Denial::Invalid(format!("it had all of mem:{offered} that this host offers")))
        } else if *had >= most {
            Err(Denial::Invalid(format!(
                "it had all of its user's mem:{}",
                spell_amount(MEM, most)
            )))
        } else if after_rules.base.amount(MEM) != Some(more) {
            Err(Denial::Invalid("a [[rule]] sets its mem; raise it there".to_owned()))
        } else {
            Ok(Some(more))
        }
    }

    pub(crate) fn live_or_ended(&self, id: Id) -> Option<&Build> {
        self.builds.get(&id).or_else(|| self.ended.iter().rfind(|build| build.origin.id == id))
    }

    /// Says why, and ends the build.
    pub(crate) fn kill(&mut self, id: Id, cause: KillCause, reason: impl ToString) {
        self.kill_having(id, cause, reason.to_string(), None);
    }

    pub(crate) fn refuse(&mut self, id: Id, why: String) {
        self.kill(id, KillCause::Refusal, Denial::Never(why));
    }

    pub(crate) fn kill_for_memory(&mut self, id: Id, kill: &MemoryKill) {
        let had = self.scheduler.grant(id).map(|grant| grant.cap(MEM).unwrap_or(kill.peak_bytes));
        self.note_shortages(true);
        self.kill_having(id, KillCause::Memory, self.explain_out_of_memory(id, kill), had);
    }

    /// For what the enforcer could not do.
    pub(crate) fn fail(&mut self, id: Id, reason: String) {
        match self.builds.get_mut(&id).map(|build| &mut build.stage) {
            // Its parent ended just then, which has made room for it.
            Some(Stage::Joining { ticket, parent }) if self.scheduler.grant(*parent).is_none() => {
                let ticket = ticket.clone();
                self.builds.entry(id).and_modify(|build| build.stage = Stage::Waiting(ticket));
                self.submit(id, None);
            }
            _ => self.kill(id, KillCause::Fault, reason),
        }
    }

    fn kill_having(&mut self, id: Id, cause: KillCause, reason: String, memory_had: Option<u64>) {
        self.forget_jobs_of(id);
        let live = self.builds.get_mut(&id).filter(|it| !matches!(it.stage, Stage::Killed { .. }));
        let Some(build) = live else { return };
        self.totals.count_kill(build.origin.source, cause);
        self.output.effects.log.push(format!("{} ({id}): {reason}", build.origin.name));
        let (has_processes, has_grant) = (build.location().is_some(), build.stage.run().is_some());
        let line = reason.clone();
        if build.origin.source == Source::Guix {
            self.output.effects.orders.reasons_for_kills.push((id, line.clone()));
        }
        build.stage.advance(|was| Stage::Killed { was: Box::new(was), reason, memory_had });
        build.wait = None;
        self.say(id, line);
        self.touch(id);
        if !has_processes {
            self.end(id, None);
        } else if !has_grant {
            self.tell(Event::Ended(id));
        }
    }

    /// Once a process is confined, its grant lasts as long as the cgroup has processes.
    pub(crate) fn close_lease(&mut self, id: Id) {
        if self.builds.get(&id).is_some_and(|build| build.location().is_none()) {
            self.end(id, None);
        }
    }

    pub(crate) fn end(&mut self, id: Id, used: Option<(Sample, Vec<Point>)>) {
        self.forget_jobs_of(id);
        let restarting = self.admitted(id).and_then(|it| it.run.restarting.as_ref());
        let kill = restarting.and_then(|restarting| restarting.kill.clone());
        match used.as_ref().filter(|(sample, _)| sample.outcome == Outcome::Restarted) {
            Some((sample, _)) => {
                self.restarts.0 += 1;
                self.restarts.1 += Duration::from_millis(sample.cpu_ms);
            }
            None => kill.into_iter().for_each(|kill| self.kill_for_memory(id, &kill)),
        }
        used.iter().for_each(|(sample, _)| self.await_removal(id, sample));
        self.record_end(id, used);
        self.announce_end(id);
        let Some(build) = self.builds.remove(&id) else { return };
        build.origin.process.map(|process| self.first_processes.remove(&process));
        self.output.effects.orders.ended.push(id);
        if !matches!(build.stage, Stage::Arriving) {
            self.ended.push_back(build);
            self.ended.drain(..self.ended.len().saturating_sub(ENDED_BUILDS_KEPT));
        }
        self.tell(Event::Ended(id));
    }
}
