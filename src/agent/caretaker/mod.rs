//! The caretaker: the process that looks after the line while the agent is away.
//!
//! Builds should go on without the agent. But the daemons were given more job slots because of it,
//! so letting the whole line go would be far worse than never having had one. The caretaker lets
//! sandboxes run as a stock daemon would: a few for each client, in the daemon's own cgroup. The gate
//! starts it, it takes the agent's place at the doorbell and its lock on the records, and the next
//! agent kills it.

mod held;
mod job_slots;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use governor::config::{Config, WhenStopped};
use governor::scheduler::Id;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tracing::warn;

use super::build::Record;
use super::sandboxes::{hold_at_exec, record_of};
use super::store::Store;
use super::{Paths, guix_daemons, nix_settings, settings};
use crate::cgroup::Tree;
use crate::gate::{Gate, Helper, Report};
use crate::host::{self, Process};
use crate::sandbox;
use held::{Held, Wait};
use job_slots::JobSlots;

/// While there is a line.
const POLL: Duration = Duration::from_millis(200);
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(2);
const TAKEOVER_RETRY: Duration = Duration::from_millis(20);

enum News {
    /// Nothing, when the gate has died.
    FromGate(Option<Report>),
    BuilderStopped(Id, io::Result<()>),
}

struct Caretaker {
    config: Config,
    store: Store,
    tree: Tree,
    gate: Option<Gate>,
    /// The agent has been uninstalled, so nothing may wait for the next.
    is_last: bool,
    slots: JobSlots,
    held: BTreeMap<Id, Held>,
    /// The first process of each admitted sandbox, and the groups that it is inside.
    admitted: BTreeMap<Id, (u32, BTreeSet<String>)>,
    /// Those of them that wait for an agent to let them into a group.
    at_a_group: BTreeSet<Id>,
    news: UnboundedSender<News>,
}

/// For an agent, or for `setup --undo`.
pub(super) async fn take_store_from_caretaker(paths: &Paths) -> Result<Store> {
    let deadline = host::now() + TAKEOVER_PATIENCE;
    loop {
        match Store::open(paths) {
            Err(_) if host::now() < deadline => {
                Helper::Caretaker { directory: &paths.directory }.kill_all();
                tokio::time::sleep(TAKEOVER_RETRY).await;
            }
            outcome => return outcome,
        }
    }
}

/// Returns when there is neither a gate nor a line. `nix_jobs` asks Nix for its `max-jobs`.
pub async fn take_care(paths: &Paths, nix_jobs: impl FnOnce() -> Option<u64>) -> Result<()> {
    // An agent has come, or `setup --undo` has cleared up.
    let Some(Ok(store)) = paths.state().exists().then(|| Store::open(paths)) else { return Ok(()) };
    warn!("the agent is away; builds are no longer governed");
    nix_settings::withdraw_job_slots(paths);
    let (news, mut heard) = unbounded_channel::<News>();
    let config = settings::last_config(paths).unwrap_or_default();
    let mut caretaker = Caretaker {
        slots: JobSlots::new(nix_jobs(), !config.observe_only),
        config,
        tree: store.host().tree.clone().unwrap_or_default(),
        store,
        gate: Gate::rejoin(&paths.gate_socket(), &paths.gate()),
        is_last: !paths.socket().exists(),
        held: BTreeMap::new(),
        admitted: BTreeMap::new(),
        at_a_group: BTreeSet::new(),
        news: news.clone(),
    };
    caretaker.tree.lift_relief();
    caretaker.store.records().into_iter().for_each(|record| caretaker.take_over(record));
    match &caretaker.gate {
        Some(gate) => gate.listen(move |report| drop(news.send(News::FromGate(report))))?,
        None => caretaker.hear(News::FromGate(None)),
    }
    while caretaker.gate.is_some() || !caretaker.held.is_empty() {
        tokio::select! {
            Some(news) = heard.recv() => caretaker.hear(news),
            () = tokio::time::sleep(POLL), if !caretaker.held.is_empty() => {}
        }
        caretaker.serve_line();
    }
    Ok(())
}

impl Caretaker {
    fn is_open(&self) -> bool {
        self.is_last || self.config.when_stopped == WhenStopped::Open
    }

