//! The files of a sandbox that its builder can change, as they were before it ran.
//!
//! Only mounts that belong to this sandbox alone are ever wiped. Any other must be one that the
//! builder cannot change. This file only reads.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use governor::text::label;
use procfs::process::{MountInfo, MountInfos};
use rustix::fs::{FileType, OFlags, RawDir, SeekFrom, Statx, flistxattr, seek};

use super::{Start, User};
use crate::gate::FILE_SYSTEM_TYPE;
use crate::host::Process;
use crate::sandbox::inside::{find, is_mount, kind, look};

/// They have no files that a builder could leave behind.
const VIRTUAL: [&str; 4] = ["proc", "sysfs", "devpts", FILE_SYSTEM_TYPE];
/// Too large to search for something that a builder may write to, and by custom they have none.
const SYSTEM_DIRECTORIES: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];
/// An extra path with more entries than this is not searched, and rules a restart out.
const MOST_IN_EXTRA_PATH: usize = 256;
/// Each one costs a descriptor while the build runs.
const MOST_DIRECTORIES: usize = 64;
const MOST_GIVEN_BYTES: u64 = 4 << 20;
const HASH_LENGTH: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Files {
    /// The directories in which the builder can make and remove files.
    pub directories: Vec<Directory>,
    /// What cannot be put back, and so must not have changed.
    pub stamps: Vec<Stamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Directory {
    pub stamp: Stamp,
    pub mode: u32,
    pub attribute_bytes: u64,
    /// The names of what stays, besides mounts.
    pub kept: Vec<PathBuf>,
    pub given: Vec<Given>,
}

/// A file that the daemon has put in the build directory, such as `.attrs.json`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Given {
    pub name: PathBuf,
    pub mode: u32,
    pub contents: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stamp {
    pub path: PathBuf,
    pub marks: Vec<u64>,
}

struct Reader<'a> {
    root: OwnedFd,
    start: &'a Start,
    files: Files,
    pins: Vec<OwnedFd>,
    given_bytes: u64,
}

impl Files {
    /// With a descriptor for each of the `directories`. A download is judged by its hash, so it may
    /// have any extra path.
    pub(super) fn read(
        sandbox: &Process,
        start: &Start,
        is_download: bool,
    ) -> Result<(Self, Vec<OwnedFd>)> {
        let MountInfos(mounts) = sandbox.parse("mountinfo")?;
        let is_root = |mount: &MountInfo| mount.mount_point == Path::new("/") && is_own(mount);
        ensure!(mounts.iter().any(is_root), "its builder starts outside its sandbox's root");
        let (files, pins, given_bytes) = Default::default();
        let mut reader = Reader { root: sandbox.root()?, start, files, pins, given_bytes };
        for mount in mounts.iter().filter(|mount| can_hold_changes(mount)) {
            let path = &mount.mount_point;
            let found = look(find(&reader.root, path, OFlags::PATH)?, "")?;
            if found.stx_mnt_id != mount.mnt_id as u64 {
                // Another mount covers this one.
            } else if is_own(mount) || *path == start.directory || is_own_memory(mount, &found)? {
                reader.read_tree(path)?;
            } else if !is_download {
                reader.check_extra_path(path, &found)?;
            }
        }
        let has_build_directory =
            reader.files.directories.iter().any(|it| it.stamp.path == start.directory);
        ensure!(has_build_directory, "its build directory is not its own");
        Ok((reader.files, reader.pins))
    }

    pub(super) fn pin(&self, sandbox: &Process) -> Result<Vec<OwnedFd>> {
        let root = sandbox.root()?;
        let pin = |Directory { stamp, .. }: &Directory| stamp.find(&root, OFlags::DIRECTORY);
        self.directories.iter().map(pin).collect()
    }

    /// Whether a wipe would leave them as they were.
    pub(super) fn check(&self, sandbox: &Process, pins: &[OwnedFd]) -> Result<()> {
        let root = sandbox.root()?;
        for stamp in self.stamps.iter().chain(self.directories.iter().map(|it| &it.stamp)) {
            stamp.find(&root, OFlags::PATH | OFlags::NOFOLLOW)?;
        }
        for (directory, pin) in self.directories.iter().zip(pins) {
            ensure!(attribute_bytes(pin) == directory.attribute_bytes, directory.stamp.changed());
        }
        Ok(())
    }
}

impl Stamp {
    fn of(path: &Path, file: &Statx) -> Self {
        let mut marks: Vec<u64> = vec![file.stx_mnt_id, file.stx_ino, file.stx_gid.into()];
        marks.push(file.stx_attributes.bits());
        if !kind(file).is_dir() {
            // An input can be a hard link, and each new link to it counts as a change.
            let time = if is_in_store(path) { file.stx_mtime } else { file.stx_ctime };
            marks.extend([file.stx_mode.into(), file.stx_size]);
            marks.extend([time.tv_sec as u64, time.tv_nsec.into()]);
        }
        Self { path: path.to_owned(), marks }
    }

    fn find(&self, root: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
        let file = find(root, &self.path, flags).ok();
        let is_same =
            |file: &OwnedFd| look(file, "").is_ok_and(|it| Self::of(&self.path, &it) == *self);
        file.filter(is_same).with_context(|| self.changed())
    }

    fn changed(&self) -> String {
        format!("it has changed {}", named(&self.path))
    }
}

