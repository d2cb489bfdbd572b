//! Taking tokens back from a busy client.
//!
//! When a job ends, make writes its token and reads it again microseconds later. A reader on
//! another core wakes too late nearly every time. So there is one thread on each core, at real-time
//! priority: the one on the client's own core runs before the client's `write` returns. The threads
//! sleep unless something is owed. Without the privilege for that priority they win only by chance.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::thread::{CpuSet, sched_setaffinity};
use tracing::warn;

use super::Tokens;
use crate::host::lock;

const STACK_BYTES: usize = 128 << 10;

type Debtors = Arc<Mutex<Vec<Weak<Tokens>>>>;

#[derive(Default)]
pub struct Collector {
    debtors: Debtors,
    /// One for each thread. They are started when they are first needed.
    wakers: Vec<Arc<OwnedFd>>,
}

impl Collector {
    /// Replaces the list of those that owe tokens.
    pub fn collect_from(&mut self, owing: Vec<Weak<Tokens>>, cores: &[u32]) {
        let mut debtors = lock(&self.debtors);
        if owing.is_empty() && debtors.is_empty() {
            return;
        }
        *debtors = owing;
        drop(debtors);
        if self.wakers.is_empty() {
            let warn = |error: &io::Error| warn!("cannot collect job tokens: {error}");
            let start = |core: &u32| start_thread(*core, self.debtors.clone()).inspect_err(warn);
            self.wakers = cores.iter().flat_map(start).collect();
        }
        for waker in &self.wakers {
            let _ = rustix::io::write(waker, &1u64.to_ne_bytes());
        }
    }
}

fn start_thread(core: u32, debtors: Debtors) -> io::Result<Arc<OwnedFd>> {
    let waker = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let woken = waker.clone();
    let thread = std::thread::Builder::new().name("tokens".to_owned()).stack_size(STACK_BYTES);
    thread.spawn(move || collect_on(core, &debtors, &woken)).map(|_| waker)
}

fn collect_on(core: u32, debtors: &Debtors, woken: &OwnedFd) {
    run_first_on(core);
    loop {
        let mut owing: Vec<Arc<Tokens>> = lock(debtors).iter().filter_map(Weak::upgrade).collect();
        owing.retain(|tokens| tokens.is_owed());
        let files = owing.iter().map(|tokens| tokens.fifo.as_fd()).chain([woken.as_fd()]);
        let mut watched =
            Vec::from_iter(files.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        if poll(&mut watched, None).is_err_and(|error| error != rustix::io::Errno::INTR) {
            return;
        }
        owing.iter().for_each(|tokens| tokens.settle());
        let _ = rustix::io::read(woken, &mut [0u8; 8]);
    }
}

#[allow(unsafe_code)]
fn run_first_on(core: u32) {
    let mut only = CpuSet::new();
    only.set(core as usize);
    let _ = sched_setaffinity(None, &only);
    // SAFETY: the structure is plain integers, and the call only reads it.
    unsafe {
        let mut lowest: libc::sched_param = std::mem::zeroed();
        lowest.sched_priority = 1;
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &raw const lowest);
    }
}
