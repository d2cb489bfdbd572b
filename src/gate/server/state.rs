//! What the gate knows.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use governor::config::WhenStopped;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;

use super::doorbell::Doorbell;
use super::entries::Listing;
use super::groups::Visits;
use crate::cgroup::Tree;
use crate::format::Stores;
use crate::gate::protocol::{Command, Report};
use crate::host::lock;

#[derive(Default)]
pub(super) struct Shared {
    /// Absent for a private gate.
    pub agent_directory: Option<PathBuf>,
    /// The mount has ended, or the agent of a private gate has.
    pub finished: Notify,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
pub(super) struct State {
    pub mount_error: Option<String>,
    pub tree: Tree,
    pub when_stopped: WhenStopped,
    pub agent: Agent,
    pub doorbell: Doorbell,
    pub grants: BTreeMap<u64, Grant>,
}

#[derive(Default)]
pub(super) struct Agent(Option<UnboundedSender<Report>>);

#[derive(Default)]
pub(super) struct Grant {
    pub listing: Listing,
    pub visits: BTreeMap<String, Visits>,
    pub proxy_handles: BTreeMap<String, u64>,
    /// What has been reported for the build's log. Once is enough, and a flood tells nothing new.
    complaints: Vec<Report>,
}

const MAX_COMPLAINTS: usize = 8;

impl Grant {
    pub fn is_visiting(&self, group: &str) -> bool {
        self.visits.get(group).is_some_and(Visits::is_under_way)
    }
}

impl Agent {
    pub fn report(&self, report: Report) {
        if let Some(agent) = &self.0 {
            let _ = agent.send(report);
        }
    }

    pub fn report_handles(&self, id: u64, feature: &str, open: u64) {
        self.report(Report::ProxyHandles { id, feature: feature.to_owned(), open });
    }
}

impl Shared {
    pub fn new(agent_directory: Option<PathBuf>) -> Self {
        Self { agent_directory, ..Self::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn announce_change(&self) {
        self.changed.notify_waiters();
    }

    pub async fn wait_for<T>(&self, mut outcome: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(outcome) = outcome(&mut self.lock()) {
                return outcome;
            }
            changed.await;
        }
    }

    pub fn apply(&self, command: Command) {
        let mut state = self.lock();
        state.doorbell.given_up = false;
        match command {
            Command::Configure { tree, is_closed_when_stopped: is_closed } => {
                state.tree = tree.live();
                state.when_stopped = if is_closed { WhenStopped::Closed } else { WhenStopped::Open }
            }
            Command::Publish(directory) => {
                state.grants.entry(directory.id).or_default().listing.show(directory)
            }
            Command::Withdraw { id } => drop(state.grants.remove(&id)),
            Command::Jobs { id, count } => {
                state.grants.entry(id).and_modify(|grant| grant.listing.jobs = count);
            }
            Command::Answer { ring, proceed } => state.doorbell.answer(ring, proceed),
            Command::Entrance { id, group, visit, entrance } => {
                state.visits(id, &group).into_iter().for_each(|it| it.decide(visit, entrance));
            }
            Command::Listen | Command::Sync | Command::Ring { .. } => {}
        }
        self.announce_change();
    }
}

impl State {
    pub fn visits(&mut self, id: u64, group: &str) -> Option<&mut Visits> {
        self.grants.get_mut(&id)?.visits.get_mut(group)
    }

    /// Tells a new agent what happened while there was none.
    pub fn agent_joined(&mut self, reports: UnboundedSender<Report>) {
        self.agent = Agent(Some(reports));
        self.doorbell.agent_joined(&self.agent);
        for (id, grant) in &self.grants {
            for (feature, open) in &grant.proxy_handles {
                self.agent.report_handles(*id, feature, *open);
            }
            for (group, visits) in &grant.visits {
                self.agent.report(visits.report(*id, group));
            }
        }
    }

    /// False if another agent has joined since.
    pub fn forget_agent(&mut self, reports: &UnboundedSender<Report>) -> bool {
        self.agent.0.take_if(|current| current.same_channel(reports)).is_some()
    }

    pub fn complain(&mut self, id: u64, report: Report) {
        let Some(grant) = self.grants.get_mut(&id) else { return };
        if grant.complaints.len() < MAX_COMPLAINTS && !grant.complaints.contains(&report) {
            grant.complaints.push(report.clone());
            self.agent.report(report);
        }
    }
}
