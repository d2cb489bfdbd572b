//! One sandbox that the caretaker holds.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use governor::config::Config;
use governor::feature::Needs;
use governor::scheduler::Id;
use rustix::process::Signal;

use crate::agent::Source;
use crate::agent::build::Record;
use crate::agent::daemon_limits::return_to_daemon;
use crate::agent::explain::REMINDER;
use crate::cgroup::{Place, Remainder, Tree};
use crate::host::{self, Process};
use crate::sandbox::{Daemon, Declaration, Log, Requester};

#[derive(Debug, PartialEq)]
pub(super) enum Wait {
    /// It is still being set up.
    Exec,
    Slot,
    /// Only an agent can put this feature's nodes into a sandbox.
    Device(String),
    Resume,
}

pub(super) struct Held {
    pub record: Record,
    pub sandbox: Arc<Process>,
    pub wait: Wait,
    /// It was frozen in mid-run.
    pub has_begun: bool,
    /// A build waits for it, and has the slot.
    pub is_recursive: bool,
    log: Option<Log>,
    reminded: Option<Duration>,
}

impl Held {
    pub fn arriving(record: Record, sandbox: Arc<Process>) -> Self {
        let (has_begun, is_recursive) = (false, false);
        Self {
            record,
            sandbox,
            wait: Wait::Exec,
            has_begun,
            is_recursive,
            log: None,
            reminded: None,
        }
    }

    /// For a sandbox whose request an agent has read.
    pub fn if_frozen(
        record: Record,
        sandbox: Process,
        tree: &Tree,
        config: &Config,
    ) -> Option<Self> {
        // An agent may have died in the middle of admitting it.
        let is_in_lobby = record.lobby(tree).holds(sandbox.pid());
        let cgroup = record.cgroup(tree).filter(|cgroup| cgroup.holds(sandbox.pid()));
        if !is_in_lobby && !cgroup?.is_frozen() {
            return None;
        }
        let has_begun = record.holding.is_some() && !is_in_lobby;
        let wait = match &record.request {
            _ if record.paused_by.is_some() => Wait::Resume,
            Some(request) if !has_begun => wait_for(&request.needs, &sandbox, config),
            _ => Wait::Slot,
        };
        Some(Self {
            wait,
            has_begun,
            is_recursive: Requester::of(&sandbox).is_recursive,
            log: record.log.and_then(|identity| Log::find(&sandbox, identity)),
            ..Self::arriving(record, Arc::new(sandbox))
        })
    }

    /// Once it has stopped at its `exec`. Needs that cannot be read are the daemon's business.
    pub fn read_needs(&mut self, config: &Config) {
        let declaration = Declaration::read(&self.sandbox).ok();
        if declaration.as_ref().is_some_and(|it| it.daemon == Daemon::Guix) {
            self.record.source = Source::Guix;
        }
        let declared = declaration
            .and_then(|it| Needs::parse_declared(&it.lists, &config.groups, &config.features).ok());
        let needs = config.apply_rules(&self.record.name, &declared.unwrap_or_default());
        self.wait = wait_for(&needs, &self.sandbox, config);
        self.is_recursive = Requester::of(&self.sandbox).is_recursive;
        self.log = Log::open(&self.sandbox).ok();
    }

    /// Those that have begun go first, since they hold memory.
    pub fn position(&self) -> (bool, i64, Id) {
        let rank = self.record.request.as_ref().map_or(i64::MAX, |request| request.turn.rank);
        (!self.has_begun, rank, self.record.id)
    }

    pub fn release(&self, tree: &Tree) {
        if let Err(error) = self.try_release(tree) {
            self.kill(&format!("killed, because it could not be let run: {error}"));
        }
    }

    /// Its lines keep `max-silent-time` away.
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
        let (record, lobby) = (&self.record, self.record.lobby(tree));
        if lobby.is_populated() {
            return return_to_daemon(&self.sandbox, &lobby);
        }
        // A `uid-range` build waits where it is to run, and gets its limits only when it is admitted.
        let copied = &record.daemon_limits.cgroups;
        if !self.has_begun && record.place == Some(Place::Own) {
            for (depth, original) in copied.iter().enumerate() {
                let copy = tree.copy(Place::Own, &copied[..=depth]);
                copy.copy_limits_of(original, Remainder::default())?;
            }
        }
        record.cgroup(tree).unwrap_or_default().thaw()
    }

    fn kill(&self, why: &str) {
        self.log.as_ref().inspect(|log| log.say(why));
        self.sandbox.signal(Signal::KILL);
    }
}

/// The daemon itself gives a sandbox some devices, such as /dev/kvm.
fn wait_for(needs: &Needs, sandbox: &Process, config: &Config) -> Wait {
    let has_node = |node: &PathBuf| {
        let inside: &Path = node.strip_prefix("/").unwrap_or(node);
        sandbox.proc_path("root").join(inside).symlink_metadata().is_ok()
    };
    let is_missing = |name: &String| {
        config.devices.get(name).is_some_and(|device| {
            let mut nodes =
                device.units.iter().flatten().chain(&device.shared).chain(&device.proxy);
            !(device.discover.is_empty() && nodes.all(has_node))
        })
    };
    needs.features().map(|feature| feature.name).find(is_missing).map_or(Wait::Slot, Wait::Device)
}
