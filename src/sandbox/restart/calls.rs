//! How an x86-64 or an i686 program calls the kernel. Elsewhere builds are not restarted.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use nix::sys::ptrace;
use nix::unistd::Pid;

/// Only interrupts are on.
const PLAIN_FLAGS: u64 = 0x202;

/// Its name, and its numbers for a 64-bit and a 32-bit program.
#[derive(Clone, Copy)]
pub struct Call(pub &'static str, u64, u64);

pub const CHDIR: Call = Call("chdir", 80, 12);
pub const CLOSE_RANGE: Call = Call("close_range", 436, 436);
pub const DUP2: Call = Call("dup2", 33, 63);
pub const EXECVE: Call = Call("execve", 59, 11);
pub const MMAP: Call = Call("mmap", 9, 192);
pub const PERSONALITY: Call = Call("personality", 135, 136);
pub const RECVMSG: Call = Call("recvmsg", 47, 372);
pub const SETITIMER: Call = Call("setitimer", 38, 104);
pub const SIGACTION: Call = Call("rt_sigaction", 13, 174);
pub const SOCKETPAIR: Call = Call("socketpair", 53, 360);
pub const UMASK: Call = Call("umask", 95, 60);
pub const WAIT4: Call = Call("wait4", 61, 114);

pub fn instruction(is_32_bit: bool) -> &'static [u8] {
    if is_32_bit { &[0xcd, 0x80] } else { &[0x0f, 0x05] }
}

/// Sends a stopped thread to the `instruction` at this address.
pub fn prepare(
    thread: Pid,
    is_32_bit: bool,
    address: u64,
    call: Call,
    arguments: [u64; 6],
) -> nix::Result<()> {
    #[cfg(target_arch = "x86_64")]
    {
        let mut it = ptrace::getregs(thread)?;
        if is_32_bit {
            [it.rbx, it.rcx, it.rdx, it.rsi, it.rdi, it.rbp] = arguments;
            (it.rax, it.cs) = (call.2, 0x23);
        } else {
            [it.rdi, it.rsi, it.rdx, it.r10, it.r8, it.r9] = arguments;
            (it.rax, it.cs) = (call.1, 0x33);
        }
        // With no call under way, the kernel does not restart the one that we interrupted.
        (it.rip, it.orig_rax, it.eflags) = (address, u64::MAX, PLAIN_FLAGS);
        ptrace::setregs(thread, it)
    }
    #[cfg(not(target_arch = "x86_64"))]
    Err(nix::Error::ENOSYS)
}

pub fn result(thread: Pid) -> nix::Result<u64> {
    #[cfg(target_arch = "x86_64")]
    return Ok(ptrace::getregs(thread)?.rax);
    #[cfg(not(target_arch = "x86_64"))]
    Err(nix::Error::ENOSYS)
}
