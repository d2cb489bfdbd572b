//! Terminal ioctls on a proxied device.
//!
//! The gate is root, so only requests that any user of the device may make are passed on. Most of
//! them are older than the convention of coding a size into the number, and for those FUSE copies
//! no data. We then find the caller's argument in /proc and copy it ourselves, with the caller's
//! own page permissions, while it sleeps in the call.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustix::io::Errno;

use super::proxy::Device;

/// The kernel's `struct termios`, wherever its requests have no size in them, but for MIPS.
const TERMIOS_BYTES: usize = 36;
/// More than any listed request reads or writes.
type Buffer = [u8; 128];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Argument {
    Value,
    In(usize),
    Out(usize),
}

fn argument_of(request: libc::Ioctl) -> Option<Argument> {
    Some(match request {
        libc::TCGETS | libc::TCGETS2 => Argument::Out(TERMIOS_BYTES),
        libc::TCSETS | libc::TCSETSW | libc::TCSETSF => Argument::In(TERMIOS_BYTES),
        libc::TCSETS2 | libc::TCSETSW2 | libc::TCSETSF2 => Argument::In(TERMIOS_BYTES),
        libc::TIOCGWINSZ => Argument::Out(size_of::<libc::winsize>()),
        libc::TIOCSWINSZ => Argument::In(size_of::<libc::winsize>()),
        libc::TIOCMGET | libc::TIOCOUTQ => Argument::Out(size_of::<libc::c_int>()),
        libc::TIOCMSET | libc::TIOCMBIS | libc::TIOCMBIC => Argument::In(size_of::<libc::c_int>()),
        libc::TCSBRK | libc::TCSBRKP | libc::TIOCSBRK | libc::TIOCCBRK => Argument::Value,
        libc::TCFLSH | libc::TCXONC | libc::TIOCEXCL | libc::TIOCNXCL => Argument::Value,
        _ => return None,
    })
}

pub(super) struct Call {
    pub thread: u32,
    pub request: u32,
    /// What FUSE copied in, and how much it will copy out.
    pub input: Vec<u8>,
    pub output_bytes: usize,
}

/// Returns what FUSE is to copy out.
pub(super) async fn forward(device: Arc<Device>, call: Call) -> io::Result<Vec<u8>> {
    let argument = argument_of(call.request as libc::Ioctl)
        .filter(|_| rustix::termios::isatty(&device.file))
        .ok_or(Errno::NOTTY)?;
    let caller = Pid::from_raw(call.thread as i32);
    let mut buffer: Buffer = [0; size_of::<Buffer>()];
    buffer.iter_mut().zip(&call.input).for_each(|(byte, given)| *byte = *given);
    let is_copied_by_fuse = !call.input.is_empty() || call.output_bytes > 0;
    let value = if is_copied_by_fuse { 0 } else { callers_argument(&call).await? };
    let whole = |copied, len| if copied == Ok(len) { Ok(()) } else { Err(Errno::FAULT) };
    let theirs = |len: usize| [RemoteIoVec { base: value, len }];
    if let (Argument::In(len), false) = (argument, is_copied_by_fuse) {
        let ours = &mut [IoSliceMut::new(&mut buffer[..len])];
        whole(process_vm_readv(caller, ours, &theirs(len)), len)?;
    }
    // Some of these wait for the output to drain.
    let number = (argument == Argument::Value).then_some(value);
    let make_call = move || ioctl(&device.file, call.request, number, &mut buffer).map(|()| buffer);
    let buffer = tokio::task::spawn_blocking(make_call).await??;
    if let (Argument::Out(len), false) = (argument, is_copied_by_fuse) {
        whole(process_vm_writev(caller, &[IoSlice::new(&buffer[..len])], &theirs(len)), len)?;
    }
    Ok(buffer.into_iter().take(call.output_bytes).collect())
}

/// For a listed request. Its argument is `number`, or else `buffer`.
#[allow(unsafe_code)]
fn ioctl(file: &File, request: u32, number: Option<usize>, buffer: &mut Buffer) -> io::Result<()> {
    let third: *mut u8 = number.map_or(buffer.as_mut_ptr(), std::ptr::without_provenance_mut);
    // SAFETY: the request is one of those listed. It either takes its argument as a number, or
    // touches fewer bytes than `buffer` has.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request as libc::Ioctl, third) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

async fn callers_argument(call: &Call) -> io::Result<usize> {
    // The kernel shows the registers only of a thread that sleeps, and the caller is about to.
    loop {
        let registers = fs::read_to_string(format!("/proc/{}/syscall", call.thread))?;
        if registers.trim() != "running" {
            return third_argument(&registers, call.request).ok_or(Errno::NOTTY.into());
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// From the text of /proc/PID/syscall. Returns `None` unless the second argument is `request`.
fn third_argument(registers: &str, request: u32) -> Option<usize> {
    let argument = |index: usize| {
        let word = registers.split_whitespace().nth(index)?;
        usize::from_str_radix(word.strip_prefix("0x")?, 16).ok()
    };
    argument(3).filter(|_| argument(2).is_some_and(|second| second as u32 == request))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_argument_is_taken_only_from_the_call_that_we_are_serving() {
        let registers = "16 0x3 0x5401 0x7ffc0010 0x0 0x0 0x0 0x7ffc0000 0x401000\n";
        assert_eq!(third_argument(registers, 0x5401), Some(0x7ffc_0010));
        assert_eq!(third_argument(registers, 0x5402), None);
    }

    #[test]
    fn requests_that_need_privilege_are_not_passed_on() {
        for request in
            [libc::TIOCSTI, libc::TIOCSETD, libc::TIOCCONS, libc::TIOCSCTTY, libc::TIOCSSERIAL]
        {
            assert_eq!(argument_of(request), None);
        }
    }

    #[test]
    fn fuzz_registers() {
        governor::fuzz::text(&["16 0x3 0x5401 0x7ffc 0x0"], |registers| {
            let argument = third_argument(registers, 0x5401);
            assert!(argument.is_none() || registers.contains("5401"));
            argument.is_some()
        });
    }
}
