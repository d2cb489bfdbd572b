//! What the enforcer knows of one build.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::JoinHandle;

use governor::device::DeviceNumber;
use governor::{Goal, Id, Limits, Location, News, ProcessIdentity, Record, Source};
use rustix::process::Signal;
use tokio::task::JoinSet;
use tracing::warn;

use super::Site;
use super::directory::Shown;
use super::job_slots::Jobs;
use crate::cgroup::Cgroup;
use crate::host::{self, Process};
use crate::message::Threads;
use crate::sampler::Task;
use crate::sandbox::restart::Pinned;
use crate::sandbox::{Log, Quota, client_of_sandbox};
use crate::state::{Fittings, Store};

/// What should be true of a build, and what has been done towards that.
pub(super) struct Build {
    pub record: Record,
    pub goal: Goal,
    pub fittings: Fittings,
    pub process: Option<Arc<Process>>,
    /// Absent until it has been tried.
    pub log: Option<Option<Log>>,
    /// What was last written to the store.
    pub saved: Option<(Record, Fittings)>,
    pub done: Done,
    pub shown: Shown,
    pub jobs: Option<Jobs>,
    /// Absent if it cannot be restarted.
    pub beginning: Option<Arc<Pinned>>,
    /// Tasks that wait for its lease to close and its sharers to exit. They end when this is
    /// dropped.
    pub tasks: JoinSet<()>,
    pub threads: Threads,
}

/// What is missing here is done at the next repair.
#[derive(Default)]
pub(super) struct Done {
    pub is_caught: bool,
    /// Where the sampler was last told to look, and whether it was admitted then.
    pub followed: Option<(Option<Location>, bool)>,
    pub is_started: bool,
    pub limits: Option<Limits>,
    pub denied: Option<Vec<DeviceNumber>>,
    pub kill_limit: Option<u64>,
    /// Absent until it has been tried.
    pub quota: Option<Option<Quota>>,
    pub is_frozen: Option<bool>,
    pub is_swapped_out: bool,
    /// The thread that is restarting it.
    pub restarter: Option<JoinHandle<()>>,
    /// Its sandbox is another build's now.
    pub is_restarted: bool,
    pub watched_sharers: BTreeSet<ProcessIdentity>,
    /// The groups that it has left, by visit, and whether the governor knows that they are unused.
    pub left_groups: BTreeMap<(String, u64), bool>,
}

impl Build {
    pub fn new(record: Record, process: Option<Process>, threads: Threads) -> Self {
        let find = || record.origin.process.and_then(Process::find);
        Self {
            process: process.or_else(find).map(Arc::new),
            record,
            goal: Goal::Wait,
            fittings: Fittings::default(),
            log: None,
            saved: None,
            done: Done { denied: Some(Vec::new()), ..Done::default() },
            shown: Shown::default(),
            jobs: None,
            beginning: None,
            tasks: JoinSet::new(),
            threads,
        }
    }

    pub fn id(&self) -> Id {
        self.record.origin.id
    }

    pub fn cgroup(&self, site: &Site) -> Cgroup {
        site.tree.cgroup_of(&self.record)
    }

    pub fn live_process(&self) -> Option<Arc<Process>> {
        self.process.clone().filter(|process| process.is_alive())
    }

    pub fn report(&self, news: News) {
        self.threads.report(self.id(), news);
    }

    pub fn report_notice(&self, line: String) {
        self.report(News::Notice(line));
    }

    /// Guix's worker can abort without killing its builder. On a stock host, stopping the daemon
    /// would end that builder, but ours is in another cgroup.
    pub fn end_if_abandoned(&self) {
        let sandbox = self.live_process().filter(|_| self.record.origin.source == Source::Guix);
        if sandbox.is_some_and(|sandbox| sandbox.stat().is_ok_and(|stat| stat.ppid == 1)) {
            self.report(News::Failed("killed, because its daemon has gone".to_owned()));
        }
    }

    /// Reports a failure, unless the build has just ended, which makes any step fail.
    pub fn report_failure(&self, site: &Site, outcome: anyhow::Result<()>) {
        let is_alive = || self.live_process().is_some() || self.cgroup(site).is_populated();
        if let Some(error) = outcome.err().filter(|_| is_alive()) {
            let line = format!("killed, because {error:#}; see `buildgovernor doctor`");
            self.report(News::Failed(line));
        }
    }

    pub fn say(&mut self, line: &str) {
        self.open_log();
        self.log.iter().flatten().for_each(|log| log.say(line));
    }

    pub fn tell_client(&self, line: &str) {
        let origin = &self.record.origin;
        let log =
            origin.process.and_then(client_of_sandbox).and_then(|it| Log::of_client(&it).ok());
        log.inspect(|log| log.say(&format!("{}: {line}", origin.name)));
    }

    /// For a sandbox whose builder has not run, so that its standard error is still its daemon's.
    fn open_log(&mut self) {
        let origin = &self.record.origin;
        if let (None, true) = (&self.log, origin.source.is_sandbox()) {
            let opened = self.live_process().map(|process| Log::open(&process)).transpose();
            let warn = |error: &std::io::Error| {
                warn!("cannot write to the log of {}: {error}", origin.name)
            };
            let log = self.log.insert(opened.inspect_err(warn).ok().flatten());
            self.fittings.log = log.as_ref().map(|log| log.identity);
        }
    }

    pub fn is_saved(&self) -> bool {
        self.saved.as_ref().is_some_and(|(record, _)| *record == self.record)
    }

    /// Stores the record if it has changed. After a failure, the chores try again.
    pub fn save(&mut self, store: &mut Store) {
        if self.done.is_restarted {
            return;
        }
        if self.goal != Goal::Catch {
            self.open_log();
        }
        if matches!(self.goal, Goal::Run(_)) && self.fittings.control_token.is_none() {
            self.fittings.control_token = host::random_token().ok();
        }
        if self.is_saved() && self.saved.as_ref().is_some_and(|saved| saved.1 == self.fittings) {
            return;
        }
        match store.save(&self.record, &self.fittings) {
            Ok(()) => self.saved = Some((self.record.clone(), self.fittings.clone())),
            // Its daemon would take a line in its log for a failure to set it up.
            Err(_) if self.goal == Goal::Catch => {}
            Err(error) => self.report_notice(format!("waiting for room to record it: {error}")),
        }
    }

    pub fn have_followed(&mut self) {
        let present = Some((self.record.location(), self.record.holding.is_some()));
        if self.record.origin.process.is_some() && self.done.followed != present {
            self.done.followed = present;
            self.threads
                .to_sampler(Task::Follow(Box::new(self.record.clone()), self.process.clone()));
        }
    }

    pub fn kill(&self, site: &Site) {
        if self.record.location().is_some() {
            self.cgroup(site).kill();
            self.process.iter().for_each(|process| process.signal(Signal::KILL));
        }
    }

    /// Returns the cgroups that are still busy. The log is closed first, since the daemon waits for
    /// that.
    pub fn dismantle(mut self, site: &mut Site) -> Vec<Cgroup> {
        (self.done.quota, self.log, self.jobs) = (None, None, None);
        if self.record.holding.is_some() && self.record.origin.process.is_some() {
            site.gate.withdraw(self.id());
        }
        let is_in_lobby = self.record.origin.source.is_sandbox() && !self.done.is_started;
        let lobby = is_in_lobby.then(|| site.tree.lobby_of(self.id()));
        let cgroups = lobby.into_iter().chain([self.cgroup(site)]);
        let busy: Vec<Cgroup> = cgroups.filter(|cgroup| cgroup.remove().is_err()).collect();
        site.store.forget(self.id());
        busy
    }
}