impl Reader<'_> {
    fn read_tree(&mut self, top: &Path) -> Result<()> {
        let mut unvisited: Vec<PathBuf> = vec![top.to_owned()];
        while let Some(path) = unvisited.pop() {
            ensure!(self.pins.len() < MOST_DIRECTORIES, "it starts with too many directories");
            let pin = find(&self.root, &path, OFlags::DIRECTORY)?;
            let (found, mut directory) = (look(&pin, "")?, Directory::default());
            for (name, _) in names_in(&pin)? {
                let (entry, path) = (look(&pin, &name)?, path.join(&name));
                let is_given = path.parent() == Some(&self.start.directory)
                    && entry.stx_uid == self.start.user.uid;
                match kind(&entry) {
                    _ if is_mount(&entry) => continue,
                    FileType::RegularFile if is_given => {
                        directory.given.push(self.read_given(&path, name, &entry)?);
                        continue;
                    }
                    FileType::Socket | FileType::Fifo => bail!("it can talk to {}", named(&path)),
                    FileType::Directory => unvisited.push(path.clone()),
                    _ => {}
                }
                self.files.stamps.push(Stamp::of(&path, &entry));
                directory.kept.push(name);
            }
            if may_change(&self.start.user, &found) {
                (directory.stamp, directory.mode) = (Stamp::of(&path, &found), mode(&found));
                directory.attribute_bytes = attribute_bytes(&pin);
                self.files.directories.push(directory);
                self.pins.push(pin);
            }
        }
        Ok(())
    }

    fn read_given(&mut self, path: &Path, name: PathBuf, file: &Statx) -> Result<Given> {
        self.given_bytes += file.stx_size;
        let most_mib = MOST_GIVEN_BYTES >> 20;
        ensure!(self.given_bytes <= MOST_GIVEN_BYTES, "its attributes take over {most_mib} MiB");
        let mut contents: Vec<u8> = Vec::new();
        File::from(find(&self.root, path, OFlags::NONBLOCK)?).read_to_end(&mut contents)?;
        Ok(Given { name, mode: mode(file), contents })
    }

    fn check_extra_path(&self, top: &Path, found: &Statx) -> Result<()> {
        let refusal = || format!("it may write to {}, which is not its own", named(top));
        let is_system = SYSTEM_DIRECTORIES.iter().any(|system| top.starts_with(system));
        let mut unvisited: Vec<(PathBuf, Statx)> = vec![(top.to_owned(), *found)];
        for _ in 0..MOST_IN_EXTRA_PATH {
            let Some((path, file)) = unvisited.pop() else { return Ok(()) };
            let is_device = kind(&file).is_char_device();
            ensure!(is_device || !may_change(&self.start.user, &file), refusal());
            if kind(&file).is_dir() && !is_system {
                let directory = find(&self.root, &path, OFlags::DIRECTORY)?;
                let names = names_in(&directory)?.into_iter().filter(|it| !it.1.is_symlink());
                for (name, _) in names.take(MOST_IN_EXTRA_PATH) {
                    let entry = look(&directory, &name)?;
                    let is_judged = !kind(&entry).is_symlink() && !is_mount(&entry);
                    unvisited.extend(is_judged.then(|| (path.join(name), entry)));
                }
            }
        }
        bail!(refusal())
    }
}

fn can_hold_changes(mount: &MountInfo) -> bool {
    let is_input = is_in_store(Path::new(&mount.root)) && !is_own(mount);
    !is_input && !mount.mount_options.contains_key("ro") && !VIRTUAL.contains(&&*mount.fs_type)
}

/// Both daemons keep a sandbox's root in `HASH-NAME.drv.chroot`.
fn is_own(mount: &MountInfo) -> bool {
    mount.root.split('/').any(|part| part.ends_with(".drv.chroot") && is_in_store(Path::new(part)))
}

fn is_own_memory(mount: &MountInfo, found: &Statx) -> io::Result<bool> {
    let path = Path::new("/dev/shm");
    let device = rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor);
    let is_new = (&*mount.fs_type, &*mount.root) == ("tmpfs", "/") && mount.opt_fields.is_empty();
    Ok(mount.mount_point == path && is_new && path.metadata()?.dev() != device)
}

fn is_in_store(path: &Path) -> bool {
    let is_in_hash = |byte: &u8| byte.is_ascii_digit() || byte.is_ascii_lowercase();
    path.iter().map(OsStr::as_bytes).any(|name| {
        name.get(HASH_LENGTH) == Some(&b'-') && name[..HASH_LENGTH].iter().all(is_in_hash)
    })
}

/// The group's write bit counts whichever group that is, since it also shows that an access list
/// allows writing.
fn may_change(user: &User, file: &Statx) -> bool {
    file.stx_uid == user.uid || file.stx_mode & 0o022 != 0
}

/// The entries, without `.` and `..`. Some file systems give every type as unknown.
pub(super) fn names_in(directory: &OwnedFd) -> io::Result<Vec<(PathBuf, FileType)>> {
    let mut names: Vec<(PathBuf, FileType)> = Vec::new();
    let mut buffer: Vec<u8> = Vec::with_capacity(32 << 10);
    seek(directory, SeekFrom::Start(0))?;
    let mut entries = RawDir::new(directory, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        names.extend((name != "." && name != "..").then(|| (name.into(), entry.file_type())));
    }
    Ok(names)
}

fn mode(file: &Statx) -> u32 {
    u32::from(file.stx_mode) & 0o7777
}

/// The length of the names of its extended attributes, such as a default access list.
fn attribute_bytes(directory: &OwnedFd) -> u64 {
    flistxattr(directory, &mut [0u8; 0]).unwrap_or(0) as u64
}

fn named(path: &Path) -> String {
    label(&path.to_string_lossy())
}
