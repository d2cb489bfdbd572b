//! How a program calls the kernel: on x86-64, as an i686 program there, and on aarch64.

use nix::unistd::Pid;

pub use architecture::{instruction, prepare, result};

/// Its name, its number, and its number for an i686 program.
#[derive(Clone, Copy)]
pub struct Call(pub &'static str, libc::c_long, u64);

pub const CHDIR: Call = Call("chdir", libc::SYS_chdir, 12);
pub const CLOSE_RANGE: Call = Call("close_range", libc::SYS_close_range, 436);
pub const DUP3: Call = Call("dup3", libc::SYS_dup3, 330);
pub const EXECVE: Call = Call("execve", libc::SYS_execve, 11);
pub const MMAP: Call = Call("mmap", architecture::MMAP, 192);
pub const PERSONALITY: Call = Call("personality", libc::SYS_personality, 136);
pub const RECVMSG: Call = Call("recvmsg", libc::SYS_recvmsg, 372);
pub const SETITIMER: Call = Call("setitimer", libc::SYS_setitimer, 104);
pub const SIGACTION: Call = Call("rt_sigaction", libc::SYS_rt_sigaction, 174);
pub const SOCKETPAIR: Call = Call("socketpair", libc::SYS_socketpair, 360);
pub const UMASK: Call = Call("umask", libc::SYS_umask, 60);
pub const WAIT4: Call = Call("wait4", libc::SYS_wait4, 114);

impl Call {
    #[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused))]
    fn number(self, is_32_bit: bool) -> u64 {
        if is_32_bit { self.2 } else { self.1 as u64 }
    }
}

#[cfg(target_arch = "x86_64")]
mod architecture {
    use nix::sys::ptrace;

    use super::{Call, Pid};

    pub const MMAP: libc::c_long = libc::SYS_mmap;
    /// Only interrupts are on.
    const PLAIN_FLAGS: u64 = 0x202;

    /// Nothing for a program that we cannot restart.
    pub fn instruction(is_32_bit: bool) -> Option<&'static [u8]> {
        Some(if is_32_bit { &[0xcd, 0x80] } else { &[0x0f, 0x05] })
    }

    /// Sends a stopped thread to the `instruction` at this address.
    pub fn prepare(
        thread: Pid,
        is_32_bit: bool,
        address: u64,
        call: Call,
        arguments: [u64; 6],
    ) -> nix::Result<()> {
        let mut it = ptrace::getregs(thread)?;
        if is_32_bit {
            ([it.rbx, it.rcx, it.rdx, it.rsi, it.rdi, it.rbp], it.cs) = (arguments, 0x23);
        } else {
            ([it.rdi, it.rsi, it.rdx, it.r10, it.r8, it.r9], it.cs) = (arguments, 0x33);
        }
        (it.rip, it.rax, it.eflags) = (address, call.number(is_32_bit), PLAIN_FLAGS);
        // With no call under way, the kernel does not restart the one that we interrupted.
        it.orig_rax = u64::MAX;
        ptrace::setregs(thread, it)
    }

    pub fn result(thread: Pid) -> nix::Result<u64> {
        Ok(ptrace::getregs(thread)?.rax)
    }
}

#[cfg(target_arch = "aarch64")]
mod architecture {
    use nix::sys::ptrace;

    use super::{Call, Pid};

    pub const MMAP: libc::c_long = libc::SYS_mmap;

    pub fn instruction(is_32_bit: bool) -> Option<&'static [u8]> {
        (!is_32_bit).then_some(&[0x01, 0x00, 0x00, 0xd4])
    }

    /// The kernel restarts no call of a thread that has been sent elsewhere.
    pub fn prepare(
        thread: Pid,
        is_32_bit: bool,
        address: u64,
        call: Call,
        arguments: [u64; 6],
    ) -> nix::Result<()> {
        let mut it = ptrace::getregs(thread)?;
        it.regs[..arguments.len()].copy_from_slice(&arguments);
        (it.pc, it.regs[8], it.pstate) = (address, call.number(is_32_bit), 0);
        ptrace::setregs(thread, it)
    }

    pub fn result(thread: Pid) -> nix::Result<u64> {
        Ok(ptrace::getregs(thread)?.regs[0])
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod architecture {
    use super::{Call, Pid};

    pub const MMAP: libc::c_long = -1;

    pub fn instruction(_: bool) -> Option<&'static [u8]> {
        None
    }

    pub fn prepare(_: Pid, _: bool, _: u64, _: Call, _: [u64; 6]) -> nix::Result<()> {
        Err(nix::Error::ENOSYS)
    }

    pub fn result(_: Pid) -> nix::Result<u64> {
        Err(nix::Error::ENOSYS)
    }
}
