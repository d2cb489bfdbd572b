//! Keeps a sandbox waiting at the doorbell until the agent has caught it, or is given up on.

use std::collections::BTreeMap;
use std::sync::Arc;

use governor::config::WhenStopped;
use tokio::process::Child;
use tokio::sync::oneshot;
use tracing::warn;

use super::state::{Agent, Shared};
use crate::freezer::freeze_for_next_agent;
use crate::gate::Helper;
use crate::gate::protocol::{GRACE, LONGEST_RING, Report};
use crate::host::Process;

#[derive(Default)]
pub(super) struct Doorbell {
    waiting: BTreeMap<u64, (u32, oneshot::Sender<bool>)>,
    rings: u64,
    agents: u64,
    pub given_up: bool,
    /// A sandbox looks again as it mounts the doorbell, and the agent need not hear of that.
    last_caught: Option<Process>,
}

impl Doorbell {
    pub fn answer(&mut self, ring: u64, proceed: bool) {
        let Some((pid, answer)) = self.waiting.remove(&ring) else { return };
        self.last_caught = Process::open(pid).ok().filter(|_| proceed);
        let _ = answer.send(proceed);
    }

    pub fn holds_rings(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn has_caught(&self, pid: u32) -> bool {
        self.last_caught.as_ref().is_some_and(|caught| caught.pid() == pid && caught.is_alive())
    }

    pub fn agent_joined(&mut self, agent: &Agent) {
        self.agents += 1;
        self.given_up = false;
        for (&ring, &(pid, _)) in &self.waiting {
            agent.report(Report::Rang { ring, pid });
        }
    }

    pub fn give_up_on_agent(&mut self) {
        self.given_up = true;
        self.waiting.clear();
    }
}

/// Whether the sandbox may go on.
pub(super) async fn ring(shared: &Shared, pid: u32) -> bool {
    let (answer, answered) = oneshot::channel::<bool>();
    {
        let mut state = shared.lock();
        if state.doorbell.given_up {
            return state.when_stopped == WhenStopped::Open;
        }
        state.doorbell.rings += 1;
        let ring = state.doorbell.rings;
        state.doorbell.waiting.insert(ring, (pid, answer));
        state.agent.report(Report::Rang { ring, pid });
    }
    if let Ok(Ok(proceed)) = tokio::time::timeout(LONGEST_RING, answered).await {
        return proceed;
    }
    let mut state = shared.lock();
    state.doorbell.give_up_on_agent();
    state.when_stopped == WhenStopped::Open
}

/// A sandbox that the agent was tracing would now run on unchecked, so it is frozen for the next.
pub(super) fn agent_left(shared: &Arc<Shared>) {
    let mut state = shared.lock();
    state.doorbell.last_caught = None;
    let (lobby, agents) = (state.tree.lobby(), state.doorbell.agents);
    drop(state);
    lobby.children().iter().for_each(|(_, sandbox)| freeze_for_next_agent(sandbox));
    let shared = shared.clone();
    tokio::spawn(async move {
        // A caretaker joins as an agent does. One that finds an agent starting leaves at once.
        loop {
            tokio::time::sleep(GRACE).await;
            if shared.lock().doorbell.agents != agents {
                return;
            }
            if let Some(mut caretaker) = start_caretaker(&shared) {
                let _ = caretaker.wait().await;
            }
        }
    });
}

pub(super) fn start_caretaker(shared: &Shared) -> Option<Child> {
    let command = Helper::Caretaker { directory: shared.agent_directory.as_ref()? }.command();
    let started = tokio::process::Command::from(command).spawn();
    started.inspect_err(|error| warn!("cannot start a caretaker for the builds: {error}")).ok()
}
