//! The caretaker: the process that looks after the line while the agent is away.
//!
//! Builds should go on without the agent. But the daemons were given more job slots because of it,
//! so letting the whole line go would be far worse than never having had one. The caretaker lets
//! sandboxes run as a stock daemon would: a few for each client, in the daemon's own cgroup. The gate
//! starts it, it takes the agent's place at the doorbell and its lock on the records, and the next
//! agent kills it.

mod waiter;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use governor::absence::next_to_run;
use governor::config::{Config, WhenStopped};
use governor::{Id, Record};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tracing::warn;

use crate::cgroup::Tree;
use crate::daemon::Nix;
use crate::enforcer::site::{guix_daemons, nix_settings};
use crate::freezer;
use crate::gate::{Gate, Report};
use crate::host::{self, Process};
use crate::sampler::{daemon_limits, requests};
use crate::state::{Fittings, Paths, Store, last_config};
use waiter::Waiter;

/// How often the line is looked at, while any sandbox is in it.
const POLL: Duration = Duration::from_millis(200);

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
    nix_jobs: Option<u64>,
    /// When the raised `max-jobs` was taken back, in the ticks that processes are dated in.
    raised_until: u64,
    line: BTreeMap<Id, Waiter>,
    /// The first process of each admitted sandbox, and the groups that it is inside.
    admitted: BTreeMap<Id, (u32, BTreeSet<String>)>,
    /// Those of them that wait for an agent to let them into a group.
    at_a_group: BTreeSet<Id>,
    news: UnboundedSender<News>,
}

/// Returns when there is neither a gate nor a line.
pub async fn take_care(paths: &Paths) -> Result<()> {
    // An agent has come, or `setup --undo` has cleared up.
    let Some(Ok(store)) = paths.state().exists().then(|| Store::open(paths, true)) else {
        return Ok(());
    };
    warn!("the agent is away; builds are no longer governed");
    nix_settings::withdraw_job_slots(paths);
    let (news, mut heard) = unbounded_channel::<News>();
    let ticks = host::uptime().as_millis() as u64 * procfs::ticks_per_second() / 1000;
    let config = last_config(paths).unwrap_or_default();
    let mut caretaker = Caretaker {
        nix_jobs: Nix::read().and_then(|nix| nix.job_slots()),
        raised_until: if config.observe_only { 0 } else { ticks },
        config,
        tree: store.host().tree.clone().unwrap_or_default(),
        store,
        gate: Gate::rejoin(&paths.gate_socket(), &paths.gate()),
        is_last: !paths.socket().exists(),
        line: BTreeMap::new(),
        admitted: BTreeMap::new(),
        at_a_group: BTreeSet::new(),
        news: news.clone(),
    };
    freezer::lift_relief(&caretaker.tree);
    caretaker.store.records().into_iter().for_each(|record| caretaker.take_over(record));
    match &caretaker.gate {
        Some(gate) => gate.listen(move |report| drop(news.send(News::FromGate(report))))?,
        None => caretaker.hear(News::FromGate(None)),
    }
    while caretaker.gate.is_some() || !caretaker.line.is_empty() {
        tokio::select! {
            Some(news) = heard.recv() => caretaker.hear(news),
            () = tokio::time::sleep(POLL), if !caretaker.line.is_empty() => {}
        }
        caretaker.serve_line();
    }
    Ok(())
}

impl Caretaker {
    fn is_open(&self) -> bool {
        self.is_last || self.config.when_stopped == WhenStopped::Open
    }

    fn take_over(&mut self, (mut record, fittings): (Record, Fittings)) {
        let end_pause = |record: &mut Record| {
            let held = record.ticket.as_mut().map(|ticket| std::mem::take(&mut ticket.is_paused));
            record.terms.paused_by.take().is_some() || held == Some(true)
        };
        if self.is_last && end_pause(&mut record) {
            let _ = self.store.save(&record, &fittings);
        }
        let (id, source) = (record.origin.id, record.origin.source);
        let process = record.origin.process.and_then(Process::find).filter(|_| source.is_sandbox());
        if let Some((process, holding)) = process.as_ref().zip(record.holding.as_ref()) {
            self.admitted.insert(id, (process.pid(), holding.groups.clone()));
        }
        match process {
            Some(process) if record.ticket.is_none() => self.trace(record, process),
            Some(process) => {
                let stored = (record, fittings.log);
                let waiter = Waiter::if_frozen(stored, process, &self.tree, &self.config);
                self.line.extend(waiter.map(|waiter| (id, waiter)));
            }
            // A command is thawed at once, since no daemon limits how many of those run.
            None if record.holding.is_some() && record.terms.paused_by.is_none() => {
                let _ = freezer::let_go(&self.tree.cgroup_of(&record));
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
                outcome.unwrap_or_else(|error| warn!("cannot freeze build {id}: {error}"));
                self.line.entry(id).and_modify(|it| it.read_needs(&self.tree, &self.config));
            }
        }
    }

    fn catch(&mut self, pid: u32) -> io::Result<()> {
        if self.line.values().any(|waiter| waiter.sandbox.pid() == pid) {
            return Ok(());
        }
        let (users, mut limits) = (&self.config.daemon_users, daemon_limits::Reader::default());
        let arrival = requests::arrival(pid, users, &self.tree, &self.store.ids, &mut limits);
        if let Some((origin, process)) = arrival? {
            let record = Record { origin, ..Record::default() };
            // The next agent finds it in the lobby all the same.
            let _ = self.store.save(&record, &Fittings::default());
            self.trace(record, process);
        }
        Ok(())
    }

    fn trace(&mut self, record: Record, process: Process) {
        let (id, news, process) = (record.origin.id, self.news.clone(), Arc::new(process));
        let done = move |it: std::io::Result<bool>| {
            drop(news.send(News::BuilderStopped(id, it.map(drop))))
        };
        if let Err(error) = freezer::freeze_at_exec(&record, process.clone(), &self.tree, done) {
            let _ = self.news.send(News::BuilderStopped(id, Err(error)));
        }
        self.line.insert(id, Waiter::arriving(record, process));
    }

    fn serve_line(&mut self) {
        let at_a_group = self.at_a_group.iter().filter_map(|id| Some(self.admitted.get(id)?.0));
        let idle: BTreeSet<u32> =
            self.line.values().map(|waiter| waiter.sandbox.pid()).chain(at_a_group).collect();
        let candidates = self.line.values().filter_map(|it| it.candidate(&idle, self.raised_until));
        let mut leaving: Vec<Id> = next_to_run(candidates.collect(), self.nix_jobs, self.is_open());
        for (id, waiter) in &mut self.line {
            if leaving.contains(id) {
                waiter.release(&self.tree);
            } else if waiter.sandbox.is_alive() {
                waiter.keep_waiting(self.is_last);
            } else {
                leaving.push(*id);
            }
        }
        // A record with a ticket is kept, so that the next agent takes that build over.
        for Waiter { record, .. } in leaving.iter().filter_map(|id| self.line.remove(id)) {
            let cgroup = self.tree.cgroup_of(&record);
            if record.ticket.is_none() && !cgroup.is_populated() {
                let _ = cgroup.remove();
                self.store.forget(record.origin.id);
            }
        }
    }
}
