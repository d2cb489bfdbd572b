//! Making a stopped x86-64 process call `execve` with the words that it was started with.
//!
//! Those are still on its stack, where the kernel put them. No code is changed, and one change of
//! registers commits it. So if we die at any point, the job either goes on or begins again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::sys::ptrace;
use nix::unistd::Pid;

use super::require;
use crate::host::Process;
use crate::host::traced::{self, Stop, pid};
use crate::job::Hold;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const CODE_OF_64_BITS: u64 = 0x33;
/// A function may use this much below the stack pointer.
const RED_ZONE: u64 = 128;
/// How often the pause between two looks for a stop doubles. The pauses come to 1.6 s in all.
const DOUBLINGS: u32 = 15;
const WORD: usize = 8;

pub(super) fn begin_again(job: &Process, hold: &mut Hold) -> io::Result<()> {
    let (thread, stat) = (pid(job.pid()), job.stat()?);
    let before = ptrace::getregs(thread)?;
    require(before.cs == CODE_OF_64_BITS, "it is not a 64-bit program")?;
    let memory = File::options().read(true).write(true).open(job.proc_path("mem"))?;
    // The program may have reordered its own arrays, so these are new ones.
    let arguments = pointers(stat.arg_start, &job.read("cmdline")?)?;
    let arrays = [&arguments[..], &pointers(stat.env_start, &job.read("environ")?)?].concat();
    // The old arrays lie behind `argc` on the stack. They show whether the program has cut a word
    // in two, which would change the number of words.
    let mut old = vec![0u8; WORD + arrays.len()];
    memory.read_exact_at(&mut old, stat.startstack)?;
    let count = (arguments.len() / WORD - 1) as u64;
    let ends_alike = old.ends_with(&[0; WORD]) && !old.ends_with(&[0; 2 * WORD]);
    require(
        old.starts_with(&count.to_ne_bytes()) && ends_alike,
        "it has changed its command line",
    )?;
    let place = before.rsp.saturating_sub(RED_ZONE + arrays.len() as u64) / 16 * 16;
    memory.write_all_at(&arrays, place)?;
    let (vdso, code) = traced::vdso(job, &memory)?;
    let call = libc::user_regs_struct {
        rip: vdso + memchr::memmem::find(&code, &SYSCALL).ok_or(io::ErrorKind::NotFound)? as u64,
        rax: libc::SYS_execve as u64,
        // Or the kernel would restart the call that we interrupted.
        orig_rax: u64::MAX,
        rdi: path_of_program(job)?,
        rsi: place,
        rdx: place + arguments.len() as u64,
        ..before
    };
    ptrace::setregs(thread, call)?;
    // It stops on its way into the call, and then in the new program, or on its way out.
    for _ in 0..2 {
        ptrace::syscall(thread, None)?;
        // One that has been frozen meanwhile never gets there, but can be stopped where it is.
        let interrupt = || ptrace::interrupt(thread).ok().and_then(|()| next_stop(thread));
        let stop = next_stop(thread).or_else(interrupt);
        hold.note(job.pid(), stop);
        match stop.ok_or(io::ErrorKind::TimedOut)? {
            Stop::Ended => return Err(io::ErrorKind::NotFound.into()),
            Stop::AtExec => return Ok(()),
            Stop::AtSystemCall => {}
            Stop::BeforeSignal(_) | Stop::Interrupted => break,
        }
    }
    ptrace::setregs(thread, before)?;
    Err(io::Error::other("it could not execute its program again"))
}

/// Every other job waits for the holder's thread, so this soon gives up.
fn next_stop(thread: Pid) -> Option<Stop> {
    let pauses = (0..DOUBLINGS).map(|doubling| Duration::from_micros(50 << doubling));
    pauses.map(std::thread::sleep).find_map(|()| Some(traced::next_stop(thread, false).ok()?.1))
}

/// An array of pointers to the `words` that lie from `start` on, with a null at its end.
fn pointers(start: Option<u64>, words: &[u8]) -> io::Result<Vec<u8>> {
    let mut next = start.ok_or(io::ErrorKind::Unsupported)?;
    let address = |word: &[u8]| {
        next += word.len() as u64;
        next - word.len() as u64
    };
    Ok(words
        .split_inclusive(|byte| *byte == 0)
        .map(address)
        .chain([0])
        .flat_map(u64::to_ne_bytes)
        .collect())
}

/// The address of the name that it was executed by.
fn path_of_program(job: &Process) -> io::Result<u64> {
    let vector = job.read("auxv")?;
    let words =
        vector.chunks_exact(WORD).flat_map(|bytes| bytes.try_into().map(u64::from_ne_bytes));
    let words: Vec<u64> = words.collect();
    let entry = words.chunks_exact(2).find(|entry| entry[0] == libc::AT_EXECFN);
    Ok(entry.ok_or(io::ErrorKind::NotFound)?[1])
}
