//! Writing to a build's own log, through its standard error.
//!
//! The daemon takes a build for finished when its log closes. So while we hold the log open there
//! is time to explain a kill, and we must let go as soon as the build has ended.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use crate::host::{self, Process};

const QUEUED_LINES: usize = 16;
/// A daemon that has stopped reading loses our lines, and never holds up the agent.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);
const PSEUDO_TERMINAL_MAJORS: std::ops::RangeInclusive<u32> = 136..=143;

#[derive(Debug)]
pub struct Log {
    lines: mpsc::Sender<String>,
    pub identity: LogIdentity,
    pub handle: LogHandle,
}

/// Leads to the log, and does not keep it open.
#[derive(Clone, Debug)]
pub struct LogHandle(Arc<File>);

impl LogHandle {
    pub fn reopen(&self, flags: u32) -> io::Result<OwnedFd> {
        host::reopen(&host::path_of(&self.0), flags)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogIdentity {
    pub device: u64,
    pub inode: u64,
}

impl Log {
    /// For a builder that has not started, whose standard error is still the daemon's.
    pub fn open(process: &Process) -> io::Result<Self> {
        Self::open_link(process, &process.proc_path("fd/2"), None)
    }

    /// A running builder may have redirected its output, and we must not write into its files.
    pub fn find(process: &Process, identity: LogIdentity) -> Option<Self> {
        let mut links = host::entries(process.proc_path("fd"));
        links.find_map(|link| Self::open_link(process, &link, Some(identity)).ok())
    }

    /// The standard error of a user's process, if that may write to it itself.
    pub fn of_client(client: &Process) -> io::Result<Self> {
        let theirs = File::from(pidfd_getfd(client, 2, PidfdGetfdFlags::empty())?);
        let log = match fcntl_getfl(&theirs)?.intersects(OFlags::WRONLY | OFlags::RDWR) {
            true => Self::open_link(client, &host::path_of(&theirs), None),
            false => Err(io::ErrorKind::PermissionDenied.into()),
        };
        // A file can make whoever closes it wait.
        tokio::task::spawn_blocking(|| drop(theirs));
        log
    }

    pub fn say(&self, line: &str) {
        let _ = self.lines.try_send(format!("buildgovernor: {line}\n"));
    }

    /// Opens it anew, since making a copy of the descriptor non-blocking would affect the builder.
    fn open_link(process: &Process, link: &Path, wanted: Option<LogIdentity>) -> io::Result<Self> {
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(link)?;
        process.ensure_alive()?;
        let found = handle.metadata()?;
        let identity = LogIdentity { device: found.dev(), inode: found.ino() };
        let is_terminal = found.file_type().is_char_device()
            && PSEUDO_TERMINAL_MAJORS.contains(&rustix::fs::major(found.rdev()));
        let is_stream = is_terminal || found.file_type().is_fifo();
        if !is_stream || wanted.is_some_and(|wanted| wanted != identity) {
            return Err(io::Error::other("it is not the daemon's pipe or pseudo-terminal"));
        }
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options().write(true).custom_flags(flags).open(host::path_of(&handle))?;
        let (lines, queued) = mpsc::channel(QUEUED_LINES);
        tokio::spawn(write_lines(pipe::Sender::from_file_unchecked(file)?, queued));
        Ok(Self { lines, identity, handle: LogHandle(Arc::new(handle)) })
    }
}

async fn write_lines(mut log: pipe::Sender, mut queued: mpsc::Receiver<String>) {
    while let Some(line) = queued.recv().await {
        let write = log.write_all(line.as_bytes());
        let is_written = matches!(tokio::time::timeout(WRITE_PATIENCE, write).await, Ok(Ok(())));
        if !is_written && queued.is_closed() {
            return;
        }
    }
}
