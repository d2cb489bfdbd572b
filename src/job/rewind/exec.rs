//! Making a stopped x86-64 process call `execve` with the words that it was started with.
//!
//! Those are still on its stack, where the kernel put them. No code is changed, and one change of
//! registers commits it. So if we die at any point, the job either goes on or begins again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use libc::user_regs_struct as Registers;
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
    execute(job, hold, next_stop)
}

/// Returns the registers that it had.
fn aim_at_exec(job: &Process) -> io::Result<Registers> {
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
    let call = Registers {
        rip: vdso + memchr::memmem::find(&code, &SYSCALL).ok_or(io::ErrorKind::NotFound)? as u64,
        rax: libc::SYS_execve as u64,
        // Or the kernel would restart the call that we interrupted.
        orig_rax: u64::MAX,
        rdi: path_of_program(job)?,
        rsi: place,
        rdx: place + arguments.len() as u64,
        ..before
    };
    Ok(ptrace::setregs(thread, call).map(|()| before)?)
}

/// It stops on its way into the call, and then in the new program, or on its way out.
fn execute(job: &Process, hold: &mut Hold, wait: impl Fn(Pid) -> Option<Stop>) -> io::Result<()> {
    let (thread, before) = (pid(job.pid()), aim_at_exec(job)?);
    for wanted in [Stop::AtSystemCall, Stop::AtExec] {
        ptrace::syscall(thread, None)?;
        // Any other stop calls it off, even one that comes after we have given up waiting.
        let undo = move |stop: Stop| _ = (stop != wanted).then(|| ptrace::setregs(thread, before));
        hold.at_next_stop = Some(Box::new(undo));
        // One that has been frozen meanwhile never gets there, but can be stopped where it is.
        let interrupt = || ptrace::interrupt(thread).ok().and_then(|()| wait(thread));
        let stop = wait(thread).or_else(interrupt);
        hold.note(job.pid(), stop);
        require(stop == Some(wanted), "it could not execute its program again")?;
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_job_goes_on_however_late_its_exec_fails() {
        for stops_seen in 1..=2 {
            let directory = tempfile::tempdir().unwrap();
            let program = directory.path().join("sh");
            std::os::unix::fs::symlink("/bin/sh", &program).unwrap();
            let mut command = Command::new(&program);
            command.args(["-c", "echo; read code; exit $code"]);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            let (job, mut hold) = (Process::open(child.id()).unwrap(), Hold::default());
            let wait = || Some(traced::next_stop(pid(job.pid()), true).unwrap().1);
            hold.seize(&job).unwrap();
            hold.note(job.pid(), wait());
            std::fs::remove_file(&program).unwrap();

            let looks = Cell::new(0);
            let look = |_| (looks.replace(looks.get() + 1) < stops_seen).then(wait).flatten();
            assert!(execute(&job, &mut hold, look).is_err());
            if !hold.has_stopped() {
                hold.note(job.pid(), wait());
            }
            assert!(hold.release());
            let _ = child.stdin.take().unwrap().write_all(b"7\n");
            assert_eq!(child.wait().unwrap().code(), Some(7), "{stops_seen} stops seen in time");
        }
    }
}
