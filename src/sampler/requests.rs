//! Reading what a new sandbox or a client's process is, and what it asks for.

use std::io;
use std::iter::successors;
use std::os::fd::{AsFd, OwnedFd};

use governor::{Caller, ClientProcess, Declaration, Denial, Origin};
use tracing::warn;

use super::daemon_limits;
use crate::cgroup::Tree;
use crate::host::{self, Process};
use crate::sandbox::{self, Requester, is_first_of_its_namespace};
use crate::state::Ids;

/// For the process that rang the doorbell. Nothing, if it is to be left as it is.
pub fn arrival(
    pid: u32,
    daemon_users: &[String],
    tree: &Tree,
    ids: &Ids,
    limits: &mut daemon_limits::Reader,
) -> io::Result<Option<(Origin, Process)>> {
    let is_new = tree.build_of(pid).is_none();
    let Some(process) = Process::open(pid).ok().filter(|_| is_new) else { return Ok(None) };
    let Some(origin) = sandbox::examine(&process, || host::uids_of(daemon_users))? else {
        return Ok(None);
    };
    let cgroup_owner = origin.cgroup_owner.filter(|_| tree.root.has_unified());
    let daemon_limits = limits.of_sandbox(&process, tree)?;
    // A `uid-range` build must move now, and could not go back to its daemon's cgroup later.
    if let Some(obstacle) = cgroup_owner.and(daemon_limits.obstacle.as_ref()) {
        warn!("{} is not governed: it is a `uid-range` build, and {obstacle}", origin.name);
        return Ok(None);
    }
    Ok(Some((Origin { id: ids.next(), daemon_limits, cgroup_owner, ..origin }, process)))
}

/// For a sandbox that has stopped at its `exec`.
pub fn declaration(sandbox: &Process, tree: &Tree) -> anyhow::Result<Declaration> {
    let (Requester { uid, client, is_recursive }, declared) =
        (Requester::of(sandbox), sandbox::read_declaration(sandbox)?);
    let parent = client.as_ref().and_then(|client| tree.build_of(client.pid()));
    // If the outer sandbox runs in its daemon's cgroup, it is found among the client's ancestors
    // instead.
    let outside = client.as_ref().filter(|_| is_recursive && parent.is_none()).and_then(|client| {
        let mut ancestors = successors(client.parent().ok(), |child| child.parent().ok());
        ancestors.find(|it| is_first_of_its_namespace(it.pid()))?.identity().ok()
    });
    let is_same_client = client.is_some_and(|client| client.is_alive());
    Ok(Declaration {
        user: uid,
        parent: parent.filter(|_| is_same_client),
        parent_sandbox: outside.filter(|_| is_same_client),
        is_recursive,
        workplace: sandbox::workplace_of(sandbox),
        ..declared
    })
}

pub(super) fn client_process(
    caller: &Caller,
    pidfd: &OwnedFd,
    tree: &Tree,
) -> Result<ClientProcess, Denial> {
    let process = Process::from_pidfd(pidfd.as_fd())
        .map_err(|error| Denial::Invalid(format!("the option `pidfd` is wrong: {error}")))?;
    let status = process.status()?;
    if caller.uid != 0 && [status.ruid, status.euid, status.suid] != [caller.uid; 3] {
        return Err(Denial::Forbidden("the option `pidfd` names another user's process".into()));
    }
    if [1, std::process::id()].contains(&process.pid()) {
        return Err(Denial::Invalid("the option `pidfd` names init or the agent itself".into()));
    }
    let parent = tree.build_of(process.pid());
    let limits = parent.is_none().then(|| daemon_limits::of_command(&process, tree)).transpose()?;
    Ok(ClientProcess {
        identity: process.identity()?,
        parent,
        daemon_limits: limits.unwrap_or_default(),
    })
}
