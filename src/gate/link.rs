//! The gate from outside: the agent's end, and what a stand-in asks of the next gate.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use governor::config::WhenStopped;
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Signal, WaitId, WaitIdOptions, waitid};
use tokio::io::AsyncBufReadExt;
use tracing::warn;

use super::protocol::{self, Command, Greeting, LONGEST_RING};
use super::{Directory, Entrance, GRANT_FILE, GRANTS, Helper, JOBS, JOBSERVER, Report};
use crate::cgroup::Tree;
use crate::format::Stores;
use crate::host::{self, AtPath, Process};

/// A gate that is silent for this long is killed, and so replaced.
const PATIENCE: Duration = Duration::from_secs(10);

type Connection = BufReader<UnixStream>;

pub struct Gate {
    mount_point: PathBuf,
    server: Option<Server>,
    /// Why there is no FUSE mount. Grants then get a plain directory with no devices or groups.
    pub unavailable: Option<String>,
}

struct Server {
    process: Process,
    socket: PathBuf,
    commands: Connection,
    greeting: Greeting,
}

/// A gate that waits to be put in its cgroup, since in the agent's it would die with the agent.
/// It ends if this is dropped.
pub struct Unmounted {
    pub process: Process,
    go_ahead: UnixStream,
    socket: PathBuf,
    mount_point: PathBuf,
}

impl Unmounted {
    pub fn mount(mut self) -> io::Result<Gate> {
        self.go_ahead.write_all(b"\n")?;
        Gate::join(&self.socket, &self.mount_point)
    }
}

impl Gate {
    pub fn without_server(mount_point: &Path, why: &str) -> Self {
        Self { mount_point: mount_point.into(), server: None, unavailable: Some(why.to_owned()) }
    }

