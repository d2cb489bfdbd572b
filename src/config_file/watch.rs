//! Following the configuration file and its fragments, without ever taking one half-written.
//!
//! Most parts of a good file are good files too, and the empty one offers the whole host. So they
//! count only when all have stopped changing, nobody has one open for writing, and none was emptied.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::warn;

use super::{Contents, Folder, Loaded, Texts, Unreadable};
use super::{open, parse, path, read_all, read_bounded};
use crate::host::PathWatch;

/// How long they must be left alone. Nothing else shows that a series of appends has ended.
const SETTLE_TIME: Duration = Duration::from_secs(1);
const SETTLE_TRIES: usize = 5;

/// Of the file and each fragment: its inode, length and time of change, if it exists.
type Versions = Vec<(PathBuf, Option<(u64, u64, i64, i64)>)>;

pub struct ConfigWatch {
    named: Option<PathBuf>,
    /// Absent if inotify has failed.
    changes: Option<PathWatch>,
    hang_up: Signal,
    /// Kept until it is answered, so that `next` can be cancelled.
    cause: Option<Cause>,
    /// Those that have a part in the configuration. Any other wipes nothing out by being empty.
    filled: BTreeSet<PathBuf>,
    /// Of what is in force, unless something has been refused since.
    taken: Option<Versions>,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Change,
    HangUp,
}

impl ConfigWatch {
    /// No change and no SIGHUP is missed from now on.
    pub fn new(named: Option<PathBuf>) -> io::Result<Self> {
        let file = path(named.as_deref());
        let changes = PathWatch::new(watched_paths(file)).inspect_err(warn_of_no_watch).ok();
        let is_filled = |path: &PathBuf| path.metadata().is_ok_and(|it| it.len() > 0);
        let filled = with_fragments(file).filter(is_filled).collect();
        let hang_up = signal(SignalKind::hangup())?;
        Ok(Self { named, changes, hang_up, cause: None, filled, taken: None })
    }

    /// For an agent that starts. With no `last_good` to fall back on, it waits for any writer.
    pub async fn first(&mut self, last_good: Option<&Texts>) -> Loaded {
        self.remember(last_good.unwrap_or(&Texts::default()));
        loop {
            match self.read(false).await {
                Err(Unreadable(path, error))
                    if error.kind() == ErrorKind::ResourceBusy && last_good.is_none() =>
                {
                    warn!("waiting for {}: {error}", path.display());
                    tokio::time::sleep(SETTLE_TIME).await;
                }
                outcome => return self.conclude(outcome),
            }
        }
    }

    /// Returns after each change, and each SIGHUP. Cancelling it loses neither.
    pub async fn next(&mut self) -> Loaded {
        loop {
            if self.cause.is_none() {
                self.cause = Some(tokio::select! {
                    Some(()) = next_change(&mut self.changes) => Cause::Change,
                    _ = self.hang_up.recv() => Cause::HangUp,
                });
            }
            // A new fragment may be a link, and lead out of the folder.
            let paths = watched_paths(self.file());
            self.changes.iter_mut().for_each(|watch| watch.follow(paths.clone()));
            // A file that has gone is most likely about to come back, so that takes a SIGHUP.
            let is_expected =
                self.cause == Some(Cause::Change) && self.filled.contains(self.file());
            let outcome = self.read(is_expected).await;
            let is_gone = outcome.as_ref().is_err_and(|Unreadable(path, error)| {
                path == self.file() && error.kind() == ErrorKind::NotFound
            });
            // Editors keep their own files in the folder.
            let is_same = outcome.as_ref().is_ok_and(|(_, it)| Some(it) == self.taken.as_ref());
            if self.cause.take() == Some(Cause::HangUp) || !(is_gone || is_same) {
                return self.conclude(outcome);
            }
        }
    }

    fn file(&self) -> &Path {
        path(self.named.as_deref())
    }

    async fn read(&self, is_expected: bool) -> Result<(Contents, Versions), Unreadable> {
        let (file, filled) = (self.file().to_owned(), self.filled.clone());
        let may_be_absent = self.named.is_none() && !is_expected;
        let read = tokio::task::spawn_blocking(move || read_settled(&file, may_be_absent, &filled));
        read.await.map_err(|error| Unreadable(self.file().to_owned(), error.into()))?
    }

    fn conclude(&mut self, outcome: Result<(Contents, Versions), Unreadable>) -> Loaded {
        self.taken = None;
        let versions = outcome.as_ref().ok().map(|(_, versions)| versions.clone());
        let (config, texts) = parse(outcome.map(|(contents, _)| contents))?;
        self.taken = versions;
        self.remember(&texts);
        Ok((config, texts))
    }

