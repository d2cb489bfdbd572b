//! Restarting a build on a thread of its own, and handing its sandbox over to its next try.
//!
//! That try arrives as any sandbox does: frozen in the lobby, before its first instruction. Its
//! record replaces the old one while the thread still traces it, so a crash leaves one or neither.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use governor::{Goal, Id, Input, News, Origin, Record, Retry};
use tokio::sync::oneshot;

use super::{Build, Caught, Enforcer, Order};
use crate::cgroup::{Cgroup, Tree};
use crate::freezer;
use crate::host::{self, Process, ask};
use crate::message::{Inbox, Threads};
use crate::sampler::{Task, requests};
use crate::sandbox::LogHandle;
use crate::sandbox::restart::{Pinned, Restart, has_lingering_connections};
use crate::state::Store;

/// How long an agent that is told to stop waits for restarts, which would die with it.
const STOP_PATIENCE: Duration = Duration::from_secs(8);
/// The kernel keeps a closed connection for 60 s.
const LONGEST_LINGERING: Duration = Duration::from_secs(70);

pub struct Restarted {
    next: Origin,
    outcome: Outcome,
}

enum Outcome {
    /// The build is as it was.
    Refused(String),
    Failed(Error),
    Done(Box<Caught>),
}

/// All that the thread needs.
struct Restarter {
    id: Id,
    next: Origin,
    sandbox: Arc<Process>,
    beginning: Arc<Pinned>,
    log: LogHandle,
    home: Cgroup,
    mounts: Vec<PathBuf>,
    tree: Tree,
    threads: Threads,
}

impl Restarter {
    fn run(self) {
        let mut begun = Restart::begin(&self.sandbox, &self.beginning, &self.log);
        let outcome = match begun.as_mut().map(|restart| self.finish(restart)) {
            Err(obstacle) => Outcome::Refused(format!("{obstacle:#}")),
            Ok(Err(error)) => Outcome::Failed(error),
            Ok(Ok(caught)) => Outcome::Done(Box::new(caught)),
        };
        let restarted = Box::new(Restarted { next: self.next, outcome });
        let taken_over =
            ask(|done| self.threads.to_enforcer(Order::Restarted(self.id, restarted, done)));
        if let (Ok(restart), Ok(())) = (begun, taken_over.blocking_recv()) {
            let _ = restart.let_go();
        }
    }

    fn finish(&self, restart: &mut Restart<'_>) -> Result<Caught> {
        let lobby = self.tree.lobby_of(self.next.id);
        freezer::leave_alone(&self.sandbox, &self.home, &lobby, &self.tree)?;
        restart.finish(&self.mounts)?;
        freezer::freeze_again(&lobby)?;
        let declaration = requests::declaration(&self.sandbox, &self.tree)?;
        Ok(Caught { declaration, beginning: Ok(self.beginning.clone()) })
    }
}

impl Enforcer {
    /// For a build that is frozen.
    pub(super) fn begin_restart(&self, build: &mut Build, retry: Retry) {
        let (id, arrived) = (self.site.store.ids.next(), host::now());
        let next = Origin { id, arrived, retry: Some(retry), ..build.record.origin.clone() };
        let mounts = build.fittings.mounts.values().flatten().rev();
        let start = || -> Result<std::thread::JoinHandle<()>> {
            let restarter = Restarter {
                id: build.id(),
                next,
                sandbox: build.live_process().context("its first process has ended")?,
                beginning: build.beginning.clone().context("its beginning was not recorded")?,
                log: build.log.iter().flatten().next().context("its log is lost")?.handle.clone(),
                home: build.cgroup(&self.site),
                mounts: mounts.map(|bind| bind.target.clone()).collect(),
                tree: self.site.tree.clone(),
                threads: self.threads.clone(),
            };
            Ok(std::thread::Builder::new().name("restart".to_owned()).spawn(|| restarter.run())?)
        };
        match start() {
            Ok(thread) => build.done.restarter = Some(thread),
            Err(obstacle) => build.refuse_restart(format!("{obstacle:#}")),
        }
    }