    /// The gate that an earlier agent left running, unless it hangs or speaks another protocol.
    pub fn rejoin(socket: &Path, mount_point: &Path) -> Option<Self> {
        let joined = Self::join(socket, mount_point);
        if joined.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            warn!("the gate does not answer; replacing it");
            Helper::Gate { mount_point }.kill_all();
        }
        let gate = joined.ok()?;
        let version = gate.server.as_ref()?.greeting.version;
        if version != protocol::VERSION || gate.unavailable.is_some() {
            gate.stop();
            return None;
        }
        Some(gate)
    }

    /// A `private` gate ends with this agent.
    pub fn spawn(socket: &Path, mount_point: &Path, private: bool) -> io::Result<Unmounted> {
        let _ = fs::remove_file(socket);
        let listener = UnixListener::bind(socket).at(socket)?;
        fs::set_permissions(socket, fs::Permissions::from_mode(0o600))?;
        let (go_ahead, awaited) = UnixStream::pair()?;
        let child = Helper::Gate { mount_point }
            .command()
            .args(private.then_some("--private"))
            .stdin(OwnedFd::from(listener))
            .stdout(OwnedFd::from(awaited))
            .spawn()?;
        let (socket, mount_point) = (socket.to_owned(), mount_point.to_owned());
        Ok(Unmounted { process: Process::open(child.id())?, go_ahead, socket, mount_point })
    }

    fn join(socket: &Path, mount_point: &Path) -> io::Result<Self> {
        let (greeting, commands) = connect(socket, PATIENCE)?;
        let (process, unavailable) = (Process::open(greeting.pid)?, greeting.mount_error.clone());
        let server = Some(Server { process, socket: socket.to_owned(), commands, greeting });
        Ok(Self { mount_point: mount_point.to_owned(), server, unavailable })
    }

    pub fn process(&self) -> Option<&Process> {
        self.server.as_ref().map(|server| &server.process)
    }

    pub fn pid(&self) -> Option<u32> {
        self.process().map(Process::pid)
    }

    /// Whether sandboxes waited at the doorbell when we joined.
    pub fn had_rings(&self) -> bool {
        self.server.as_ref().is_some_and(|server| server.greeting.holds_rings)
    }

    pub fn runs_another_program(&self) -> bool {
        let program = |link: &Path| link.metadata().ok().map(|file| (file.dev(), file.ino()));
        let own = Path::new("/proc/self/exe");
        self.process().is_some_and(|process| program(&process.proc_path("exe")) != program(own))
    }

    /// Passes on each report, and then `None` if the gate dies.
    pub fn listen(&self, relay: impl Fn(Option<Report>) + Send + 'static) -> io::Result<()> {
        let Some(server) = &self.server else { return Ok(()) };
        let mut stream = connect(&server.socket, PATIENCE)?.1.into_inner();
        stream.write_all(&protocol::line(&Command::Listen)?)?;
        stream.set_nonblocking(true)?;
        let stream = tokio::net::UnixStream::from_std(stream)?;
        let mut lines = tokio::io::BufReader::new(stream).lines();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                match serde_json::from_str(&line) {
                    Ok(report) => relay(Some(report)),
                    Err(error) => warn!("the gate said something unreadable: {error}"),
                }
            }
            relay(None);
        });
        Ok(())
    }

    pub fn configure(&mut self, tree: &Tree, when_stopped: WhenStopped) {
        let is_closed_when_stopped = when_stopped == WhenStopped::Closed;
        self.tell(&Command::Configure { tree: Stores::of(tree.clone()), is_closed_when_stopped });
    }

    pub fn grants_directory(&self) -> PathBuf {
        self.mount_point.join(GRANTS)
    }

    pub fn path_of(&self, id: u64) -> PathBuf {
        self.grants_directory().join(id.to_string())
    }

    /// Returns once the directory can be seen.
    pub fn publish(&mut self, directory: Directory, owner: u32) -> io::Result<()> {
        if self.unavailable.is_none() {
            self.tell(&Command::Publish(directory));
            self.is_answering();
            return Ok(());
        }
        let path = self.path_of(directory.id);
        host::make_directory(&path, 0o700).at(&path)?;
        host::replace_file(&path.join(GRANT_FILE), directory.grant_file.as_bytes(), 0o444)?;
        let fifo = path.join(JOBSERVER);
        if !fifo.exists() {
            mkfifoat(CWD, &fifo, Mode::from_raw_mode(0o600)).at(&fifo)?;
        }
        [fifo, path].iter().try_for_each(|each| std::os::unix::fs::lchown(each, Some(owner), None))
    }

    /// Returns once the gate has taken in all that it was told, or is found dead.
    pub fn is_answering(&mut self) -> bool {
        self.tell(&Command::Sync);
        let Some(server) = &mut self.server else { return true };
        let answer = server.commands.read_line(&mut String::new());
        answer.inspect_err(|error| server.give_up(error)).is_ok_and(|length| length > 0)
    }

    pub fn show_jobs(&mut self, id: u64, count: u64) {
        if self.unavailable.is_none() {
            return self.tell(&Command::Jobs { id, count });
        }
        let (path, text) = (self.path_of(id).join(JOBS), format!("{count}\n"));
        let _ = host::replace_file(&path, text.as_bytes(), 0o444);
    }

    pub fn withdraw(&mut self, id: u64) {
        match self.unavailable {
            None => self.tell(&Command::Withdraw { id }),
            Some(_) => drop(fs::remove_dir_all(self.path_of(id))),
        }
    }

    pub fn answer(&mut self, ring: u64, proceed: bool) {
        self.tell(&Command::Answer { ring, proceed });
    }

    pub fn tell_entrance(&mut self, id: u64, group: &str, visit: u64, entrance: Entrance) {
        self.tell(&Command::Entrance { id, group: group.to_owned(), visit, entrance });
    }

    /// Returns once the process is gone. Its mount stays, for the next gate to replace.
    pub fn stop(&self) {
        self.end_by(Signal::KILL);
    }

    /// For when no other will follow: it takes its mount and its stand-in away.
    pub fn dismiss(&self) {
        self.end_by(Signal::TERM);
    }

    fn end_by(&self, signal: Signal) {
        let Some(process) = self.process() else { return };
        process.signal(signal);
        process.ends_within(PATIENCE);
        // Fails for a gate that an earlier agent started, which is not ours to reap.
        let _ =
            waitid(WaitId::PidFd(process.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
    }

    /// A failure is no error for the caller: the next gate is told everything again.
    fn tell(&mut self, command: &Command) {
        let Some(server) = &mut self.server else { return };
        let sent =
            protocol::line(command).and_then(|line| server.commands.get_mut().write_all(&line));
        sent.unwrap_or_else(|error| server.give_up(&error));
    }
}

impl Server {
    fn give_up(&self, error: &io::Error) {
        if error.kind() == io::ErrorKind::WouldBlock {
            warn!("the gate does not answer; replacing it");
        }
        self.process.signal(Signal::KILL);
    }
}

/// Rings for the sandbox with this first process, and returns whether it may go on. The gate must
/// greet within `patience`.
pub(super) fn ring(socket: &Path, pid: u32, patience: Duration) -> io::Result<bool> {
    let (_, mut gate) = connect(socket, patience)?;
    gate.get_ref().set_read_timeout(Some(LONGEST_RING + PATIENCE))?;
    gate.get_mut().write_all(&protocol::line(&Command::Ring { pid })?)?;
    let mut verdict = String::new();
    gate.read_line(&mut verdict)?;
    Ok(serde_json::from_str(&verdict)?)
}

pub(super) fn connect(socket: &Path, patience: Duration) -> io::Result<(Greeting, Connection)> {
    let stream = UnixStream::connect(socket).at(socket)?;
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let mut reader = BufReader::new(stream);
    let mut line = String::new();
    reader.read_line(&mut line)?;
    Ok((serde_json::from_str(&line)?, reader))
}
