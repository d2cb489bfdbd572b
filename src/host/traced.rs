//! Waiting for a traced thread, and letting it go on. nix's own calls for these cannot name the
//! real-time signals that C libraries use.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::unistd::Pid;
use procfs::process::{MMapPath, MemoryMaps};

use super::Process;

pub const ANY_THREAD: Pid = Pid::from_raw(-1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    Ended,
    AtExec,
    AtSystemCall,
    BeforeSignal(i32),
    Interrupted,
}

impl Stop {
    /// The signal that it must get when it goes on, or 0.
    pub fn signal(self) -> i32 {
        if let Self::BeforeSignal(signal) = self { signal } else { 0 }
    }
}

pub fn pid(thread: u32) -> Pid {
    Pid::from_raw(thread as i32)
}

/// Only among the calling thread's own tracees. It fails with `EAGAIN` if it must not wait, and none
/// has stopped.
#[allow(unsafe_code)]
pub fn next_stop(thread: Pid, may_wait: bool) -> nix::Result<(Pid, Stop)> {
    let flags = libc::__WALL | libc::__WNOTHREAD | if may_wait { 0 } else { libc::WNOHANG };
    let mut status: libc::c_int = 0;
    let found = loop {
        // SAFETY: `status` is a valid place for the one integer that the call writes.
        match Errno::result(unsafe { libc::waitpid(thread.as_raw(), &raw mut status, flags) }) {
            Err(Errno::EINTR) => {}
            Ok(0) => return Err(Errno::EAGAIN),
            found => break Pid::from_raw(found?),
        }
    };
    let stop = match (status >> 16, libc::WSTOPSIG(status)) {
        _ if !libc::WIFSTOPPED(status) => Stop::Ended,
        (libc::PTRACE_EVENT_EXEC, _) => Stop::AtExec,
        (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::AtSystemCall,
        (0, signal) => Stop::BeforeSignal(signal),
        _ => Stop::Interrupted,
    };
    Ok((found, stop))
}

/// False only for a thread that is being killed, which `next_stop` will report.
#[allow(unsafe_code)]
pub fn resume(thread: Pid, stop: Stop, stays_traced: bool) -> bool {
    let request = if stays_traced { libc::PTRACE_CONT } else { libc::PTRACE_DETACH };
    let (no_address, signal) = (std::ptr::null::<u8>(), libc::c_long::from(stop.signal()));
    // SAFETY: these requests read no memory; their last argument is a signal number.
    unsafe { libc::ptrace(request, thread.as_raw(), no_address, signal) == 0 }
}

/// The address and the first code of the vDSO, where every process has a system call instruction.
pub fn vdso(process: &Process, memory: &File) -> io::Result<(u64, Vec<u8>)> {
    let mut maps = process.parse::<MemoryMaps>("maps")?.into_iter();
    let vdso = maps.find(|map| map.pathname == MMapPath::Vdso);
    let (start, _) = vdso.ok_or_else(|| io::Error::other("it has no vDSO"))?.address;
    let mut code: Vec<u8> = vec![0; 8192];
    memory.read_at(&mut code, start).map(|_| (start, code))
}
