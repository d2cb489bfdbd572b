//! Who asked for a build. Both daemons fork a worker for each client, which is the sandbox's parent
//! and has that client's connection.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::host::Process;

/// Both daemons call theirs `daemon-socket/socket`.
const SOCKET_NAME: &str = "socket";
/// The connection is older than the descriptors of the worker's builds.
const DESCRIPTORS_SEARCHED: i32 = 32;

/// With no daemon in between, it is whoever runs the worker.
pub fn requester(sandbox: &Process) -> Option<u32> {
    let worker = Process::open(sandbox.stat().ok()?.ppid.unsigned_abs()).ok()?;
    (0..DESCRIPTORS_SEARCHED)
        .find_map(|descriptor| client_on(&worker, descriptor))
        .or_else(|| Some(worker.status().ok()?.ruid))
}

fn client_on(worker: &Process, descriptor: i32) -> Option<u32> {
    let file = worker.proc_path(&format!("fd/{descriptor}")).metadata().ok()?;
    let copy = file
        .file_type()
        .is_socket()
        .then(|| pidfd_getfd(worker, descriptor, PidfdGetfdFlags::empty()))?;
    let stream = UnixStream::from(copy.ok()?);
    let is_accepted = stream.local_addr().ok()?.as_pathname()?.ends_with(SOCKET_NAME)
        && stream.peer_addr().is_ok();
    let peer =
        nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials).ok()?;
    is_accepted.then_some(peer.uid())
}
