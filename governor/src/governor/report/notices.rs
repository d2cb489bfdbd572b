//! Telling a build's log, and those who follow it, what has changed.

use std::time::Duration;

use crate::text::whole_seconds;
use crate::{Change, Governor, GrantView, Id, Stage, State};

/// Well inside any `max-silent-time` that is in real use.
pub const REMINDER: Duration = Duration::from_secs(10);
const LINES_KEPT: usize = 8;

impl Governor {
    pub(crate) fn say(&mut self, id: Id, line: String) {
        self.say_with(id, line, "");
    }

    pub(crate) fn say_once(&mut self, id: Id, line: String) {
        if self.builds.get(&id).is_some_and(|build| !build.said.contains(&line)) {
            self.say(id, line);
        }
    }

    /// `postscript` goes to a sandbox's log alone, and does not make an old line new.
    fn say_with(&mut self, id: Id, line: String, postscript: &str) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        if build.origin.source.is_sandbox() {
            self.output.effects.orders.lines.push((id, format!("{line}{postscript}")));
        }
        if build.said.back() != Some(&line) {
            build.said.push_back(line.clone());
            build.said.drain(..build.said.len().saturating_sub(LINES_KEPT));
            if build.announced.is_none() {
                self.announce(id);
            }
            self.output.effects.changes.push(Change::Notice(id, line));
            self.touch(id);
        }
    }

    /// Says why it waits, if it does.
    pub(crate) fn explain_wait(&mut self, id: Id) {
        let (Some(reason), Some(build)) = (self.reason_for_waiting(id), self.builds.get_mut(&id))
        else {
            return;
        };
        let now = self.now.awake;
        let start = if build.stage.run().is_some() { now } else { build.origin.arrived };
        let since = build.wait.map_or(start, |(since, _)| since);
        let so_far = |_| format!("; {} so far", whole_seconds(now.saturating_sub(since)));
        let postscript = build.wait.replace((since, now)).map(so_far).unwrap_or_default();
        self.say_with(id, reason.line, &postscript);
    }

    /// For a running build that has just been stopped, or let go on.
    pub(crate) fn explain_stop(&mut self, id: Id, is_stopped: bool, ending: &str) {
        if is_stopped { self.explain_wait(id) } else { self.explain_end_of_wait(id, ending) }
    }

    pub(crate) fn explain_end_of_wait(&mut self, id: Id, what: &str) {
        if let Some((since, _)) = self.builds.get_mut(&id).and_then(|build| build.wait.take()) {
            let waited = whole_seconds(self.now.awake.saturating_sub(since));
            self.say(id, format!("{what} after {waited}"));
            self.explain_wait(id);
        }
    }

    /// Also those that were waiting or paused when this governor took them over.
    pub(crate) fn remind_waiters(&mut self) {
        self.serve();
        self.update_timetable();
        let due = self.builds.values().filter(|build| match (&build.stage, build.wait) {
            (_, Some((_, reminded))) => self.now.awake >= reminded + REMINDER,
            (Stage::Starting(run) | Stage::Running(run), None) => run.terms.paused_by.is_some(),
            (stage, None) => matches!(stage, Stage::Waiting(_)),
        });
        let due: Vec<Id> = due.map(|build| build.origin.id).collect();
        due.into_iter().for_each(|id| self.explain_wait(id));
        let stalled: Vec<Id> = self.stalled.keys().copied().collect();
        stalled.into_iter().for_each(|id| self.explain_stall(id));
    }

    fn explain_stall(&mut self, id: Id) {
        let (line, now) = (self.describe_stall(id, REMINDER), self.now.awake);
        let run = self.builds.get_mut(&id).and_then(|build| build.stage.live_run());
        let due = run.filter(|run| !run.is_frozen() && now >= run.stall_explained + REMINDER);
        if let Some((run, line)) = due.zip(line) {
            run.stall_explained = now;
            self.say(id, line);
        }
    }

    pub(super) fn announce(&mut self, id: Id) {
        let (Some(view), Some(build)) = (self.grant_view(id), self.builds.get_mut(&id)) else {
            return;
        };
        self.output.effects.changes.extend(match build.announced.replace(view.clone()) {
            None => Some(Change::Added(view)),
            Some(before) => (before != view).then_some(Change::Updated(view)),
        });
    }

    pub(crate) fn announce_end(&mut self, id: Id) {
        if self.builds.get(&id).is_some_and(|build| build.announced.is_none()) {
            self.announce(id);
        }
        if let Some(view) = self.grant_view(id) {
            let last = Change::Updated(GrantView { state: State::Ended, ..view });
            self.output.effects.changes.extend([last, Change::Removed(id)]);
        }
    }
}
