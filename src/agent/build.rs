//! One request, from its arrival to its end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use governor::feature::Needs;
use governor::scheduler::{Holding, Id, Overrides, Request};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::Agent;
use super::daemon_limits::DaemonLimits;
use super::meter::Meter;
use super::relief::Relief;
use crate::cgroup::{Cgroup, Place, Tree, Watch};
use crate::device::Access;
use crate::host::{self, Process, ProcessIdentity};
use crate::jobserver::FifoRecord;
use crate::sandbox::{Bind, Log, LogIdentity};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Nix,
    Guix,
    #[default]
    Client,
    Reservation,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Source::Nix => "nix",
            Source::Guix => "guix",
            Source::Client => "client",
            Source::Reservation => "reservation",
        }
    }

    pub(super) fn is_sandbox(self) -> bool {
        matches!(self, Source::Nix | Source::Guix)
    }
}

/// What the next agent needs to know. It is stored before it is acted on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub id: Id,
    pub name: String,
    /// Its name in history, if it is sized from that.
    pub package: Option<String>,
    pub source: Source,
    pub uid: u32,
    pub arrived: Duration,
    /// Absent while a sandbox is being set up, and for a builtin builder.
    pub request: Option<Request>,
    /// Present once it is admitted.
    pub holding: Option<Holding>,
    /// Absent for a grant that only counts.
    pub process: Option<ProcessIdentity>,
    pub place: Option<Place>,
    #[serde(skip_serializing_if = "DaemonLimits::is_empty")]
    pub daemon_limits: DaemonLimits,
    pub cgroup_owner: Option<(u32, u32)>,
    pub log: Option<LogIdentity>,
    pub mounts: Vec<Bind>,
    /// The largest offer of memory since it was admitted. A smaller one later takes nothing from it.
    pub memory_offered: Option<u64>,
    /// The secret that claims a reservation, or joins a build's control.
    pub token: Option<String>,
    pub tokens_issued: u64,
    /// Its needs before any override was added to them.
    pub asked: Option<Needs>,
    pub overrides: Overrides,
    pub set_by: Option<u32>,
    pub paused_by: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sharers: Vec<Sharer>,
    /// Its jobserver's, oldest first. `tokens_issued` counts those of the last.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fifos: Vec<FifoRecord>,
}

/// Another sandbox that shares a build's grant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Sharer {
    pub process: ProcessIdentity,
    pub source: Source,
    pub mounts: Vec<Bind>,
    /// Whether a user other than the grant's asked for it.
    #[serde(default)]
    pub is_anothers: bool,
    /// Its daemon's limit on processes and threads.
    #[serde(default)]
    pub most_tasks: Option<u64>,
}

impl Record {
    pub fn new(id: Id, name: String, source: Source, uid: u32) -> Self {
        Self { id, name, source, uid, arrived: host::now(), ..Self::default() }
    }

    pub fn cgroup(&self, tree: &Tree) -> Option<Cgroup> {
        let cgroup = tree.cgroup(self.place?, &self.daemon_limits.cgroups, self.id);
        cgroup.is_usable().then_some(cgroup)
    }

    pub fn lobby(&self, tree: &Tree) -> Cgroup {
        tree.cgroup(Place::Lobby, &[], self.id)
    }

    pub fn live_sharers(&self) -> impl Iterator<Item = &Sharer> {
        self.sharers.iter().filter(|sharer| Process::find(sharer.process).is_some())
    }

    /// The user who may steer it. There is none while another user's build shares its grant.
    pub fn owner(&self) -> Option<u32> {
        Some(self.uid).filter(|_| !self.live_sharers().any(|sharer| sharer.is_anothers))
    }

    /// The user who asked for it, where `uid` may be a daemon's.
    pub fn requester(&self) -> Option<u32> {
        self.request.as_ref().map(|request| request.turn.user)
    }