    fn remember(&mut self, in_force: &Texts) {
        let parts = in_force.with_paths(self.file()).into_iter();
        self.filled = parts.filter(|(_, text)| !text.is_empty()).map(|(path, _)| path).collect();
    }
}

fn with_fragments(file: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    [file.to_owned()].into_iter().chain(Folder::list(file).unwrap_or_default().fragments)
}

fn watched_paths(file: &Path) -> Vec<PathBuf> {
    with_fragments(file).chain([Folder::beside(file)]).flat_map(std::path::absolute).collect()
}

async fn next_change(changes: &mut Option<PathWatch>) -> Option<()> {
    let outcome = changes.as_mut()?.changed().await;
    outcome.inspect_err(warn_of_no_watch).inspect_err(|_| *changes = None).ok()
}

fn warn_of_no_watch(error: &io::Error) {
    warn!("cannot watch the configuration, so a change to it needs a SIGHUP: {error}");
}

fn read_settled(
    file: &Path,
    may_be_absent: bool,
    filled: &BTreeSet<PathBuf>,
) -> Result<(Contents, Versions), Unreadable> {
    let mut unsettled = file.to_owned();
    for _ in 0..SETTLE_TRIES {
        let before = versions(file);
        // A fragment that has gone may be on its way back, as when an editor saves.
        let paths = before.iter().map(|(path, _)| path).chain(filled);
        std::thread::sleep(paths.filter_map(|it| time_to_settle(it)).max().unwrap_or_default());
        let contents = read_all(file, may_be_absent, |it| read_whole(it, filled.contains(it)));
        let after = versions(file);
        let has_changed = |it: &&_| !(before.contains(it) && after.contains(it));
        match after.iter().chain(&before).find(has_changed) {
            Some((path, _)) => unsettled.clone_from(path),
            None => return contents.map(|contents| (contents, after)),
        }
    }
    Err(Unreadable(unsettled, io::Error::new(ErrorKind::ResourceBusy, "it keeps changing")))
}

/// A pipe changes by being read, and so has no version.
fn versions(file: &Path) -> Versions {
    let version = |it: Metadata| (it.ino(), it.len(), it.ctime(), it.ctime_nsec());
    let of_path = |path: &Path| path.metadata().ok().filter(Metadata::is_file).map(version);
    with_fragments(file).map(|path| (path.clone(), of_path(&path))).collect()
}

/// The directory's time shows whether a missing file has only just gone.
fn time_to_settle(path: &Path) -> Option<Duration> {
    let changed = match path.metadata() {
        Ok(own) => own.is_file().then_some(own)?,
        Err(_) => path.ancestors().skip(1).take(2).find_map(|it| it.metadata().ok())?,
    };
    Some(SETTLE_TIME.saturating_sub(changed.modified().ok()?.elapsed().unwrap_or_default()))
}

fn read_whole(path: &Path, was_filled: bool) -> io::Result<Vec<u8>> {
    let file = open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return read_bounded(file);
    }
    // Files in the Nix and Guix stores are dated 1, and are never written in place.
    if was_filled && metadata.len() == 0 && metadata.mtime() > 1 {
        return Err(io::Error::other("it is empty; to have it say nothing, put a comment in it"));
    }
    read_bounded(exclude_writers(file)?)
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

    fn text(loaded: Loaded) -> String {
        loaded.map_or_else(|refusal| refusal.to_string(), |(_, texts)| texts.text)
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
        let old = Texts { text: "features = 'cpu:1'".to_owned(), ..Texts::default() };
        let mut writer = File::create(&path).unwrap();
        writer.write_all(b"# a\n").unwrap();
        let mut watch = ConfigWatch::new(Some(path.clone())).unwrap();
        // Without it, whatever `next` returns is the answer to a SIGHUP.
        watch.changes = None;
        let hang_up = || nix::sys::signal::raise(nix::sys::signal::SIGHUP).unwrap();

        assert!(text(watch.first(Some(&old)).await).ends_with("open for writing"));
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
        assert!(text(watch.first(Some(&old)).await).contains("it is empty"));
        assert_eq!(text(watch.first(None).await), "");
        let as_in_a_store = std::time::UNIX_EPOCH + Duration::from_secs(1);
        File::open(&path).unwrap().set_modified(as_in_a_store).unwrap();
        assert_eq!(text(watch.first(Some(&old)).await), "");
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
