//! The stand-in's own process. One thread answers the kernel, and the other rings the next gate.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use fuser::Errno;

use super::wire::{self, Question};
use crate::gate::link::{connect, ring};
use crate::gate::protocol::GRACE;
use crate::gate::server::file_system::MAX_WRITE_BYTES;
use crate::gate::server::mount::open_device;
use crate::host;
use crate::sandbox::is_first_of_its_namespace;

/// How long it stays after the next gate has come, for sandboxes that began with the old mount.
const HANDOVER: Duration = Duration::from_secs(15);
/// How often it looks for the next gate while no sandbox rings.
const RECHECK: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(10);
/// A gate that still waits for its cgroup has a socket, but does not greet.
const GREETING_TIMEOUT: Duration = Duration::from_millis(500);

/// Sleeps until the gate dies. Returns once the next has taken over, or the old mount is gone.
pub fn stand_in(socket: &Path) -> io::Result<()> {
    rustix::thread::set_name(c"buildgovernor")?;
    let mut settings: Vec<u8> = Vec::new();
    io::stdin().read_to_end(&mut settings)?;
    let device = Arc::new(take_over_device()?);
    let (rings, rung) = channel::<Question>();
    let reader = device.clone();
    std::thread::Builder::new().spawn(move || answer_kernel(&reader, &rings))?;
    pass_on_rings(&device, &rung, socket, settings.last() != Some(&1));
    Ok(())
}

/// Takes over the gate's FUSE connection. From Linux 6.9 on, the kernel resends the requests that
/// the gate had read and not answered. On older kernels they would wait for ever, so we use a clone
/// of the descriptor and close the gate's, which fails them.
#[allow(unsafe_code)]
fn take_over_device() -> io::Result<File> {
    const FUSE_DEV_IOC_CLONE: libc::Ioctl = libc::_IOR::<u32>(229, 0);
    let _ = rustix::io::write(io::stdout().as_fd(), &wire::resend());
    let (clone, original) = (open_device()?, libc::STDOUT_FILENO as u32);
    // SAFETY: this request only reads a 32-bit number, and `original` outlives the call.
    let result = unsafe { libc::ioctl(clone.as_raw_fd(), FUSE_DEV_IOC_CLONE, &raw const original) };
    nix::errno::Errno::result(result)?;
    rustix::stdio::dup2_stdout(&clone)?;
    Ok(clone)
}

fn answer_kernel(mut device: &File, rings: &Sender<Question>) {
    let mut buffer: Vec<u8> = vec![0; 2 * MAX_WRITE_BYTES as usize];
    loop {
        let question = match device.read(&mut buffer) {
            Ok(length) => buffer.get(..length).and_then(Question::parse),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::ENOENT)) => None,
            Err(_) => return,
        };
        let Some(question) = question else { continue };
        if question.is_look_at_doorbell && is_first_of_its_namespace(question.thread) {
            let _ = rings.send(question);
        } else {
            reply(device, &question);
        }
    }
}

fn pass_on_rings(device: &File, rung: &Receiver<Question>, socket: &Path, is_open: bool) {
    let (mut last_gate_seen, mut leaving): (Duration, Option<Duration>) = (host::now(), None);
    while leaving.is_none_or(|leaving| host::now() < leaving) {
        let has_gate = match rung.recv_timeout(RECHECK) {
            Ok(mut question) => {
                let verdict = ring_until(socket, question.thread, last_gate_seen + GRACE);
                if !verdict.unwrap_or(is_open) {
                    question.answer = Err(Errno::EHOSTDOWN);
                }
                reply(device, &question);
                verdict.is_some()
            }
            Err(RecvTimeoutError::Timeout) => connect(socket, GREETING_TIMEOUT).is_ok(),
            Err(RecvTimeoutError::Disconnected) => return,
        };
        if has_gate {
            last_gate_seen = host::now();
            leaving.get_or_insert(last_gate_seen + HANDOVER);
        }
    }
}

fn ring_until(socket: &Path, pid: u32, deadline: Duration) -> Option<bool> {
    loop {
        match ring(socket, pid, deadline.saturating_sub(host::now()).max(GREETING_TIMEOUT)) {
            Err(_) if host::now() < deadline => std::thread::sleep(RETRY),
            outcome => return outcome.ok(),
        }
    }
}

/// It fails if the caller has gone.
fn reply(mut device: &File, question: &Question) {
    let _ = device.write(&question.reply());
}
