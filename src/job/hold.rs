//! Holding a process by tracing it.
//!
//! Its parent sees no stop, as it would with a signal. If we die, the kernel lets it go on. We trace
//! it only while it is held, since a process can have one tracer, and its build may want to be that.
//! A tracee obeys only the thread that seized it, so all of this is for one thread.

use std::collections::BTreeMap;
use std::io;

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};

use crate::host::traced::{self, ANY_THREAD, Stop, pid};
use crate::host::{Process, in_rounds};

/// Threads that start while the others are seized are caught by the next round.
const ROUNDS: usize = 8;

/// Each thread, and how it has stopped, once it has.
#[derive(Default)]
pub struct Hold(BTreeMap<u32, Option<Stop>>);

impl Hold {
    /// Whatever has been seized must be released, even if this fails.
    pub fn seize(&mut self, process: &Process) -> io::Result<()> {
        // A plain SIGTRAP would kill the job, if we died while it was stopped at a system call.
        let stops = Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD;
        for thread in in_rounds(ROUNDS, || process.threads()).flatten() {
            process.ensure_alive()?;
            match ptrace::seize(pid(thread), stops) {
                Err(Errno::ESRCH) => continue,
                outcome => outcome?,
            }
            self.0.insert(thread, None);
            let _ = ptrace::interrupt(pid(thread));
        }
        Ok(())
    }

    pub fn threads(&self) -> impl Iterator<Item = u32> {
        self.0.keys().copied()
    }

    /// With no `stop`, the thread is on its way to one.
    pub fn note(&mut self, thread: u32, stop: Option<Stop>) {
        match stop {
            Some(Stop::Ended) => self.0.remove(&thread),
            _ => self.0.insert(thread, stop),
        };
    }

    pub fn has_stopped(&self) -> bool {
        self.0.values().all(Option::is_some)
    }

    pub fn has_caught_signal(&self) -> bool {
        self.0.values().flatten().any(|stop| stop.signal() != 0)
    }

    /// False while a thread is still on its way to stopping, and so cannot be let go.
    pub fn release(&mut self) -> bool {
        self.0
            .retain(|thread, stop| !stop.is_some_and(|it| traced::resume(pid(*thread), it, false)));
        self.0.is_empty()
    }
}

/// A traced thread that has ended is hidden from its parent until this has reported it.
pub fn collect_stops() -> impl Iterator<Item = (u32, Stop)> {
    let stops = std::iter::from_fn(|| traced::next_stop(ANY_THREAD, false).ok());
    stops.map(|(thread, stop)| (thread.as_raw().unsigned_abs(), stop))
}
