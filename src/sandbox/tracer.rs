//! Freezing a sandbox between its `exec` and the builder's first instruction.
//!
//! It cannot wait at the doorbell: the daemon's worker is blocked until the sandbox is ready, so
//! it would stop draining the logs of the very builds that this one waits for. At the `exec` the
//! worker is free again. Each sandbox gets a thread, since a tracee obeys only one.

use std::io;
use std::sync::{Arc, mpsc};

use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use procfs::process::StatFlags;

use crate::cgroup::Cgroup;
use crate::host::Process;

const STACK_BYTES: usize = 256 << 10;

/// When the sandbox moves into its cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// It is about to take whichever cgroup it is in for the root of its namespace.
    BeforeSetUp,
    /// A move waits for the kernel, and this hides the wait.
    DuringSetUp,
    /// A builtin builder then never moves, and keeps its daemon's limits.
    AtExec,
}

/// Returns once the `exec` can no longer be missed. The process moves to `home`, and `frozen` is
/// the cgroup to freeze. `done` is not called for a builtin builder, which exits with no `exec`.
pub fn freeze_at_exec(
    process: Arc<Process>,
    home: Cgroup,
    frozen: Cgroup,
    when: Move,
    done: impl FnOnce(io::Result<()>) + Send + 'static,
) -> io::Result<()> {
    let (report_start, started) = mpsc::channel::<io::Result<()>>();
    std::thread::Builder::new().name("tracer".to_owned()).stack_size(STACK_BYTES).spawn(
        move || {
            let pid = Pid::from_raw(process.pid() as i32);
            let seized = seize(&process, pid).and_then(|late| {
                if late {
                    frozen.freeze().and_then(|()| home.attach_family(&process))?;
                } else if when == Move::BeforeSetUp {
                    home.attach(&process)?;
                }
                Ok(late)
            });
            let late = seized.as_ref().ok().copied();
            let _ = report_start.send(seized.map(drop));
            let Some(late) = late else { return };
            let let_it_set_up = || match when {
                _ if late => Ok(()),
                // Between two agents, a sandbox that is being set up is frozen.
                Move::BeforeSetUp | Move::AtExec => frozen.thaw(),
                Move::DuringSetUp => home.attach(&process).and_then(|()| frozen.thaw()),
            };
            match let_it_set_up().and_then(|()| wait_for_exec(pid, late)) {
                Ok(Outcome::Exited) => {}
                Ok(Outcome::Stopped) => {
                    let must_move = when == Move::AtExec && !late;
                    let moved = if must_move { home.attach(&process) } else { Ok(()) };
                    let held = moved.and_then(|()| frozen.freeze());
                    done(held.and_then(|()| Ok(ptrace::detach(pid, None)?)))
                }
                Err(error) => done(Err(error)),
            }
        },
    )?;
    started.recv().map_err(io::Error::other)?
}

/// True if the `exec` is past already, as when an earlier agent died while it was tracing.
fn seize(process: &Process, pid: Pid) -> io::Result<bool> {
    ptrace::seize(pid, Options::PTRACE_O_TRACEEXEC)?;
    let late = process.stat()?.flags & StatFlags::PF_FORKNOEXEC.bits() == 0;
    if late {
        ptrace::interrupt(pid)?;
    }
    Ok(late)
}

enum Outcome {
    Stopped,
    Exited,
}

/// On raw statuses, because nix cannot pass on the real-time signals that C libraries use.
#[allow(unsafe_code)]
fn wait_for_exec(pid: Pid, late: bool) -> io::Result<Outcome> {
    loop {
        let mut status: libc::c_int = 0;
        // SAFETY: `status` is a valid place for the one integer that the call writes.
        if unsafe { libc::waitpid(pid.as_raw(), &raw mut status, libc::__WALL) } < 0 {
            match io::Error::last_os_error() {
                error if error.kind() == io::ErrorKind::Interrupted => continue,
                error => return Err(error),
            }
        }
        if !libc::WIFSTOPPED(status) {
            return Ok(Outcome::Exited);
        }
        let signal: libc::c_long = match status >> 16 {
            libc::PTRACE_EVENT_EXEC => return Ok(Outcome::Stopped),
            0 => libc::WSTOPSIG(status).into(),
            _ if late => return Ok(Outcome::Stopped),
            _ => 0,
        };
        // SAFETY: this request reads no memory; its last argument is a signal number. It fails only
        // if the tracee was killed, which the next wait reports.
        unsafe {
            libc::ptrace(
                libc::PTRACE_CONT,
                pid.as_raw(),
                std::ptr::null_mut::<libc::c_void>(),
                signal,
            )
        };
    }
}
