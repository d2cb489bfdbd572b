//! Getting a cgroup subtree and a gate, or finding those of the agent before.

pub mod guix_daemons;
pub mod nix_settings;
mod problems;

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use governor::config::{Config, WhenStopped};
use tracing::warn;

pub use problems::unenforced_without_agent;

use crate::cgroup::{Cgroup, Scope, Tree, is_scope_active};
use crate::gate::{self, Gate, Helper};
use crate::host::{self, Process};
use crate::state::{Mode, Paths, PrivateGate, Store, remove_lasting_copy};

const BUILDS_SCOPE: &str = "buildgovernor-builds.scope";
const SUBTREE: &str = "buildgovernor";
const PRIVATE_PREFIX: &str = "buildgovernor-private-";
/// How long a private agent waits for its killed builds to leave their cgroups.
const KILL_PATIENCE: Duration = Duration::from_secs(10);
const DYING_PATIENCE: Duration = Duration::from_millis(500);
const RECHECK: Duration = Duration::from_millis(10);

pub struct Site {
    pub paths: Paths,
    pub mode: Mode,
    pub store: Store,
    pub tree: Tree,
    pub gate: Gate,
    /// Why builds cannot be denied devices.
    pub device_filter_error: Option<String>,
}

impl Site {
    pub async fn establish(paths: Paths, mode: Mode, config: &Config) -> Result<Self> {
        let mut store = Store::take_from_caretaker(&paths, mode == Mode::Standing).await?;
        let (tree, gate) = match mode {
            Mode::Standing => standing(&paths, config, &mut store).await?,
            Mode::Private { gate, command_pid } => {
                (private_tree(config, command_pid).await?, private_gate(&paths, gate))
            }
        };
        let device_filter_error = tree.root.can_filter_devices().err().map(|it| it.to_string());
        Ok(Self { paths, mode, store, tree, gate, device_filter_error })
    }

    pub async fn replace_gate(&mut self, config: &Config) -> Result<()> {
        self.gate.stop();
        match self.mode {
            Mode::Standing => {
                (self.tree, self.gate) = standing(&self.paths, config, &mut self.store).await?
            }
            Mode::Private { gate, .. } => self.gate = private_gate(&self.paths, gate),
        }
        Ok(())
    }

    fn wants_gate(&self) -> bool {
        !matches!(self.mode, Mode::Private { gate: PrivateGate::Unneeded, .. })
    }

    pub async fn dismantle(&self) -> Result<()> {
        self.gate.stop();
        if self.gate.unavailable.is_none() {
            gate::detach(&self.paths.gate());
        }
        let deadline = host::now() + KILL_PATIENCE;
        loop {
            match self.tree.dismantle() {
                Err(_) if host::now() < deadline => tokio::time::sleep(RECHECK).await,
                outcome => return outcome.context("cannot remove the private agent's cgroups"),
            }
        }
    }
}

/// Ends the gate of a standing agent that has stopped, and removes what the two left behind.
/// False if builds are still running: a caretaker sees them to their end, and their records stay.
pub async fn retire(paths: &Paths) -> Result<bool> {
    let store = Store::take_from_caretaker(paths, true).await?;
    remove_lasting_copy();
    Gate::rejoin(&paths.gate_socket(), &paths.gate()).inspect(Gate::dismiss);
    // The gate starts a caretaker as it leaves.
    Helper::Caretaker { directory: &paths.directory }.kill_all();
    gate::detach(&paths.gate());
    let tree = store.host().tree.clone().unwrap_or_default();
    end_stand_ins(paths);
    if tree.build_cgroups().iter().any(|(_, build)| build.is_populated()) {
        let _ = std::fs::remove_file(paths.socket());
        drop(store);
        let mut caretaker = Helper::Caretaker { directory: &paths.directory }.command();
        // In the caller's cgroup it would end with the caller's session or unit.
        let started = caretaker.stderr(Stdio::null()).spawn();
        let started = started.context("cannot let the waiting builds go on")?;
        let _ = Process::open(started.id()).and_then(|process| tree.lodge(&process));
        return Ok(false);
    }
    // systemd removes most of it too, as soon as the scope is empty.
    let _ = tree.root.remove();
    std::fs::remove_dir_all(&paths.directory)?;
    Ok(true)
}

/// Under systemd the subtree is a scope apart from the agent's unit, since stopping a unit kills
/// what is in it. The gate lives there, which keeps the scope alive while there is no build.
async fn standing(paths: &Paths, config: &Config, store: &mut Store) -> Result<(Tree, Gate)> {
    let (tree, gate) = match rejoin(paths, store) {
        Some(both) => both,
        None => start_gate(paths, config, store).await?,
    };
    if gate.unavailable.is_none() && store.host().remounting {
        guix_daemons::connect(paths, &tree, store);
    } else if gate.unavailable.is_some() && config.when_stopped == WhenStopped::Open {
        guix_daemons::disconnect(&tree, store);
    }
    Ok((tree, gate))
}

fn rejoin(paths: &Paths, store: &Store) -> Option<(Tree, Gate)> {
    let gate = Gate::rejoin(&paths.gate_socket(), &paths.gate())?;
    let is_busy = store.has_records() || gate.had_rings();
    match store.host().tree.clone().filter(Tree::is_whole) {
        // After an upgrade the gate is replaced too, but only when that disturbs no build.
        Some(tree) if is_busy || !gate.runs_another_program() => {
            return Some((tree, gate));
        }
        Some(_) => gate.stop(),
        None => gate.dismiss(),
    }
    None
}