    /// Puts its times on a clock that is `lag` behind the one that they were read from.
    pub fn set_back(&mut self, lag: Duration) {
        let mut moments: Vec<&mut Duration> = vec![&mut self.arrived];
        moments.extend(self.holding.as_mut().map(|holding| &mut holding.since));
        if let Some(Request { turn, expires, .. }) = &mut self.request {
            turn.rank = turn.rank.saturating_sub_unsigned(lag.as_micros() as u64);
            moments.extend(expires.iter_mut().chain([&mut turn.arrived]));
        }
        moments.into_iter().for_each(|moment| *moment = moment.saturating_sub(lag));
    }

    /// Takes as long wherever the first difference is.
    pub fn has_token(&self, offered: &str) -> bool {
        let difference = |own: &String| {
            own.bytes()
                .zip(offered.bytes())
                .fold(0u8, |difference, (own, offered)| difference | (own ^ offered))
        };
        self.token.as_ref().is_some_and(|own| own.len() == offered.len() && difference(own) == 0)
    }
}

#[derive(Default)]
pub(super) struct Build {
    pub record: Record,
    pub process: Option<Arc<Process>>,
    pub log: Option<Log>,
    pub watch: Option<Watch>,
    /// They wait for its process to exit and its lease to close, and end with it.
    pub tasks: JoinSet<()>,
    /// What its filter, directory and mounts show, once they show anything.
    pub access: Option<Access>,
    /// The gate's number for the latest visit to each group.
    pub visits: BTreeMap<String, u64>,
    /// Groups that it has closed, and that are not returned while it still uses something of them.
    pub leaving: BTreeSet<String>,
    pub proxy_handles: BTreeMap<String, u64>,
    pub jobs: Option<super::jobs::Jobs>,
    pub said: VecDeque<String>,
    /// Since when it has waited, and when its log last heard of that.
    pub waiting: Option<(Duration, Duration)>,
    /// Why we killed or refused it.
    pub fate: Option<String>,
    /// If that was for want of memory: its needs, and how much it had.
    pub starvation: Option<(Needs, u64)>,
    /// Of its first process.
    pub exit: Option<ExitStatus>,
    pub meter: Meter,
    pub relief: Relief,
}

impl Build {
    pub fn cgroup(&self, tree: &Tree) -> Option<Cgroup> {
        self.record.cgroup(tree)
    }

    pub fn is_granted(&self) -> bool {
        self.record.holding.is_some()
    }

    pub fn is_only_observed(&self) -> bool {
        self.record.request.as_ref().is_some_and(|request| request.waived.is_some())
    }

    /// A grant that only counts has no processes to lose.
    pub fn has_ended(&self, tree: &Tree) -> bool {
        let first_process_lives = self.process.as_ref().is_some_and(|process| process.is_alive());
        self.record.process.is_some()
            && !first_process_lives
            && !self.cgroup(tree).is_some_and(|cgroup| cgroup.is_populated())
    }

    /// A client's process is not ours to kill until it is admitted.
    pub fn has_confined_processes(&self) -> bool {
        self.record.place.is_some()
    }

    pub fn kill(&self, tree: &Tree) {
        if self.has_confined_processes() {
            self.cgroup(tree).inspect(|cgroup| cgroup.kill());
            self.process.as_ref().inspect(|process| process.signal(Signal::KILL));
        }
    }
}

impl Agent {
    pub(super) fn new_record(&mut self, name: String, source: Source, uid: u32) -> Record {
        Record::new(self.store.next_id(), name, source, uid)
    }

    pub(super) fn track(&mut self, record: Record, process: Option<Process>) -> &mut Build {
        let id = record.id;
        let mut build = Build { record, process: process.map(Arc::new), ..Build::default() };
        if let Some(process) = build.process.clone() {
            let handle = self.handle.clone();
            build.tasks.spawn(async move {
                let _ = process.exited().await;
                handle.post(move |agent| agent.check(id));
            });
        }
        self.builds.entry(id).or_insert(build)
    }

    /// Whether `pid` is the first process of a request.
    pub(super) fn is_tracked(&self, pid: u32) -> bool {
        let mut processes = self.builds.values().filter_map(|build| build.process.as_ref());
        processes.any(|known| known.pid() == pid && known.is_alive())
    }

    pub(super) fn save(&self, id: Id) {
        if let Some(build) = self.builds.get(&id) {
            self.store.save(&build.record);
        }
    }
}
