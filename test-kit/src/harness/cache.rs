//! The directory on the host that holds the guests' images and the one running guest's files.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};

use super::Guest;

pub const GUEST_SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/guest");

/// Holding one is the right to have a guest running.
pub struct Cache {
    directory: PathBuf,
    _lock: File,
}

impl Cache {
    pub fn lock() -> Result<Cache> {
        let directory = env::var_os("XDG_CACHE_HOME")
            .filter(|path| !path.is_empty())
            .map(PathBuf::from)
            .or_else(|| env::var_os("HOME").map(|home| Path::new(&home).join(".cache")))
            .context("neither XDG_CACHE_HOME nor HOME is set")?
            .join("buildgovernor")
            .join("running");
        fs::create_dir_all(directory.join("share"))?;
        let lock = File::create(directory.join("lock"))?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            eprintln!("waiting for another run to finish with its guest");
            flock(&lock, FlockOperation::LockExclusive)?;
        }
        Ok(Cache { directory, _lock: lock })
    }

    /// A file that belongs to the running guest.
    pub fn running(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }
}

/// The directory of the guest's kernel and disk, which are built on first use.
pub fn image(guest: Guest) -> Result<PathBuf> {
    let mut command = Command::new(Path::new(GUEST_SOURCES).join("image"));
    Ok(output_of(command.arg(guest.to_string()).stderr(Stdio::inherit()))?.trim_end().into())
}

pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {command:?}; scripts/test installs it"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
