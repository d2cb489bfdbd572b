//! Making a sandbox's first process call the kernel for us.
//!
//! It is sent to an instruction in the kernel's own code, and stopped as soon as the call returns.
//! None of the builder's code runs, and no call can do more than the builder could.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use super::Start;
use super::calls::{self, *};
use crate::host::traced::{self, ANY_THREAD, Stop};
use crate::host::{Process, sockets};

const UNSUPPORTED: &str = "that is not possible on its architecture";
/// The personality that the daemons give to a 32-bit builder, and the bits that hold it.
const LINUX_32: (u64, u64) = (0x08, 0xff);
/// How many stops may come before a call is reached. A fault would be met again for ever.
const MOST_STOPS: usize = 4096;
const PAGE: usize = 4096;

pub(super) struct Tracee<'a> {
    process: &'a Process,
    pid: Pid,
    program: Program,
}

/// What changes with each `exec`.
struct Program {
    memory: File,
    is_32_bit: bool,
    call_instruction: u64,
}

impl Program {
    fn of(process: &Process) -> Result<Self> {
        let memory = File::options().read(true).write(true).open(process.proc_path("mem"))?;
        let (vdso, code) = traced::vdso(process, &memory)?;
        let is_32_bit = code[libc::EI_CLASS] == libc::ELFCLASS32;
        let instruction = calls::instruction(is_32_bit).context(UNSUPPORTED)?;
        let offset = memchr::memmem::find(&code, instruction);
        let offset = offset.context("its vDSO has changed")?;
        Ok(Self { memory, is_32_bit, call_instruction: vdso + offset as u64 })
    }

    fn words(&self, words: &[u64]) -> Vec<u8> {
        let size: usize = if self.is_32_bit { 4 } else { 8 };
        words.iter().flat_map(|word| word.to_le_bytes().into_iter().take(size)).collect()
    }
}

pub(super) fn check_architecture(start: &Start) -> Result<()> {
    calls::instruction(start.personality & LINUX_32.1 == LINUX_32.0).map(drop).context(UNSUPPORTED)
}

impl<'a> Tracee<'a> {
    /// Unless this fails, the process dies with the calling thread.
    pub fn seize(process: &'a Process) -> Result<Self> {
        let (pid, program) = (traced::pid(process.pid()), Program::of(process)?);
        for thread in process.threads().into_iter().filter(|thread| *thread != process.pid()) {
            let thread = traced::pid(thread);
            match ptrace::seize(thread, Options::empty()).and_then(|()| ptrace::interrupt(thread)) {
                Err(Errno::ESRCH) => {}
                outcome => outcome?,
            }
        }
        process.ensure_alive()?;
        let stops = Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD;
        ptrace::seize(pid, stops | Options::PTRACE_O_EXITKILL)?;
        let _ = ptrace::interrupt(pid);
        Ok(Self { process, pid, program })
    }

    pub fn wait_until_stopped(&mut self) -> Result<()> {
        if self.next_stop()? == Stop::AtExec {
            self.run_to_system_call()?;
        }
        self.program = Program::of(self.process)?;
        // A fast timer could otherwise interrupt it so often that it never reached a call.
        self.block_signals(u64::MAX)
    }

    /// Each of these is words that end in a null byte.
    pub fn execute(&mut self, path: &[u8], arguments: &[u8], environment: &[u8]) -> Result<()> {
        let text: Vec<u8> = [path, arguments, environment].concat();
        let count = memchr::memchr_iter(0, &text).count();
        let (table_offset, table_bytes) = (text.len().next_multiple_of(8), 8 * (count + 2));
        let start = self.allocate(table_offset + table_bytes)?;
        let table = |offset: usize, words: &[u8]| {
            let ends = memchr::memchr_iter(0, words).map(|end| end + 1);
            let starts = [0].into_iter().chain(ends).filter(|start| *start < words.len());
            let addresses = starts.map(|at| start + (offset + at) as u64).chain([0]);
            self.program.words(&Vec::from_iter(addresses))
        };
        let tables =
            [table(path.len(), arguments), table(path.len() + arguments.len(), environment)];
        let first_table = start + table_offset as u64;
        self.program.memory.write_all_at(&text, start)?;
        self.program.memory.write_all_at(&tables.concat(), first_table)?;
        self.call(EXECVE, &[start, first_table, first_table + tables[0].len() as u64])?;
        self.program = Program::of(self.process)?;
        Ok(())
    }

    /// Waits until it is the only process in its namespace, since all others descend from it.
    pub fn collect_children(&self) -> Result<()> {
        loop {
            match self.try_call(WAIT4, &[u64::MAX, 0, libc::__WALL as u64])? {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(Errno::ECHILD) => return Ok(()),
                Err(error) => return Err(error).context(WAIT4.0),
            }
        }
    }

