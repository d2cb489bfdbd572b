//! One sandbox that the caretaker keeps frozen.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use governor::absence::{Candidate, Worker, missing_device};
use governor::config::Config;
use governor::feature::Needs;
use governor::{Location, REMINDER, Record};
use rustix::process::Signal;

use crate::cgroup::{Remainder, Tree};
use crate::freezer;
use crate::host::{self, Process};
use crate::sampler::requests;
use crate::sandbox::{Log, LogIdentity, Requester, is_first_of_its_namespace};

#[derive(Debug, PartialEq)]
enum Wait {
    /// It is still being set up.
    Exec,
    Slot,
    /// Only an agent can put this feature's nodes into a sandbox.
    Device(String),
    Resume,
}

pub(super) struct Waiter {
    pub record: Record,
    pub sandbox: Arc<Process>,
    wait: Wait,
    has_begun: bool,
    is_recursive: bool,
    log: Option<Log>,
    reminded: Option<Duration>,
}

impl Waiter {
    pub fn arriving(record: Record, sandbox: Arc<Process>) -> Self {
        let (wait, has_begun, is_recursive) = (Wait::Exec, false, false);
        Self { record, sandbox, wait, has_begun, is_recursive, log: None, reminded: None }
    }

    /// For a sandbox whose request an agent has read.
    pub fn if_frozen(
        (record, log): (Record, Option<LogIdentity>),
        sandbox: Process,
        tree: &Tree,
        config: &Config,
    ) -> Option<Self> {
        // An agent may have died in the middle of admitting it.
        let is_in_lobby = tree.lobby_of(record.origin.id).holds(sandbox.pid());
        let cgroup = tree.cgroup_of(&record);
        if !(is_in_lobby || cgroup.holds(sandbox.pid()) && cgroup.is_frozen()) {
            return None;
        }
        let has_begun = record.holding.is_some() && !is_in_lobby;
        let wait = match &record.ticket {
            _ if record.terms.paused_by.is_some() => Wait::Resume,
            Some(ticket) if ticket.is_paused => Wait::Resume,
            Some(ticket) if !has_begun => wait_for(&ticket.needs, &sandbox, config),
            _ => Wait::Slot,
        };
        Some(Self {
            wait,
            has_begun,
            is_recursive: Requester::of(&sandbox).is_recursive,
            log: log.and_then(|identity| Log::find(&sandbox, identity)),
            ..Self::arriving(record, Arc::new(sandbox))
        })
    }

    /// For a sandbox that has stopped at its `exec`. Needs that cannot be read count as none.
    pub fn read_needs(&mut self, tree: &Tree, config: &Config) {
        let declaration = requests::declaration(&self.sandbox, tree).ok();
        let origin = &mut self.record.origin;
        origin.source = declaration.as_ref().map_or(origin.source, |it| it.source);
        let declaration = declaration.unwrap_or_default();
        let declared = Needs::parse_declared(&declaration.needs, &config.groups, &config.features);
        let role = declaration.role.or_by_name(&origin.name);
        let needs = config.apply_rules(&origin.name, role, &declared.unwrap_or_default());
        self.wait = wait_for(&needs, &self.sandbox, config);
        (self.is_recursive, self.log) = (declaration.is_recursive, Log::open(&self.sandbox).ok());
    }

    /// The sandboxes with the pids `idle` take no slot. A Nix worker that started before
    /// `raised_until` has the `max-jobs` that the agent gave it.
    pub fn candidate(&self, idle: &BTreeSet<u32>, raised_until: u64) -> Option<Candidate<'_>> {
        // Asking the kernel also counts those that an agent started, and those that no agent saw.
        let is_running = |child: &&Process| {
            child.is_alive()
                && is_first_of_its_namespace(child.pid())
                && !idle.contains(&child.pid())
        };
        let describe = |worker: Process| Worker {
            pid: worker.pid(),
            running_builds: worker.children().iter().filter(is_running).count() as u64,
            has_raised_slots: worker.stat().is_ok_and(|stat| stat.starttime <= raised_until),
        };
        (self.wait == Wait::Slot).then(|| Candidate {
            record: &self.record,
            has_begun: self.has_begun,
            is_recursive: self.is_recursive,
            worker: self.sandbox.parent().ok().map(describe),
        })
    }

    pub fn release(&self, tree: &Tree) {
        if let Err(error) = self.try_release(tree) {
            self.kill(&format!("killed, because it could not be let run: {error}"));
        }
    }

    /// Says in the build's log why it waits, often enough that `max-silent-time` does not kill it.
    pub fn keep_waiting(&mut self, is_uninstalled: bool) {
        let line = match &self.wait {
            Wait::Exec => return,
            Wait::Device(name) if is_uninstalled => {
                return self.kill(&format!(
                    "can never run here: it needs {name}, and the agent has been removed"
                ));
            }
            Wait::Device(name) => {
                format!("waiting for the agent, which is away and alone can give it {name}")
            }
            Wait::Slot => "waiting for its turn; the agent is away".to_owned(),
            Wait::Resume => "paused; it can be resumed when the agent is back".to_owned(),
        };
        if self.reminded.is_none_or(|last| host::now() >= last + REMINDER) {
            self.reminded = Some(host::now());
            self.log.as_ref().inspect(|log| log.say(&line));
        }
    }

    fn try_release(&self, tree: &Tree) -> io::Result<()> {
        let (record, lobby) = (&self.record, tree.lobby_of(self.record.origin.id));
        if lobby.is_populated() {
            return freezer::return_to_daemon(&self.sandbox, &lobby);
        }
        // A `uid-range` build waits where it is to run, and gets its limits only when it is admitted.
        let copied = &record.origin.daemon_limits.cgroups;
        if !self.has_begun && record.location() == Some(Location::Own) {
            for (depth, original) in copied.iter().enumerate() {
                let copy = tree.copy(Location::Own, &copied[..=depth]);
                copy.copy_limits_of(original, Remainder::default())?;
            }
        }
        freezer::let_go(&tree.cgroup_of(record))
    }

    fn kill(&self, why: &str) {
        self.log.as_ref().inspect(|log| log.say(why));
        self.sandbox.signal(Signal::KILL);
    }
}

fn wait_for(needs: &Needs, sandbox: &Process, config: &Config) -> Wait {
    let has_node = |node: &PathBuf| {
        let inside: &Path = node.strip_prefix("/").unwrap_or(node);
        sandbox.proc_path("root").join(inside).symlink_metadata().is_ok()
    };
    missing_device(needs, config, has_node).map_or(Wait::Slot, Wait::Device)
}
