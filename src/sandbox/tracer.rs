//! Stopping a sandbox between its `exec` and the builder's first instruction.
//!
//! It cannot wait at the doorbell: the daemon's worker is blocked until the sandbox is ready, so
//! it would stop draining the logs of the very builds that this one waits for. At the `exec` the
//! worker is free again. Each sandbox gets a thread, since a tracee obeys only one.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, mpsc};

use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use procfs::process::StatFlags;

use crate::host::Process;
use crate::host::traced::{self, Stop};

const STACK_BYTES: usize = 256 << 10;

/// The moments at which the caller can act on the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// It is traced, and still at the doorbell.
    BeforeSetUp,
    DuringSetUp,
    /// It is stopped before the builder's first instruction. A builtin builder exits with no `exec`.
    AtExec,
    /// Instead of all those: the builder runs already, as when an agent died while tracing it.
    TooLate,
}

/// Returns once the `exec` can no longer be missed. When tracing ends, `done` is told whether it
/// stopped the process before its builder began. It is not called if the process has exited.
pub fn trace_to_exec(
    process: Arc<Process>,
    act: impl Fn(Moment) -> io::Result<()> + Send + 'static,
    done: impl FnOnce(io::Result<bool>) + Send + 'static,
) -> io::Result<()> {
    let (report_start, started) = mpsc::channel::<io::Result<()>>();
    let trace = move || {
        let pid = traced::pid(process.pid());
        let seized = seize(&process, pid).and_then(|late| {
            act(if late { Moment::TooLate } else { Moment::BeforeSetUp }).map(|()| late)
        });
        let late = seized.as_ref().ok().copied();
        let _ = report_start.send(seized.map(drop));
        let Some(late) = late else { return };
        let in_time = |moment: Moment| if late { Ok(()) } else { act(moment) };
        match in_time(Moment::DuringSetUp).and_then(|()| stops_at_exec(pid, late)) {
            Ok(false) => {}
            Ok(true) => done(
                in_time(Moment::AtExec)
                    .and_then(|()| Ok(ptrace::detach(pid, None)?))
                    .map(|()| !late),
            ),
            Err(error) => done(Err(error)),
        }
    };
    std::thread::Builder::new().name("tracer".to_owned()).stack_size(STACK_BYTES).spawn(trace)?;
    started.recv().map_err(io::Error::other)?
}

/// True if the builder's `exec` is past already. Lix makes an earlier one, for the program that sets
/// the sandbox up.
fn seize(process: &Process, pid: Pid) -> io::Result<bool> {
    ptrace::seize(pid, Options::PTRACE_O_TRACEEXEC)?;
    let has_executed = process.stat()?.flags & StatFlags::PF_FORKNOEXEC.bits() == 0;
    let late = has_executed && !has_daemons_root(process);
    if late {
        ptrace::interrupt(pid)?;
    }
    Ok(late)
}

/// A sandbox that still has its daemon's root directory is being set up, since no builder can get
/// that root back.
fn has_daemons_root(sandbox: &Process) -> bool {
    let root = |it: &Process| it.proc_path("root").metadata().map(|it| (it.dev(), it.ino())).ok();
    sandbox
        .parent()
        .ok()
        .and_then(|daemon| root(&daemon))
        .is_some_and(|it| root(sandbox) == Some(it))
}

/// False if it exits first.
fn stops_at_exec(pid: Pid, late: bool) -> io::Result<bool> {
    loop {
        match traced::next_stop(pid, true)?.1 {
            Stop::Ended => return Ok(false),
            Stop::AtExec => return Ok(true),
            Stop::Interrupted if late => return Ok(true),
            other => traced::resume(pid, other, true),
        };
    }
}
