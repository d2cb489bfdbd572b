//! The one place that freezes and thaws builds.
//!
//! A running build is frozen when its target says so. A sandbox is frozen from its `exec` until it
//! is admitted, and thaws by leaving the lobby.

use std::io;
use std::sync::Arc;

use governor::{Location, Record};

use crate::cgroup::{Cgroup, Tree, builds_in};
use crate::host::Process;
use crate::sandbox::{Moment, trace_to_exec};

/// The part of a `uid-range` build's cgroup that is its own. The limits are on the level above.
const DELEGATED: &str = "delegated";

/// Freezes or thaws the cgroup, unless `done` shows that this was the last thing done to it.
pub fn follow(cgroup: &Cgroup, done: &mut Option<bool>, is_frozen: bool) -> io::Result<()> {
    if *done != Some(is_frozen) {
        cgroup.set_frozen(is_frozen)?;
        *done = Some(is_frozen);
    }
    Ok(())
}

/// Returns once the `exec` can no longer be missed. The sandbox is frozen when `done` is called,
/// with whether that was before its builder began.
pub fn freeze_at_exec(
    record: &Record,
    process: Arc<Process>,
    tree: &Tree,
    done: impl FnOnce(io::Result<bool>) + Send + 'static,
) -> io::Result<()> {
    let (cgroup, limits) = (tree.cgroup_of(record), &record.origin.daemon_limits);
    if !cgroup.is_usable() {
        return Err(io::Error::other("there is no cgroup to freeze it in"));
    }
    let (home, time_to_move) = match record.origin.cgroup_owner {
        // A `uid-range` sandbox is about to make its present cgroup the root of its cgroup
        // namespace, so it must move first.
        Some((uid, gid)) => {
            tree.make_copies(Location::Own, &limits.cgroups)?;
            let home = cgroup.child(DELEGATED);
            cgroup.create()?;
            home.create()?;
            cgroup.limit_nesting()?;
            home.delegate_to(uid, gid)?;
            (home, Moment::BeforeSetUp)
        }
        // A builtin builder makes no `exec`, so it never moves, and keeps its daemon's limits.
        None if limits.is_restricted => (cgroup.clone(), Moment::AtExec),
        // A move takes the kernel a while, so it is made while the sandbox sets itself up.
        None => (cgroup.clone(), Moment::DuringSetUp),
    };
    cgroup.create()?;
    let traced = process.clone();
    let act = move |moment: Moment| {
        if moment == time_to_move {
            home.attach(&process)?;
        }
        match moment {
            Moment::BeforeSetUp => Ok(()),
            // It may have been frozen while there was no agent.
            Moment::DuringSetUp => cgroup.set_frozen(false),
            Moment::AtExec => cgroup.set_frozen(true),
            Moment::TooLate => take_back(&process, &cgroup, &home),
        }
    };
    trace_to_exec(traced, act, done)
}

/// For a sandbox that should be waiting, and may have been let run while there was no agent.
/// `home` is `cgroup`, or is beneath it.
pub fn take_back(sandbox: &Process, cgroup: &Cgroup, home: &Cgroup) -> io::Result<()> {
    cgroup.set_frozen(true)?;
    home.attach_family(sandbox)?;
    // A stop signal reaches only those that are inside when it is sent.
    cgroup.set_frozen(true)
}

/// Lets an admitted sandbox run where its record says.
pub fn start(record: &Record, sandbox: Option<&Process>, tree: &Tree) -> io::Result<()> {
    let (cgroup, lobby) = (tree.cgroup_of(record), tree.lobby_of(record.origin.id));
    match sandbox.filter(|_| record.location() == Some(Location::Daemon)) {
        Some(sandbox) => return_to_daemon(sandbox, &lobby)?,
        None if cgroup.is_usable() => cgroup.take_all_from(&lobby)?,
        None => {}
    }
    lobby.remove().or(Ok(()))
}

/// Takes the first process of a frozen build out to `lobby`, where it is thawed, and kills the rest.
pub fn leave_alone(
    sandbox: &Process,
    home: &Cgroup,
    lobby: &Cgroup,
    tree: &Tree,
) -> io::Result<()> {
    lobby.create()?;
    // The lobby is in one hierarchy only, and it must leave `home` in all.
    if home.branches.len() > 1 {
        tree.lodge(sandbox)?;
    }
    lobby.attach(sandbox).map(|()| home.kill())
}

/// For a sandbox that has been restarted.
pub fn freeze_again(lobby: &Cgroup) -> io::Result<()> {
    lobby.set_frozen(true)
}

/// Lifts the tripwire, and every kill limit.
pub fn lift_relief(tree: &Tree) {
    let _ = tree.pool().set_tripwire(None);
    for (_, build) in builds_in(tree.pool()) {
        let _ = build.limit_memory(None);
        // The agent of state format 1 froze single processes in this child, and its builds may
        // still be running.
        let _ = build.child("benched").set_frozen(false);
    }
}

/// Lets what is frozen in `lobby` run in `home`.
pub fn release(lobby: &Cgroup, home: &Cgroup) -> io::Result<()> {
    // On pure v1 they are held by a stop signal, which the move would not undo.
    if !lobby.has_unified() {
        lobby.set_frozen(false)?;
    }
    home.take_all_from(lobby)
}

pub fn return_to_daemon(sandbox: &Process, lobby: &Cgroup) -> io::Result<()> {
    if !lobby.is_populated() {
        return Ok(());
    }
    match sandbox.parent()?.pid() {
        1 => Err(io::Error::other("its daemon has gone")),
        worker => release(lobby, &Cgroup::of_process(worker)?),
    }
}

/// For a build that no governor looks after.
pub fn let_go(cgroup: &Cgroup) -> io::Result<()> {
    cgroup.set_frozen(false)
}

/// For a sandbox that is being traced. It would run on unchecked once the agent is gone, so it is
/// frozen until the next agent comes.
pub fn freeze_for_next_agent(cgroup: &Cgroup) {
    let _ = cgroup.set_frozen(true);
}
