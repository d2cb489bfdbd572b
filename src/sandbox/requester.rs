//! Who asked for a build. Both daemons fork a worker for each client, which is the sandbox's parent
//! and has that client's connection. Under recursive Nix the worker also serves its own builds,
//! with a thread for each connection.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use governor::ProcessIdentity;
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt::PeerCredentials};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::host::{self, Process};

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

impl Requester {
    pub fn of(sandbox: &Process) -> Self {
        let Ok(worker) = sandbox.parent() else { return Self::default() };
        let peer = peer_of(&worker);
        let recursive = recursive_client(&worker, sandbox);
        Self {
            uid: user_of(&worker, peer),
            is_recursive: recursive.is_some(),
            client: recursive.or_else(|| client_of(&worker, peer?)),
        }
    }
}

/// Also of one that has exited, and has not been collected.
pub fn client_of_sandbox(sandbox: ProcessIdentity) -> Option<Process> {
    let stat = host::stat_of(sandbox.pid).filter(|stat| stat.starttime == sandbox.start_ticks)?;
    let worker = Process::open(stat.ppid.unsigned_abs()).ok()?;
    client_of(&worker, peer_of(&worker)?)
}

/// The user and the process that `worker` builds for. With no daemon in between, they are its own.
pub(super) fn served_by(worker: Process) -> (Option<u32>, Process) {
    let peer = peer_of(&worker);
    (user_of(&worker, peer), peer.and_then(|peer| client_of(&worker, peer)).unwrap_or(worker))
}

fn user_of(worker: &Process, peer: Option<UnixCredentials>) -> Option<u32> {
    peer.map(|peer| peer.uid()).or_else(|| Some(worker.status().ok()?.ruid))
}

fn peer_of(worker: &Process) -> Option<UnixCredentials> {
    (0..DESCRIPTORS_SEARCHED).find_map(|descriptor| peer_on(worker, descriptor, DAEMON_SOCKET))
}

fn client_of(worker: &Process, peer: UnixCredentials) -> Option<Process> {
    Some(process_of(peer, worker.stat().ok()?.starttime)?.1)
}

/// With its start. One that began after its connection was served has only the same pid.
fn process_of(peer: UnixCredentials, served_ticks: u64) -> Option<(u64, Process)> {
    let process = Process::open(peer.pid().unsigned_abs()).ok()?;
    let started = process.stat().ok()?.starttime;
    let is_same = started <= served_ticks && process.status().ok()?.euid == peer.uid();
    is_same.then_some((started, process))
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
    let descriptors = host::numbered_entries(worker.proc_path("fd"));
    let peers = descriptors.filter_map(|number| peer_on(worker, number as i32, RECURSIVE_SOCKET));
    let clients = peers.filter_map(|peer| process_of(peer, served.starttime));
    Some(clients.max_by_key(|(started, client)| (*started, client.pid()))?.1)
}

/// The far end of a connection, as it was when that was made.
fn peer_on(worker: &Process, descriptor: i32, socket_name: &str) -> Option<UnixCredentials> {
    let file = worker.proc_path(&format!("fd/{descriptor}")).metadata().ok()?;
    file.file_type().is_socket().then_some(())?;
    let stream = UnixStream::from(pidfd_getfd(worker, descriptor, PidfdGetfdFlags::empty()).ok()?);
    let is_accepted = stream.local_addr().ok()?.as_pathname()?.ends_with(socket_name)
        && stream.peer_addr().is_ok();
    getsockopt(&stream, PeerCredentials).ok().filter(|_| is_accepted)
}