    pub(super) fn end_restart(&mut self, id: Id, restarted: Restarted, done: oneshot::Sender<()>) {
        let Restarted { next, outcome } = restarted;
        let found = self.builds.get_mut(&id).and_then(|it| Some((it.done.restarter.take()?, it)));
        let Some((thread, build)) = found.filter(|(_, build)| build.goal != Goal::Kill) else {
            return self.chores.forget(next.id, vec![self.site.tree.lobby_of(next.id)]);
        };
        match outcome {
            Outcome::Refused(obstacle) => build.refuse_restart(obstacle),
            Outcome::Failed(error) => {
                build.done.is_restarted = true;
                build.report_failure(&self.site, Err(error.context("its restart failed")));
                self.chores.forget(next.id, vec![self.site.tree.lobby_of(next.id)]);
            }
            Outcome::Done(caught) => {
                let successor = build.hand_over(next.clone(), &mut self.site.store);
                self.builds.insert(next.id, successor);
                self.threads.tell(Input::Arrived(Box::new(next.clone())));
                // It is in line before its old grant is free for others.
                self.declare(next.id, *caught);
                self.threads.to_sampler(Task::Restarted(id));
                // The thread has only to detach now. We wait for that, since the sandbox would die
                // if the agent ended first.
                let _ = done.send(()).map(|()| thread.join());
            }
        }
    }

    /// For an agent that stops. Other orders no longer matter.
    pub(super) async fn finish_restarts(&mut self, mut inbox: Inbox<Order>) -> Result<()> {
        let deadline = host::now() + STOP_PATIENCE;
        while self.builds.values().any(|build| build.done.restarter.is_some()) {
            match inbox.next(Some(deadline)).await? {
                Some(Order::Restarted(id, outcome, done)) => self.end_restart(id, *outcome, done),
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }
}

impl Build {
    /// Loads the beginning that an earlier agent stored, or reports that the build cannot be
    /// restarted.
    pub(super) fn find_beginning(&mut self, store: &Store) {
        let (origin, Some(sandbox)) = (&self.record.origin, self.live_process()) else { return };
        if origin.source.is_sandbox() && origin.restart_obstacle.is_none() {
            let stored = store.beginning(origin.id).context("an earlier agent started it");
            match stored.and_then(|beginning| Pinned::again(&sandbox, beginning)) {
                Ok(pinned) => self.beginning = Some(Arc::new(pinned)),
                Err(obstacle) => self.refuse_restart(format!("{obstacle:#}")),
            }
        }
    }

    /// Whether a new try must wait for the last try's closed connections to give up their ports.
    /// The chores ask again.
    pub(super) fn waits_for_its_ports(&self) -> bool {
        let origin = &self.record.origin;
        let has_not_run = !self.done.is_started && self.has_no_mounts();
        let waits = origin.retry.is_some()
            && has_not_run
            && !origin.is_download
            && host::now() < origin.arrived + LONGEST_LINGERING
            && self.live_process().is_some_and(|sandbox| has_lingering_connections(&sandbox));
        if waits {
            self.report_notice("waiting for the ports of its last try, for up to a minute".into());
        }
        waits
    }

    fn refuse_restart(&mut self, obstacle: String) {
        if let Goal::Run(wanted) = &mut self.goal {
            wanted.restart = None;
        }
        self.report(News::CannotBeRestarted(obstacle));
    }

    /// Makes the build of the next try, and gives it the log. The old build keeps its `process`, so
    /// that a kill which is on its way still works.
    fn hand_over(&mut self, next: Origin, store: &mut Store) -> Build {
        let record = Record { origin: next, ..Record::default() };
        let mut successor = Build::new(record, None, self.threads.clone());
        (successor.goal, successor.done.is_caught) = (Goal::Catch, true);
        (successor.log, successor.fittings.log) = (self.log.replace(None), self.fittings.log);
        successor.save(store);
        store.forget(self.id());
        // The next try gets the same project, whose limit this would lift if it were dropped later.
        self.done.quota = None;
        self.done.is_restarted = true;
        successor
    }
}
