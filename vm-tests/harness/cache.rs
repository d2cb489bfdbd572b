//! The directory on the host that holds the guests' images and the one running guest's files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, flock};

use super::Guest;

const GUEST_SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/vm-tests/guest");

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
            .join("buildgovernor");
        fs::create_dir_all(directory.join("running/share"))?;
        let lock = File::create(directory.join("lock"))?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            eprintln!("waiting for another run to finish with its guest");
            flock(&lock, FlockOperation::LockExclusive)?;
        }
        Ok(Cache { directory, _lock: lock })
    }

    /// A file that belongs to the running guest.
    pub fn running(&self, name: &str) -> PathBuf {
        self.directory.join("running").join(name)
    }

    /// The directory of the guest's kernel and disk, which are built on first use.
    pub fn image(&self, guest: Guest) -> Result<PathBuf> {
        let script = Path::new(GUEST_SOURCES).join("build-image");
        let digest = output_of(Command::new("sha256sum").arg(&script))?;
        let image = self.directory.join(format!("{guest}-{}", &digest[..12]));
        if !image.exists() {
            eprintln!("building {}", image.display());
            output_of(Command::new(script).arg(guest.to_string()).arg(&image))?;
        }
        Ok(image)
    }

    /// Puts this build's programs where the guest mounts them, at `/share`.
    pub fn fill_share(&self) -> Result<()> {
        let sources = Path::new(GUEST_SOURCES);
        self.share(&env::current_exe()?, "cases")?;
        self.share(env!("CARGO_BIN_EXE_buildgovernor").as_ref(), "buildgovernor")?;
        self.share(&sources.join("init"), "init")?;
        self.share(&sources.join("provision"), "provision")?;
        output_of(
            Command::new("gcc")
                .args(["-static", "-O2", "-Wall", "-Wextra", "-o"])
                .arg(self.running("share/probe"))
                .arg(sources.join("probe.c")),
        )?;
        Ok(())
    }

    fn share(&self, source: &Path, name: &str) -> io::Result<()> {
        fs::copy(source, self.running("share").join(name)).map(drop)
    }
}

fn output_of(command: &mut Command) -> Result<String> {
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