async fn start_gate(paths: &Paths, config: &Config, store: &mut Store) -> Result<(Tree, Gate)> {
    let (socket, mount_point) = (paths.gate_socket(), paths.gate());
    let gate = Gate::spawn(&socket, &mount_point, false).context("cannot start the gate")?;
    let lodged = lodge(paths, config, store.host().tree.clone(), &gate.process).await;
    // A dead mount would fail every sandbox until an agent does start.
    if lodged.is_err() && !gate::is_served(&mount_point) {
        gate::detach(&mount_point);
    }
    let tree = lodged.context("cannot set up the builds' cgroups")?;
    store.update_host(|host| (host.tree, host.remounting) = (Some(tree.clone()), true));
    Ok((tree, gate.mount().context("cannot start the gate")?))
}

/// Puts a new gate in the stored subtree if that is still good, or else in a new one.
async fn lodge(paths: &Paths, config: &Config, old: Option<Tree>, gate: &Process) -> Result<Tree> {
    let in_scope = config.cgroup.is_none() && host::runs_systemd();
    if let Some(tree) = old {
        let is_good = tree.is_whole() && is_lasting(&tree, paths, in_scope).await;
        if is_good && tree.lodge(gate).is_ok() {
            return Ok(tree);
        }
        anyhow::ensure!(gate.is_alive(), "the gate has died");
    }
    // A stand-in would keep the old scope alive, and its name taken.
    if in_scope {
        end_stand_ins(paths);
    }
    standing_tree(config, gate, in_scope).await
}

async fn is_lasting(tree: &Tree, paths: &Paths, in_scope: bool) -> bool {
    // A gate that is still dying would make a scope look alive that is about to end.
    let is_dying = || tree.supervisor().is_populated() && !gate::is_served(&paths.gate());
    let deadline = host::now() + DYING_PATIENCE;
    while in_scope && is_dying() && host::now() < deadline {
        tokio::time::sleep(RECHECK).await;
    }
    tree.root.is_populated() && (!in_scope || is_scope_active(BUILDS_SCOPE).await)
}

fn end_stand_ins(paths: &Paths) {
    Helper::StandIn { socket: &paths.gate_socket() }.kill_all();
}

async fn standing_tree(config: &Config, gate: &Process, in_scope: bool) -> Result<Tree> {
    let agent = Process::open(std::process::id())?;
    let own = Cgroup::of_process(agent.pid())?;
    if in_scope {
        match (Scope { name: BUILDS_SCOPE, slice: own.slice() }).start(&[gate]).await {
            Ok(scope) => return Ok(Tree::establish(scope.writable(), SUBTREE, &[gate])?),
            Err(error) if host::is_root() => return Err(error),
            Err(error) => warn!("no delegated scope: {error:#}"),
        }
    }
    if let Some(given) = configured_cgroup(config, &own)? {
        return Ok(Tree::establish(given, SUBTREE, &[gate])?);
    }
    let own = own.writable();
    let residents: &[&Process] = if own.must_be_vacated() { &[gate, &agent] } else { &[gate] };
    Ok(Tree::establish(own, SUBTREE, residents)?)
}

fn configured_cgroup(config: &Config, own: &Cgroup) -> Result<Option<Cgroup>> {
    let Some(name) = &config.cgroup else { return Ok(None) };
    let given = own.at(name).writable();
    anyhow::ensure!(
        given.is_usable(),
        "the configured cgroup {} does not exist, or is not writable; create it, or give \"/\"",
        name.display()
    );
    Ok(Some(given))
}

/// Beneath the agent's own cgroup where that can have limited children, so that the limits around
/// it go on holding. Otherwise in a scope of its own.
async fn private_tree(config: &Config, command_pid: u32) -> Result<Tree> {
    let (agent, command) = (Process::open(std::process::id())?, Process::open(command_pid)?);
    let both = [&agent, &command];
    let name = format!("{PRIVATE_PREFIX}{}", agent.pid());
    let around = Cgroup::of_process(agent.pid())?;
    if let Some(given) = configured_cgroup(config, &around)? {
        return Ok(Tree::establish(given, &name, &[])?);
    }
    let mut given = around.clone().writable();
    let is_shared = |cgroup: &Cgroup| {
        cgroup.must_be_vacated()
            && cgroup.members().iter().any(|pid| ![agent.pid(), command_pid].contains(pid))
    };
    let is_systemds = given.must_be_vacated() && !given.is_delegated();
    if host::runs_systemd() && (!given.is_usable() || is_systemds || is_shared(&given)) {
        match (Scope { name: &format!("{name}.scope"), slice: around.slice() }).start(&both).await {
            Ok(scope) => given = scope.writable(),
            Err(error) => warn!("no delegated scope: {error:#}"),
        }
    }
    remove_abandoned_trees(&given);
    let residents: &[&Process] =
        if given.must_be_vacated() && !is_shared(&given) { &both } else { &[] };
    Tree::establish(given, &name, residents).context("cannot set up the builds' cgroups")
}

/// Removes the subtrees of private agents that were killed before they could clean up.
fn remove_abandoned_trees(given: &Cgroup) {
    for (name, tree) in given.children() {
        let owner: Option<u32> = name.strip_prefix(PRIVATE_PREFIX).and_then(|pid| pid.parse().ok());
        if owner.is_some_and(|pid| Process::open(pid).is_err()) && !tree.is_populated() {
            let _ = tree.remove();
        }
    }
}

fn private_gate(paths: &Paths, gate: PrivateGate) -> Gate {
    let without = |why: &str| Gate::without_server(&paths.gate(), why);
    match gate {
        PrivateGate::Wanted => Gate::spawn(&paths.gate_socket(), &paths.gate(), true)
            .and_then(|gate| gate.mount())
            .unwrap_or_else(|error| without(&error.to_string())),
        PrivateGate::Impossible | PrivateGate::Unneeded => without("mounting it takes root"),
    }
}
