//! Who asked for a build. Both daemons fork a worker for each client, which is the sandbox's parent
//! and has that client's connection. Under recursive Nix the worker also serves its own builds,
//! with a thread for each connection.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::host::Process;

/// Both daemons call theirs `daemon-socket/socket`.
const DAEMON_SOCKET: &str = "socket";
const RECURSIVE_SOCKET: &str = ".nix-socket";
/// The connection is older than the descriptors of the worker's builds.
const DESCRIPTORS_SEARCHED: i32 = 32;

#[derive(Debug, Default)]
pub struct Requester {
    /// With no daemon in between, it is whoever runs the worker.
    pub uid: Option<u32>,
    /// The process that waits for the build.
    pub client: Option<Process>,
    pub is_recursive: bool,
}

/// The far end of a connection, when that was made.
#[derive(Clone, Copy)]
struct Peer {
    uid: u32,
    pid: u32,
}

impl Requester {
    pub fn of(sandbox: &Process) -> Self {
        let Ok(worker) = sandbox.parent() else { return Self::default() };
        let peer = peer_of(&worker);
        let recursive = recursive_client(&worker, sandbox);
        Self {
            uid: peer.map(|peer| peer.uid).or_else(|| Some(worker.status().ok()?.ruid)),
            is_recursive: recursive.is_some(),
            client: recursive.or_else(|| peer?.client_of(&worker)),
        }
    }
}

/// The process that `worker` builds for. With no daemon in between, that is the worker itself.
pub(super) fn client_served_by(worker: Process) -> Process {
    peer_of(&worker).and_then(|peer| peer.client_of(&worker)).unwrap_or(worker)
}

fn peer_of(worker: &Process) -> Option<Peer> {
    (0..DESCRIPTORS_SEARCHED).find_map(|descriptor| peer_on(worker, descriptor, DAEMON_SOCKET))
}

impl Peer {
    fn client_of(self, worker: &Process) -> Option<Process> {
        Some(self.started_by(worker.stat().ok()?.starttime)?.1)
    }

    /// With its start. One that began after its connection was served has only the same pid.
    fn started_by(self, served_ticks: u64) -> Option<(u64, Process)> {
        let process = Process::open(self.pid).ok()?;
        let started = process.stat().ok()?.starttime;
        (started <= served_ticks && process.status().ok()?.euid == self.uid)
            .then_some((started, process))
    }
}

/// Nothing says which connection a thread serves, so it is taken to be that of the last client to
/// have started before it.
fn recursive_client(worker: &Process, sandbox: &Process) -> Option<Process> {
    let has_sandbox = |thread: &u32| worker.children_of_thread(*thread).contains(&sandbox.pid());
    if has_sandbox(&worker.pid()) {
        return None;
    }
    let thread = worker.threads().into_iter().find(has_sandbox)?;
    let served: procfs::process::Stat = worker.parse(&format!("task/{thread}/stat")).ok()?;
    let descriptors = fs::read_dir(worker.proc_path("fd")).ok()?.flatten();
    descriptors
        .filter_map(|link| {
            peer_on(worker, link.file_name().to_str()?.parse().ok()?, RECURSIVE_SOCKET)
        })
        .filter_map(|peer| peer.started_by(served.starttime))
        .max_by_key(|(started, client)| (*started, client.pid()))
        .map(|(_, client)| client)
}

fn peer_on(worker: &Process, descriptor: i32, socket_name: &str) -> Option<Peer> {
    let file = worker.proc_path(&format!("fd/{descriptor}")).metadata().ok()?;
    let copy = file
        .file_type()
        .is_socket()
        .then(|| pidfd_getfd(worker, descriptor, PidfdGetfdFlags::empty()))?;
    let stream = UnixStream::from(copy.ok()?);
    let is_accepted = stream.local_addr().ok()?.as_pathname()?.ends_with(socket_name)
        && stream.peer_addr().is_ok();
    let peer = getsockopt(&stream, PeerCredentials).ok()?;
    is_accepted.then_some(Peer { uid: peer.uid(), pid: peer.pid().unsigned_abs() })
}
