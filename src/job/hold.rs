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

#[derive(Default)]
pub struct Hold {
    /// Each thread, and how it has stopped, once it has.
    stops: BTreeMap<u32, Option<Stop>>,
    /// What a rewind has left to be done before the job can go on.
    pub(super) at_next_stop: Option<Box<dyn FnOnce(Stop)>>,
}

impl Hold {
    /// Whatever has been seized must be released, even if this fails.
    pub fn seize(&mut self, process: &Process) -> io::Result<()> {
        // A plain SIGTRAP would kill the job, if we died while it was stopped at a system call.
        let options = Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD;
        for thread in in_rounds(ROUNDS, || process.threads()).flatten() {
            process.ensure_alive()?;
            match ptrace::seize(pid(thread), options) {
                Err(Errno::ESRCH) => continue,
                outcome => outcome?,
            }
            self.stops.insert(thread, None);
            let _ = ptrace::interrupt(pid(thread));
        }
        Ok(())
    }

    pub fn threads(&self) -> impl Iterator<Item = u32> {
        self.stops.keys().copied()
    }

    /// With no `stop`, the thread is on its way to one.
    pub fn note(&mut self, thread: u32, stop: Option<Stop>) {
        if let Some(stop) = stop {
            self.at_next_stop.take().into_iter().for_each(|finish| finish(stop));
        }
        match stop {
            Some(Stop::Ended) => self.stops.remove(&thread),
            _ => self.stops.insert(thread, stop),
        };
    }

    pub fn has_stopped(&self) -> bool {
        self.stops.values().all(Option::is_some)
    }

    pub fn has_caught_signal(&self) -> bool {
        self.stops.values().flatten().any(|stop| stop.signal() != 0)
    }

    /// False while a thread is still on its way to stopping, and so cannot be let go.
    pub fn release(&mut self) -> bool {
        let detach = |thread: u32, stop: Stop| traced::resume(pid(thread), stop, false);
        self.stops.retain(|thread, stop| stop.is_none_or(|stop| !detach(*thread, stop)));
        self.stops.is_empty()
    }
}

/// A traced thread that has ended is hidden from its parent until this has reported it.
pub fn collect_stops() -> impl Iterator<Item = (u32, Stop)> {
    let stops = std::iter::from_fn(|| traced::next_stop(ANY_THREAD, false).ok());
    stops.map(|(thread, stop)| (thread.as_raw().unsigned_abs(), stop))
}
