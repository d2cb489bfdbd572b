//! Noticing that a build has ended, run out of memory, or been refused a process.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use governor::history::Outcome;
use governor::{Id, Input, Location, MemoryKill, News};

use super::files::Files;
use super::{Followed, Sampler, daemon_limits};
use crate::cgroup::OutOfMemory;
use crate::host;
use crate::message::Message;

impl Followed {
    /// Since its admission.
    pub(super) fn age(&self) -> Duration {
        let since = self.record.holding.as_ref().map(|holding| holding.since);
        since.map_or(Duration::ZERO, |since| host::now().saturating_sub(since))
    }

    fn outcome(&self) -> Outcome {
        match self.exit {
            Some(status) if status.success() => Outcome::Succeeded,
            Some(status) if status.signal().is_some() => Outcome::Stopped,
            Some(_) => Outcome::Failed,
            None => Outcome::Ended,
        }
    }
}

impl Sampler {
    pub(super) fn check(&mut self, id: Id) {
        let Some(build) = self.running.get_mut(&id).or(self.waiting.get_mut(&id)) else { return };
        let first_lives = build.process.as_ref().is_some_and(|process| process.is_alive());
        // The lobby has no watch, and a cgroup can look populated for a moment after the last exit.
        let is_in_lobby = build.record.location() == Some(Location::Lobby);
        let has_ended = !first_lives && (is_in_lobby || !build.cgroup.is_populated());
        if !first_lives && build.exit.is_none() {
            build.exit = build.record.origin.process.and_then(host::exit_status);
        }
        if let Some(cause) = build.cgroup.out_of_memory().filter(|_| !build.has_run_out_of_memory) {
            build.has_run_out_of_memory = true;
            let victim = build.cgroup.memory_name().and_then(|it| self.kernel_log.victim_in(it));
            let kill = MemoryKill {
                victim: victim.unwrap_or("a process").to_owned(),
                was_at_own_limit: cause == OutOfMemory::AtOwnLimit,
                has_spared_first_process: first_lives && !build.cgroup.dies_whole(),
                peak_bytes: build.meter.peak(&build.cgroup),
                daemon_limit: daemon_limits::reached_by(&build.record, &self.tree),
            };
            self.threads.report(id, News::OutOfMemory(kill));
        }
        if !has_ended {
            return;
        }
        build.meter.read_files(Files::finish);
        // The governor may have to say that it failed for want of disk.
        if build.meter.files.is_some() && build.outcome() != Outcome::Succeeded {
            let sample = self.sample();
            self.threads.tell(sample);
        }
        if let Some(build) = self.forget(id) {
            self.report_end(id, build.outcome(), build);
        }
    }

    /// For a command that has ended, and whose grant has not.
    pub(super) fn report_left_behind(&self, id: Id) {
        let Some(build) = self.running.get(&id).filter(|it| !it.record.origin.source.is_sandbox())
        else {
            return;
        };
        let has_ended = build.process.as_ref().is_some_and(|first| !first.is_alive());
        let left = if has_ended && !build.has_run_out_of_memory {
            build.cgroup.members()
        } else {
            Vec::new()
        };
        if let Some(pid) = left.into_iter().min() {
            let line = format!(
                "the command has ended, but what it left behind (process {pid}) holds its grant; `buildgovernor cancel {id}` ends that"
            );
            self.threads.report(id, News::Notice(line));
        }
    }

    pub(super) fn end_try(&mut self, id: Id) {
        if let Some(build) = self.forget(id) {
            self.report_end(id, Outcome::Restarted, build);
        }
    }

    fn report_end(&mut self, id: Id, outcome: Outcome, mut build: Followed) {
        if build.record.holding.is_none() {
            return self.threads.report(id, News::Ended(None));
        }
        if outcome != Outcome::Succeeded {
            self.report_refused_forks(&build);
        }
        build.meter.finish(&build.cgroup, build.age());
        build.meter.sample.outcome = outcome;
        let used = Box::new((build.meter.sample, build.meter.profile));
        let mut inputs: Vec<Input> = vec![Input::Build(id, News::Ended(Some(used)))];
        inputs.extend(self.plan.is_room_awaited.then(|| self.sample()));
        self.threads.to_loop(Message::Inputs(inputs));
    }

    /// A failed fork is otherwise only "Resource temporarily unavailable".
    pub(super) fn report_refused_forks(&self, build: &Followed) {
        if let Some(most) = build.cgroup.task_limit_if_reached() {
            let line = format!(
                "it could not start a process or thread, with a limit of {most}; if it needs more, raise `max_tasks`"
            );
            self.threads.report(build.record.origin.id, News::Notice(line));
        }
    }
}
