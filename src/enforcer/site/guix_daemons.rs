//! guix-daemon has a gate's node over its /dev/full, and every build fails on that of a dead gate.

use std::path::{Path, PathBuf};

use tracing::warn;

use crate::cgroup::Tree;
use crate::gate::FULL;
use crate::host::Process;
use crate::sandbox::{Bind, has_gate_mount, processes_with_gate_mount, rebind};
use crate::state::{Paths, Store};

const NODE: &str = "/dev/full";

/// Gives them the node of a new gate.
pub(super) fn connect(paths: &Paths, tree: &Tree, store: &mut Store) {
    let mut daemons = find_and_note(tree, store);
    daemons.retain(|daemon| !replace_node(daemon, paths.gate().join(FULL)));
    note(&daemons, store);
}

/// Gives them the real node back, until there is a gate again.
pub fn disconnect(tree: &Tree, store: &mut Store) {
    for daemon in find_and_note(tree, store).iter().filter(|daemon| has_gates_node(daemon)) {
        replace_node(daemon, NODE.into());
    }
}

/// Finds the daemons that are governed, and stores which they are. Between two gates they have no
/// mount of ours, so only the stored list shows that.
fn find_and_note(tree: &Tree, store: &mut Store) -> Vec<Process> {
    let mut daemons = processes_with_gate_mount(Path::new(NODE));
    daemons.retain(|process| tree.build_of(process.pid()).is_none());
    let noted = store.host().reconnecting.iter().copied().filter_map(Process::find);
    daemons.extend(noted.filter(|daemon| !has_gates_node(daemon)));
    note(&daemons, store);
    daemons
}

fn note(daemons: &[Process], store: &mut Store) {
    let identities = daemons.iter().filter_map(|daemon| daemon.identity().ok()).collect();
    store.update_host(|host| host.reconnecting = identities);
}

fn has_gates_node(daemon: &Process) -> bool {
    has_gate_mount(daemon, Path::new(NODE))
}

/// False if it failed.
fn replace_node(daemon: &Process, source: PathBuf) -> bool {
    let bind = Bind { source, target: NODE.into(), read_only: false };
    rebind(daemon, &bind)
        .inspect_err(|error| {
            warn!("cannot replace {NODE} of the guix-daemon with process {}: {error}", daemon.pid())
        })
        .is_ok()
}
