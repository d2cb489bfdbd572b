//! Hearing from the gate: above all, catching the sandbox that rings its doorbell.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use governor::config::WhenStopped;
use governor::text::unknown_group;
use governor::{Declaration, Denial, Goal, Id, Input, News, Origin, Record, Topic};
use tracing::warn;

use super::{Build, Enforcer, Order};
use crate::cgroup::Tree;
use crate::freezer;
use crate::gate::Report;
use crate::host::{self, Process};
use crate::sampler::requests;
use crate::sandbox::{self, restart::Pinned};

/// How many users are warned about for building without root's daemon.
const MOST_STRANGERS: usize = 8;

/// What is read from a sandbox that has stopped at its `exec`.
pub struct Caught {
    pub(super) declaration: Declaration,
    pub(super) beginning: Result<Arc<Pinned>>,
}

impl Caught {
    fn read(sandbox: &Process, tree: &Tree, is_in_time: bool) -> Result<Self> {
        let declaration = requests::declaration(sandbox, tree)?;
        let beginning = match is_in_time {
            true => Pinned::take(sandbox, declaration.is_download).map(Arc::new),
            false => Err(anyhow!("it began while the agent was away")),
        };
        Ok(Self { declaration, beginning })
    }
}

impl Enforcer {
    pub(super) fn listen_to_gate(&self) -> Result<()> {
        let (own, speaker) = (self.threads.clone(), self.site.gate.pid());
        let relay = move |report| own.to_enforcer(Order::FromGate(speaker, report));
        self.site.gate.listen(relay).context("cannot listen to the gate")
    }

    pub(super) fn hear(&mut self, report: Report) {
        let (id, news) = match report {
            Report::Rang { ring, pid } => return self.answer_doorbell(ring, pid),
            Report::ProxyHandles { id, feature, open } => {
                let shown = self.builds.get_mut(&id).map(|build| &mut build.shown);
                shown.map(|shown| shown.proxy_handles.insert(feature, open));
                return;
            }
            Report::Entering { id, group, visit } => (id, News::Entering(group, visit)),
            Report::Left { id, group } => (id, News::Left(group)),
            Report::UnknownGroup { id, name } => {
                (id, News::Notice(unknown_group(&name) + ", and list it in the host's `groups`"))
            }
            Report::ProxyFull { id, feature, limit } => (id, News::Notice(full(&feature, limit))),
        };
        self.threads.tell_after_sample(Input::Build(id, news));
    }

    /// The daemon's worker is blocked until the ring is answered, so this does not wait for the
    /// governor. Its first goal for any sandbox is to catch it.
    fn answer_doorbell(&mut self, ring: u64, pid: u32) {
        let is_it = |it: &Arc<Process>| it.pid() == pid && it.is_alive();
        let is_known = self.builds.values().filter_map(|build| build.process.as_ref()).any(is_it);
        let (users, ids) = (&self.host.config.daemon_users, &self.site.store.ids);
        let arrival = match is_known {
            true => Ok(None),
            false => requests::arrival(pid, users, &self.site.tree, ids, &mut self.daemon_limits),
        };
        if !is_known && matches!(arrival, Ok(None)) {
            self.note_stranger(pid);
        }
        let outcome = arrival
            .and_then(|it| it.map_or(Ok(()), |(origin, process)| self.welcome(origin, process)));
        if let Err(error) = &outcome {
            warn!("cannot catch the sandbox with process {pid}: {error}");
        }
        let is_open = self.host.config.when_stopped == WhenStopped::Open;
        self.site.gate.answer(ring, outcome.is_ok() || is_open);
    }

    fn note_stranger(&mut self, pid: u32) {
        let is_new =
            self.strangers.len() < MOST_STRANGERS && self.site.tree.build_of(pid).is_none();
        let maker =
            Process::open(pid).ok().filter(|_| is_new).and_then(|it| sandbox::maker_of(&it));
        let is_stranger = |uid: &u32| {
            !self.strangers.contains(uid)
                && !host::uids_of(&self.host.config.daemon_users).contains(uid)
        };
        if let Some(uid) = maker.filter(is_stranger) {
            self.strangers.insert(uid);
            warn!("{}", stranger(&uid));
            let problems = self.strangers.iter().map(stranger).collect();
            self.threads.tell(Input::Problems(Topic::Strangers, problems));
        }
    }

    pub(super) fn welcome(&mut self, origin: Origin, process: Process) -> io::Result<()> {
        let id: Id = origin.id;
        let record = Record { origin: origin.clone(), ..Record::default() };
        let mut build = Build::new(record, Some(process), self.threads.clone());
        build.goal = Goal::Catch;
        self.threads.tell(Input::Arrived(Box::new(origin)));
        build.save(&mut self.site.store);
        let outcome = self.catch(&mut build).inspect_err(|_| build.report(News::Ended(None)));
        self.builds.insert(id, build);
        outcome
    }

    /// Also for a sandbox that an earlier agent had begun to trace.
    pub(super) fn catch(&self, build: &mut Build) -> io::Result<()> {
        let untraced = build.live_process().filter(|_| !build.done.is_caught);
        let Some(process) = untraced else { return Ok(()) };
        build.done.is_caught = true;
        let (id, tree, threads) = (build.id(), self.site.tree.clone(), self.threads.clone());
        let (sandbox, surveyed) = (process.clone(), self.host.clone());
        let done = move |outcome: io::Result<bool>| {
            let stopped = outcome.context("it could not be frozen");
            match stopped.and_then(|is_in_time| Caught::read(&sandbox, &tree, is_in_time)) {
                Ok(caught) => {
                    let user = caught.declaration.user;
                    let account = user.and_then(|uid| host::identify(uid, &surveyed.config));
                    account.into_iter().for_each(|input| threads.tell(input));
                    threads.to_enforcer(Order::Caught(id, Box::new(caught)))
                }
                Err(_) if !sandbox.is_alive() => {}
                Err(error) => {
                    let news = News::Failed(Denial::Never(format!("{error:#}")).to_string());
                    threads.tell_after_sample(Input::Build(id, news));
                }
            }
        };
        freezer::freeze_at_exec(&build.record, process, &self.site.tree, done)
    }

    pub(super) fn declare(&mut self, id: Id, Caught { mut declaration, beginning }: Caught) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        match beginning {
            Ok(pinned) => {
                self.site.store.try_saving_beginning(id, &pinned.beginning);
                build.beginning = Some(pinned);
            }
            // An earlier agent has recorded its beginning.
            Err(_) if build.beginning.is_some() => {}
            Err(obstacle) => declaration.restart_obstacle = Some(format!("{obstacle:#}")),
        }
        self.threads.tell_after_sample(Input::Build(id, News::Declared(declaration.into())));
    }
}

fn stranger(uid: &u32) -> String {
    format!(
        "user {uid} has built without root's daemon, and such builds are not governed; have that user use the daemon and reload the agent, or trust them as you do root, in `daemon_users`"
    )
}

fn full(feature: &str, limit: u64) -> String {
    format!(
        "waiting for a handle on {feature} (all of its {feature}:{limit} are open); close one, or ask for more"
    )
}
