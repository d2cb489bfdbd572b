//! Writing to a build's own log, through its standard error.
//!
//! The daemon takes a build for finished when its log closes. So while we hold the log open there
//! is time to explain a kill, and we must let go as soon as the build has ended.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use crate::host::Process;

const QUEUED_LINES: usize = 16;
/// A daemon that has stopped reading loses our lines, and never holds up the agent.
const WRITE_PATIENCE: Duration = Duration::from_secs(10);
const PSEUDO_TERMINAL_MAJORS: std::ops::RangeInclusive<u32> = 136..=143;

#[derive(Debug)]
pub struct Log {
    lines: mpsc::Sender<String>,
    pub identity: LogIdentity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogIdentity {
    device: u64,
    inode: u64,
}

impl Log {
    /// For a builder that has not started, whose standard error is still the daemon's.
    pub fn open(process: &Process) -> io::Result<Self> {
        Self::open_link(process, &process.proc_path("fd/2"), None)
    }

    /// A running builder may have redirected its output, and we must not write into its files.
    pub fn find(process: &Process, identity: LogIdentity) -> Option<Self> {
        let mut links = fs::read_dir(process.proc_path("fd")).ok()?.flatten();
        links.find_map(|link| Self::open_link(process, &link.path(), Some(identity)).ok())
    }

    pub fn say(&self, line: &str) {
        let _ = self.lines.try_send(format!("buildgovernor: {line}\n"));
    }

    /// Opens it anew, since making a copy of the descriptor non-blocking would affect the builder.
    fn open_link(
        process: &Process,
        link: &Path,
        expected: Option<LogIdentity>,
    ) -> io::Result<Self> {
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(link)?;
        process.ensure_alive()?;
        let found = handle.metadata()?;
        let identity = LogIdentity { device: found.dev(), inode: found.ino() };
        let is_terminal = found.file_type().is_char_device()
            && PSEUDO_TERMINAL_MAJORS.contains(&rustix::fs::major(found.rdev()));
        if !(is_terminal || found.file_type().is_fifo())
            || expected.is_some_and(|expected| expected != identity)
        {
            return Err(io::Error::other("it is not the daemon's pipe or pseudo-terminal"));
        }
        let file = File::options()
            .write(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(crate::host::path_of(&handle))?;
        let (lines, queued) = mpsc::channel(QUEUED_LINES);
        tokio::spawn(write_lines(crate::host::register(file, Interest::WRITABLE)?, queued));
        Ok(Self { lines, identity })
    }
}

async fn write_lines(file: AsyncFd<File>, mut queued: mpsc::Receiver<String>) {
    while let Some(line) = queued.recv().await {
        let write = async {
            let mut rest = line.as_bytes();
            while !rest.is_empty() {
                let written =
                    file.async_io(Interest::WRITABLE, |mut file| file.write(rest)).await?;
                rest = &rest[written..];
            }
            io::Result::Ok(())
        };
        if !matches!(tokio::time::timeout(WRITE_PATIENCE, write).await, Ok(Ok(())))
            && queued.is_closed()
        {
            return;
        }
    }
}
