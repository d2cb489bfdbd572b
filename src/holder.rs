//! The holder: the part of the enforcer that stops jobs and lets them go.
//!
//! It has a thread of its own, since a job grows while it waits to be stopped, and the rest of the
//! enforcer can be kept waiting for a long time. Nothing of this is stored: the kernel lets every
//! job go when the agent dies, and the next agent finds them running.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use governor::scheduler::JobGoal;
use governor::{Input, JobNews, ProcessIdentity};
use tracing::debug;

use crate::host::{self, Process};
use crate::job::{self, Hold, Start};
use crate::message::{Inbox, Message, Threads};
use crate::sampler::Task;

/// The pause between looks is `QUICK` just after a job is told to stop, and grows to `SLOW`.
const QUICK: Duration = Duration::from_millis(1);
const SLOW: Duration = Duration::from_millis(100);
/// The loop sends a message every second while there are jobs. After this long without one, the
/// agent is taken to hang, and every job is let go.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// Of the held jobs, this many are looked at for signals each time.
const SIGNAL_CHECKS: usize = 16;

/// An empty list only says that the agent is well.
pub type Goals = Vec<(ProcessIdentity, JobGoal)>;

pub struct Holder {
    held: BTreeMap<u32, Held>,
    /// The job of each traced thread.
    owners: BTreeMap<u32, u32>,
    /// How each live job that has been rewound stood after its last rewind.
    starts: BTreeMap<ProcessIdentity, Start>,
    last_heard: Duration,
    /// When signals were last looked for, and the pid of the last job that was looked at.
    last_check: (Duration, u32),
    threads: Threads,
}

struct Held {
    identity: ProcessIdentity,
    process: Arc<Process>,
    hold: Hold,
    /// What is still to be done once it has stopped.
    next: JobGoal,
    since: Duration,
}

impl Holder {
    pub async fn run(threads: Threads, mut inbox: Inbox<Goals>) -> Result<()> {
        let (held, owners, starts, last_heard, last_check) = Default::default();
        let mut holder = Self { held, owners, starts, last_heard, last_check, threads };
        loop {
            if let Some(goals) = inbox.next(holder.carry_on()).await? {
                holder.last_heard = host::now();
                goals.into_iter().for_each(|(identity, goal)| holder.follow(identity, goal));
            }
        }
    }

    fn follow(&mut self, identity: ProcessIdentity, goal: JobGoal) {
        if let Some(held) = self.held.get_mut(&identity.pid).filter(|it| it.identity == identity) {
            (held.next, held.since) = (goal, host::now());
            return;
        }
        let Some(process) = (goal != JobGoal::Run).then(|| Process::find(identity)).flatten()
        else {
            return;
        };
        let mut hold = Hold::default();
        // A child may be about to trace it, as a leak sanitizer does at the end.
        let is_held = process.children().is_empty() && hold.seize(&process).is_ok();
        self.owners.extend(hold.threads().map(|thread| (thread, identity.pid)));
        let next = if is_held { goal } else { self.give_up(identity.pid) };
        let held = Held { identity, process: process.into(), hold, next, since: host::now() };
        self.held.insert(identity.pid, held);
    }

    /// Returns when to come back, if ever.
    fn carry_on(&mut self) -> Option<Duration> {
        let now = host::now();
        for (thread, stop) in job::collect_stops() {
            let held = self.owners.get(&thread).and_then(|pid| self.held.get_mut(pid));
            if let Some(held) = held {
                held.hold.note(thread, Some(stop));
            }
        }
        if now >= self.last_check.0 + SLOW {
            self.release_the_signalled(now);
        }
        let unfinished = self.held.iter().filter(|(_, held)| held.next != JobGoal::Hold);
        for pid in Vec::from_iter(unfinished.map(|(pid, _)| *pid)) {
            self.finish(pid);
        }
        // A job that takes long to stop is waiting for a disk, so it is looked at less and less
        // often.
        let latest =
            self.held.values().filter(|it| it.next != JobGoal::Hold).map(|it| it.since).max();
        let pause = latest.map_or(SLOW, |since| now.saturating_sub(since).clamp(QUICK, SLOW));
        (!self.held.is_empty()).then_some(now + pause)
    }

    /// A signal is most likely meant to end the job, and must not wait for its turn.
    fn release_the_signalled(&mut self, now: Duration) {
        let is_abandoned = now >= self.last_heard + LONGEST_SILENCE;
        let in_turn =
            self.held.range(self.last_check.1 + 1..).chain(self.held.range(..=self.last_check.1));
        let count = if is_abandoned { usize::MAX } else { SIGNAL_CHECKS };
        for pid in Vec::from_iter(in_turn.take(count).map(|(pid, _)| *pid)) {
            let is_due =
                |it: &Held| is_abandoned || it.hold.has_caught_signal() || host::is_signalled(pid);
            if self.held.get(&pid).is_some_and(|held| held.next != JobGoal::Run && is_due(held)) {
                let next = self.give_up(pid);
                self.held.entry(pid).and_modify(|held| held.next = next);
            }
            self.last_check.1 = pid;
        }
        self.last_check.0 = now;
    }

    fn finish(&mut self, pid: u32) {
        let Some(held) = self.held.get_mut(&pid) else { return };
        match held.next {
            JobGoal::Run => {
                let threads: Vec<u32> = held.hold.threads().chain([pid]).collect();
                if held.hold.release() {
                    threads.iter().for_each(|thread| _ = self.owners.remove(thread));
                    self.held.remove(&pid);
                }
                return;
            }
            _ if !held.hold.has_stopped() => return,
            JobGoal::PageOut => {
                let process = held.process.clone();
                tokio::task::spawn_blocking(move || job::page_out(&process));
            }
            JobGoal::Rewind => {
                self.starts.retain(|identity, _| Process::find(*identity).is_some());
                let start = self.starts.entry(held.identity).or_default();
                let outcome = job::rewind(&held.process, &mut held.hold, start);
                let lost =
                    outcome.inspect_err(|why| debug!("job {pid} is not rewound: {why}")).ok();
                // It goes through the sampler, so that it arrives after any sample that still has
                // the job's old size.
                let news = Message::Inputs(vec![Input::Job(pid, JobNews::Rewound(lost))]);
                self.threads.to_sampler(Task::AfterSample(news));
            }
            JobGoal::Hold => {}
        }
        held.next = JobGoal::Hold;
    }

    fn give_up(&self, pid: u32) -> JobGoal {
        self.threads.tell(Input::Job(pid, JobNews::CannotBeHeld));
        JobGoal::Run
    }
}
