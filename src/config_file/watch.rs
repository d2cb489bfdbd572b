//! Following the configuration file, without ever taking it half-written.
//!
//! Most parts of a good file are good files too, and the empty one offers the whole host. So a file
//! counts only when it has stopped changing, nobody has it open for writing, and it is not empty.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::warn;

use super::{Loaded, open, parse, path, read_bounded};
use crate::host::PathWatch;

/// How long the file must be left alone. Nothing else shows that a series of appends has ended.
const SETTLE_TIME: Duration = Duration::from_secs(1);
const SETTLE_TRIES: usize = 5;

pub struct ConfigWatch {
    named: Option<PathBuf>,
    /// Absent if inotify has failed.
    changes: Option<PathWatch>,
    hang_up: Signal,
    /// Kept until it is answered, so that `next` can be cancelled.
    cause: Option<Cause>,
    /// An empty file is harmless while there is no configuration for it to wipe out.
    may_be_empty: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Change,
    HangUp,
}

impl ConfigWatch {
    /// No change and no SIGHUP is missed from now on.
    pub fn new(named: Option<PathBuf>) -> io::Result<Self> {
        let changes = PathWatch::new(vec![std::path::absolute(path(named.as_deref()))?]);
        let changes = changes.inspect_err(warn_of_no_watch).ok();
        let hang_up = signal(SignalKind::hangup())?;
        Ok(Self { named, changes, hang_up, cause: None, may_be_empty: false })
    }

    /// For an agent that starts. With no `last_good` text to fall back on, it waits for any writer.
    pub async fn first(&mut self, last_good: Option<&str>) -> Loaded {
        self.may_be_empty = last_good.is_none_or(str::is_empty);
        loop {
            match self.read().await {
                Err(error) if error.kind() == ErrorKind::ResourceBusy && last_good.is_none() => {
                    warn!("waiting for {}: {error}", path(self.named.as_deref()).display());
                    tokio::time::sleep(SETTLE_TIME).await;
                }
                contents => return self.conclude(contents),
            }
        }
    }

    /// Returns after each change to the file, and each SIGHUP. Cancelling it loses neither.
    pub async fn next(&mut self) -> Loaded {
        loop {
            if self.cause.is_none() {
                self.cause = Some(tokio::select! {
                    Some(()) = next_change(&mut self.changes) => Cause::Change,
                    _ = self.hang_up.recv() => Cause::HangUp,
                });
            }
            let contents = self.read().await;
            // A file that has gone is most likely about to come back, so that takes a SIGHUP.
            let is_gone = contents.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound);
            if self.cause.take() == Some(Cause::HangUp) || !is_gone {
                return self.conclude(contents);
            }
        }
    }

    async fn read(&self) -> io::Result<Vec<u8>> {
        let (path, may_be_empty) = (path(self.named.as_deref()).to_owned(), self.may_be_empty);
        tokio::task::spawn_blocking(move || read_settled(&path, may_be_empty)).await?
    }

    fn conclude(&mut self, contents: io::Result<Vec<u8>>) -> Loaded {
        parse(self.named.as_deref(), contents)
            .inspect(|(_, text)| self.may_be_empty = text.is_empty())
    }
}

async fn next_change(changes: &mut Option<PathWatch>) -> Option<()> {
    let outcome = changes.as_mut()?.changed().await;
    outcome.inspect_err(warn_of_no_watch).inspect_err(|_| *changes = None).ok()
}

fn warn_of_no_watch(error: &io::Error) {
    warn!("cannot watch the configuration, so a change to it needs a SIGHUP: {error}");
}