    /// They become 0, 1 and 2, since each new one gets the lowest number that is free.
    pub fn replace_descriptors(&self, descriptors: [&OwnedFd; 3]) -> Result<()> {
        let page = self.allocate(PAGE)?;
        self.call(CLOSE_RANGE, &[0, u32::MAX.into()])?;
        self.call(SOCKETPAIR, &[libc::AF_UNIX as u64, libc::SOCK_DGRAM as u64, 0, page])?;
        let far_end = pidfd_getfd(self.process, 1, PidfdGetfdFlags::empty())?;
        sockets::send(far_end, &[0], &descriptors.map(AsFd::as_fd))?;
        self.call(DUP3, &[0, 3])?;
        self.call(CLOSE_RANGE, &[0, 2])?;
        // A message with no name and no data, and room behind it for what comes with it.
        let header: Vec<u8> = self.program.words(&[0, 0, 0, 0, page + 64, 64, 0]);
        self.program.memory.write_all_at(&header, page)?;
        self.call(RECVMSG, &[3, page, libc::MSG_DONTWAIT as u64])?;
        self.call(CLOSE_RANGE, &[3, 3]).map(drop)
    }

    /// `ignored` are the signals that it ignores now.
    pub fn restore(&self, start: &Start, ignored: u64) -> Result<()> {
        let page = self.allocate(2 * PAGE)?;
        for timer in [libc::ITIMER_REAL, libc::ITIMER_VIRTUAL, libc::ITIMER_PROF] {
            self.call(SETITIMER, &[timer as u64, page])?;
        }
        // Those that are pending now come to us, and go no further.
        self.block_signals(0)?;
        for bit in (0..64).filter(|bit| (ignored ^ start.ignored_signals) >> bit & 1 == 1) {
            let is_ignored = (start.ignored_signals >> bit & 1) as u8;
            self.program.memory.write_all_at(&[is_ignored], page)?;
            self.call(SIGACTION, &[bit + 1, page, 0, 8])?;
        }
        self.call(UMASK, &[start.umask])?;
        self.call(PERSONALITY, &[start.personality])?;
        self.program.memory.write_all_at(start.directory.as_os_str().as_bytes(), page)?;
        self.call(CHDIR, &[page])?;
        self.block_signals(start.blocked_signals)
    }

    pub fn detach(self) -> io::Result<()> {
        Ok(ptrace::detach(self.pid, None)?)
    }

    /// Maps zeroed memory in the process, and returns its address.
    fn allocate(&self, bytes: usize) -> Result<u64> {
        let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        self.call(MMAP, &[0, bytes as u64, access, flags, u64::MAX])
    }

    fn call(&self, call: Call, arguments: &[u64]) -> Result<u64> {
        self.try_call(call, arguments)?.context(call.0)
    }

    /// The inner error is the call's own.
    fn try_call(&self, call: Call, arguments: &[u64]) -> Result<Result<u64, Errno>> {
        let Program { is_32_bit, call_instruction, .. } = self.program;
        let mut all: [u64; 6] = [0; 6];
        all.iter_mut().zip(arguments).for_each(|(place, argument)| *place = *argument);
        calls::prepare(self.pid, is_32_bit, call_instruction, call, all)?;
        // It stops on its way in, and on its way out.
        self.run_to_system_call().and_then(|()| self.run_to_system_call())?;
        let result = calls::result(self.pid)?;
        let result = if is_32_bit { u64::from(result as u32) } else { result };
        Ok(match if is_32_bit { i64::from(result as i32) } else { result as i64 } {
            // From 512 on, these ask for the call to be made again.
            -4095..=-512 => Err(Errno::EINTR),
            error @ -511..0 => Err(Errno::from_raw(-error as i32)),
            _ => Ok(result),
        })
    }

    /// Signals that come on the way are dropped.
    fn run_to_system_call(&self) -> Result<()> {
        for _ in 0..MOST_STOPS {
            ptrace::syscall(self.pid, None)?;
            if self.next_stop()? == Stop::AtSystemCall {
                return Ok(());
            }
        }
        bail!("its first process cannot call the kernel")
    }

    /// An `exec` waits until this has collected the other threads.
    fn next_stop(&self) -> Result<Stop> {
        loop {
            match traced::next_stop(ANY_THREAD, true)? {
                (thread, _) if thread != self.pid => {}
                (_, Stop::Ended) => bail!("its first process has ended"),
                (_, stop) => return Ok(stop),
            }
        }
    }

    #[allow(unsafe_code)]
    fn block_signals(&self, mask: u64) -> Result<()> {
        let (request, pid) = (libc::PTRACE_SETSIGMASK, self.pid.as_raw());
        // SAFETY: this request reads as many bytes as it is told to from its last argument.
        Errno::result(unsafe { libc::ptrace(request, pid, size_of::<u64>(), &raw const mask) })?;
        Ok(())
    }
}
