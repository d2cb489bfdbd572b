//! Restarting a build inside its sandbox, so that its daemon sees one long build.
//!
//! A `Beginning` is taken before the builder's first instruction. To restart, the sandbox's first
//! process is seized and all others are killed. `wipe` puts the files back, and the first process is
//! made to execute its builder again. It is let go only once it is found to be as it was at first.
//!
//! The kernel kills that process if its tracer dies. So a build that is half wiped never goes on.

mod calls;
mod files;
mod start;
mod tracee;
mod wipe;

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use files::{Directory, Files, Given, Stamp};
pub use start::{Start, User};
use tracee::Tracee;

use super::{LogHandle, change_mounts};
use crate::host::{self, Process};

/// All that a builder can change, as it was at first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Beginning {
    pub start: Start,
    pub cores: Vec<u32>,
    pub last_pid: u32,
    pub files: Files,
}

/// With a descriptor for each directory that may have to be wiped.
#[derive(Debug)]
pub struct Pinned {
    pub beginning: Beginning,
    directories: Vec<OwnedFd>,
}

/// A sandbox whose first process has been seized. From here on it starts afresh, or dies.
pub struct Restart<'a> {
    sandbox: &'a Process,
    pinned: &'a Pinned,
    tracee: Tracee<'a>,
    descriptors: [OwnedFd; 2],
}

impl Pinned {
    /// For a builder that has not run. The error completes "it cannot be restarted, because".
    pub fn take(sandbox: &Process, is_download: bool) -> Result<Self> {
        let start = Start::read(sandbox)?;
        tracee::check_architecture(&start)?;
        wipe::check(sandbox)?;
        let (files, directories) = Files::read(sandbox, &start, is_download)?;
        let (cores, last_pid) = (sandbox.cores()?, wipe::last_pid(sandbox)?);
        Ok(Self { beginning: Beginning { start, cores, last_pid, files }, directories })
    }

    /// For one that an earlier agent took. It finds the very same directories, or fails.
    pub fn again(sandbox: &Process, beginning: Beginning) -> Result<Self> {
        wipe::check(sandbox)?;
        Ok(Self { directories: beginning.files.pin(sandbox)?, beginning })
    }
}

impl<'a> Restart<'a> {
    /// For a build that is frozen. An error is worded as that of `Pinned::take`, and leaves the
    /// build as it was. The restart belongs to the calling thread, which must end with it.
    pub fn begin(sandbox: &'a Process, pinned: &'a Pinned, log: &LogHandle) -> Result<Self> {
        let Beginning { start, files, .. } = &pinned.beginning;
        start.check(sandbox)?;
        files.check(sandbox, &pinned.directories)?;
        let input = host::reopen(Path::new("/dev/null"), start.input_flags)?;
        let descriptors = [input, log.reopen(start.log_flags).context("its log has closed")?];
        let tracee = Tracee::seize(sandbox).context("its first process cannot be traced")?;
        Ok(Self { sandbox, pinned, tracee, descriptors })
    }

    /// Once the build's other processes have been killed, and its first is thawed. `mounts` are ours,
    /// last first. The builder is then stopped before its first instruction.
    pub fn finish(&mut self, mounts: &[PathBuf]) -> Result<()> {
        let (sandbox, tracee) = (self.sandbox, &mut self.tracee);
        let Beginning { start, cores, files, .. } = &self.pinned.beginning;
        tracee.wait_until_stopped()?;
        start.restore_limits(sandbox)?;
        // This first `exec` only frees its memory, and ends its other threads.
        tracee.execute(&start.program, &start.arguments, &start.environment)?;
        let arguments = start.arguments_without_interpreter(sandbox)?;
        tracee.collect_children()?;
        // A call that was under way may have ended after the first check.
        files.check(sandbox, &self.pinned.directories)?;

        change_mounts(sandbox, &Vec::from_iter(mounts.iter().map(PathBuf::as_path)), &[])?;
        wipe::wipe(sandbox, &self.pinned.beginning, &self.pinned.directories)
            .context("its files could not be put back")?;

        let [input, log] = &self.descriptors;
        tracee.replace_descriptors([input, log, log])?;
        tracee.restore(start, Start::ignored_signals(sandbox)?)?;
        host::set_cores(sandbox.pid(), cores)?;
        tracee.execute(&start.program, arguments, &start.environment)?;
        ensure!(Start::read(sandbox)? == *start, "its builder is not as it was at first");
        Ok(())
    }

    /// The builder runs, unless it is frozen.
    pub fn let_go(self) -> io::Result<()> {
        self.tracee.detach()
    }
}

/// A connection that has closed keeps its port for a minute, and the next try may want that.
pub fn has_lingering_connections(sandbox: &Process) -> bool {
    let has_rows = |table: Vec<u8>| memchr::memchr_iter(b'\n', &table).count() > 1;
    ["net/tcp", "net/tcp6"].into_iter().any(|name| sandbox.read(name).is_ok_and(has_rows))
}