fn read_settled(path: &Path, may_be_empty: bool) -> io::Result<Vec<u8>> {
    let version = |it: &Metadata| (it.ino(), it.len(), it.ctime(), it.ctime_nsec());
    for _ in 0..SETTLE_TRIES {
        let before = path.metadata().ok();
        if before.as_ref().is_some_and(|it| !it.is_file()) {
            return read_bounded(open(path)?);
        }
        // The directory's time shows whether a missing file has only just gone.
        if let Some(changed) = before.clone().or_else(|| path.parent()?.metadata().ok()) {
            let age = changed.modified()?.elapsed().unwrap_or_default();
            std::thread::sleep(SETTLE_TIME.saturating_sub(age));
        }
        let contents = open(path).and_then(exclude_writers).and_then(read_bounded);
        if path.metadata().ok().as_ref().map(version) != before.as_ref().map(version) {
            continue;
        }
        // Files in the Nix and Guix stores are dated 1, and are never written in place.
        if !may_be_empty && before.is_some_and(|it| it.len() == 0 && it.mtime() > 1) {
            return Err(io::Error::other("it is empty; for the defaults, put a comment in it"));
        }
        return contents;
    }
    Err(io::Error::new(ErrorKind::ResourceBusy, "it keeps changing"))
}

/// Takes a read lease until the file is closed. The kernel refuses one while the file has a writer.
#[allow(unsafe_code)]
fn exclude_writers(file: File) -> io::Result<File> {
    const F_SETSIG: libc::c_int = 10;
    /// NFS, CIFS and SMB2 refuse a lease in the same way when there is no writer.
    const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    // A writer that comes meanwhile would send us SIGIO, which kills. SIGURG is ignored.
    // SAFETY: both commands take only an integer, and the descriptor is open.
    let is_refused = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) != 0
    };
    // Any other error means that this user or this file system cannot have leases.
    if is_refused
        && io::Error::last_os_error().kind() == ErrorKind::WouldBlock
        && !NETWORK_FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(&file)?.f_type as u32))
    {
        return Err(io::Error::new(ErrorKind::ResourceBusy, "a program has it open for writing"));
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const OLD: Option<&str> = Some("features = 'cpu:1'");

    fn text(loaded: Loaded) -> String {
        loaded.map_or_else(|refusal| refusal.to_string(), |(_, text)| text)
    }

    /// Runs `finish` while the watch is waiting for the file to settle.
    async fn during(load: impl Future<Output = Loaded>, finish: impl FnOnce()) -> String {
        let writer = async {
            tokio::time::sleep(SETTLE_TIME / 4).await;
            finish();
        };
        text(tokio::join!(load, writer).0)
    }

    /// One test, since a SIGHUP would reach the watches of others too.
    #[tokio::test]
    async fn neither_a_start_nor_a_sighup_takes_an_unfinished_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("c.toml");
        let write = |text: &str| std::fs::write(&path, text).unwrap();
        let mut writer = File::create(&path).unwrap();
        writer.write_all(b"# a\n").unwrap();
        let mut watch = ConfigWatch::new(Some(path.clone())).unwrap();
        // Without it, whatever `next` returns is the answer to a SIGHUP.
        watch.changes = None;
        let hang_up = || nix::sys::signal::raise(nix::sys::signal::SIGHUP).unwrap();

        assert!(text(watch.first(OLD).await).ends_with("open for writing"));
        hang_up();
        assert!(text(watch.next().await).ends_with("open for writing"));
        let finish = move || writer.write_all(b"# b\n").unwrap();
        assert_eq!(during(watch.first(None), finish).await, "# a\n# b\n");

        std::fs::remove_file(&path).unwrap();
        hang_up();
        assert_eq!(during(watch.next(), || write("# back")).await, "# back");

        write("");
        hang_up();
        assert!(text(watch.next().await).contains("it is empty"));
        assert!(text(watch.first(OLD).await).contains("it is empty"));
        assert_eq!(text(watch.first(None).await), "");
        let as_in_a_store = std::time::UNIX_EPOCH + Duration::from_secs(1);
        File::open(&path).unwrap().set_modified(as_in_a_store).unwrap();
        assert_eq!(text(watch.first(OLD).await), "");
    }

    #[test]
    fn a_writer_that_meets_the_lease_does_not_kill_us() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        // A child of another test may still have the descriptor that made the file.
        let _leased = std::iter::repeat_with(|| exclude_writers(File::open(&path).unwrap()))
            .find_map(Result::ok);
        let flags = rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::NONBLOCK;
        let writer = rustix::fs::open(&*path, flags, rustix::fs::Mode::empty());
        assert_eq!(writer.unwrap_err(), rustix::io::Errno::WOULDBLOCK);
    }
}