    fn take_over(&mut self, mut record: Record) {
        if self.is_last && record.paused_by.take().is_some() {
            self.store.save(&record);
        }
        let process = record.process.and_then(Process::find).filter(|_| record.source.is_sandbox());
        if let Some((process, holding)) = process.as_ref().zip(record.holding.as_ref()) {
            self.admitted.insert(record.id, (process.pid(), holding.groups.clone()));
        }
        match process {
            Some(process) if record.request.is_none() => self.trace(record, process),
            Some(process) => {
                let held = Held::if_frozen(record, process, &self.tree, &self.config);
                self.held.extend(held.map(|held| (held.record.id, held)));
            }
            // No daemon would have held a command back.
            None if record.holding.is_some() && record.paused_by.is_none() => {
                record.cgroup(&self.tree).inspect(|cgroup| drop(cgroup.thaw()));
            }
            None => {}
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::FromGate(Some(Report::Rang { ring, pid })) => {
                let is_open = self.is_open();
                if let Some(Err(error)) = is_open.then(|| self.catch(pid)) {
                    warn!("cannot catch the sandbox with process {pid}: {error}");
                }
                self.gate.iter_mut().for_each(|gate| gate.answer(ring, is_open));
            }
            News::FromGate(Some(Report::Entering { id, group, .. })) => {
                let is_outside = self.admitted.get(&id).is_some_and(|(_, it)| !it.contains(&group));
                self.at_a_group.extend(is_outside.then_some(id));
            }
            News::FromGate(Some(Report::Left { id, .. })) => drop(self.at_a_group.remove(&id)),
            News::FromGate(Some(_)) => {}
            News::FromGate(None) => {
                self.gate = None;
                if self.is_open() {
                    guix_daemons::disconnect(&self.tree, &mut self.store);
                }
            }
            News::BuilderStopped(id, outcome) => {
                outcome.unwrap_or_else(|error| warn!("cannot hold build {id}: {error}"));
                self.held.entry(id).and_modify(|held| held.read_needs(&self.config));
            }
        }
    }

    fn catch(&mut self, pid: u32) -> io::Result<()> {
        let is_known = self.held.values().any(|held| held.sandbox.pid() == pid)
            || self.tree.build_of(pid).is_some();
        let Some(process) = Process::open(pid).ok().filter(|_| !is_known) else { return Ok(()) };
        let daemon_uids = || host::uids_of(&self.config.daemon_users);
        let Some(arrival) = sandbox::examine(&process, daemon_uids)? else { return Ok(()) };
        if let Some(record) = record_of(self.store.next_id(), arrival, &process, &self.tree)? {
            self.store.save(&record);
            self.trace(record, process);
        }
        Ok(())
    }

    fn trace(&mut self, record: Record, process: Process) {
        let (id, news, process) = (record.id, self.news.clone(), Arc::new(process));
        let done = move |outcome| drop(news.send(News::BuilderStopped(id, outcome)));
        if let Err(error) = hold_at_exec(&record, process.clone(), &self.tree, done) {
            let _ = self.news.send(News::BuilderStopped(id, Err(io::Error::other(error))));
        }
        self.held.insert(id, Held::arriving(record, process));
    }

    fn serve_line(&mut self) {
        let is_open = self.is_open();
        let mut line: Vec<&Held> = self.held.values().collect();
        line.retain(|held| held.wait == Wait::Slot && (is_open || held.has_begun));
        line.sort_by_key(|held| held.position());
        let at_a_group = self.at_a_group.iter().filter_map(|id| Some(self.admitted.get(id)?.0));
        let idle: BTreeSet<u32> =
            self.held.values().map(|held| held.sandbox.pid()).chain(at_a_group).collect();
        let mut leaving: Vec<Id> = self.slots.fill(&line, &idle);
        for held in leaving.iter().filter_map(|id| self.held.get(id)) {
            held.release(&self.tree);
        }
        for held in self.held.values_mut() {
            if !held.sandbox.is_alive() {
                leaving.push(held.record.id);
            } else if !leaving.contains(&held.record.id) {
                held.keep_waiting(self.is_last);
            }
        }
        // The next agent takes over those that had asked the last for something.
        for held in leaving.iter().filter_map(|id| self.held.remove(id)) {
            let cgroup = held.record.cgroup(&self.tree).unwrap_or_default();
            if held.record.request.is_none() && !cgroup.is_populated() {
                let _ = cgroup.remove();
                self.store.forget(held.record.id);
            }
        }
    }
}
