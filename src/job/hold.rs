//! Holding a process by tracing it.
//!
//! Its parent sees no stop, as it would with a signal. If we die, the kernel lets it go on. We trace
//! it only while it is held, since a process can have one tracer, and its build may want to be that.
//! A tracee obeys only the thread that seized it, so all of this is for one thread.

use std::collections::BTreeMap;
use std::io;

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use crate::host::Process;

/// Threads that start while the others are seized are caught by the next round.
const ROUNDS: usize = 8;

/// By thread: once it has stopped, the signal that it was about to get, or 0.
#[derive(Default)]
pub struct Hold(BTreeMap<u32, Option<i32>>);

/// What has become of one traced thread.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum Stop {
    Awaited,
    Stopped { signal: i32 },
    Ended,
}

impl Hold {
    /// Whatever has been seized must be released, even if this fails.
    pub fn seize(&mut self, process: &Process) -> io::Result<()> {
        for _ in 0..ROUNDS {
            let mut fresh: Vec<u32> = process.threads();
            fresh.retain(|thread| !self.0.contains_key(thread));
            if fresh.is_empty() {
                break;
            }
            for thread in fresh {
                process.ensure_alive()?;
                match ptrace::seize(
                    pid(thread),
                    Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD,
                ) {
                    Err(Errno::ESRCH) => continue,
                    outcome => outcome?,
                }
                self.0.insert(thread, None);
                let _ = ptrace::interrupt(pid(thread));
            }
        }
        Ok(())
    }

    pub fn threads(&self) -> impl Iterator<Item = u32> {
        self.0.keys().copied()
    }

    pub fn note(&mut self, thread: u32, stop: Stop) {
        match stop {
            Stop::Awaited => drop(self.0.insert(thread, None)),
            Stop::Stopped { signal } => drop(self.0.insert(thread, Some(signal))),
            Stop::Ended => drop(self.0.remove(&thread)),
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.0.values().all(Option::is_some)
    }

    pub fn has_caught_signal(&self) -> bool {
        self.0.values().flatten().any(|signal| *signal != 0)
    }

    /// False while a thread is still on its way to stopping, and so cannot be let go.
    #[allow(unsafe_code)]
    pub fn release(&mut self) -> bool {
        self.0.retain(|thread, signal| {
            let Some(signal) = signal.map(libc::c_long::from) else { return true };
            let no_address = std::ptr::null_mut::<libc::c_void>();
            // SAFETY: this request reads no memory; its last argument is a signal number. It fails
            // only for a thread that is being killed, which `collect_stops` will report.
            unsafe {
                libc::ptrace(libc::PTRACE_DETACH, pid(*thread).as_raw(), no_address, signal) < 0
            }
        });
        self.0.is_empty()
    }
}

/// A traced thread that has ended is hidden from its parent until this has reported it.
pub fn collect_stops() -> impl Iterator<Item = (u32, Stop)> {
    std::iter::from_fn(|| {
        let (thread, status) = wait(-1)?;
        let signal = if status >> 16 == 0 { libc::WSTOPSIG(status) } else { 0 };
        Some((
            thread,
            if libc::WIFSTOPPED(status) { Stop::Stopped { signal } } else { Stop::Ended },
        ))
    })
}

/// The thread and its raw status, since nix cannot name the real-time signals.
#[allow(unsafe_code)]
pub(super) fn wait(thread: i32) -> Option<(u32, i32)> {
    let (mut status, flags) = (0, libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD);
    // SAFETY: `status` is a valid place for the one integer that the call writes.
    let found = unsafe { libc::waitpid(thread, &raw mut status, flags) };
    (found > 0).then_some((found.unsigned_abs(), status))
}

pub(super) fn pid(thread: u32) -> Pid {
    Pid::from_raw(thread as i32)
}
