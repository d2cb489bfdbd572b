//! Adding mounts to another process's namespace, and taking them away.
//!
//! A running build may change its own file system as we go. So each path is walked one name at a
//! time from its root, no link is followed, and the mount goes onto the descriptor that we found.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid, chownat, fstat, mkdirat, mknodat, openat,
    unlinkat,
};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces};

use crate::gate::FILE_SYSTEM_TYPE;
use crate::host::{AtPath, Process, on_own_thread, replace_mounts, stacked_mounts};

const CLONE_TREE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE
    .union(OpenTreeFlags::OPEN_TREE_CLOEXEC)
    .union(OpenTreeFlags::AT_RECURSIVE);

const DIRECTORY: u32 = libc::S_IFDIR | 0o755;
/// What we make to mount on has a mode that nothing else has, so that it can be taken away again.
const PLACEHOLDER_DIRECTORY: u32 = libc::S_IFDIR | 0o1755;
const PLACEHOLDER_FILE: u32 = libc::S_IFREG;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bind {
    /// In our namespace.
    pub source: PathBuf,
    /// In theirs. It is created if need be, and covers what is there.
    pub target: PathBuf,
    pub read_only: bool,
}

/// Takes away the topmost mount at each of `remove`, then makes each of `add`, with its outcome.
pub fn change_mounts(
    process: &Process,
    remove: &[&Path],
    add: &[&Bind],
) -> io::Result<Vec<io::Result<()>>> {
    let trees: Vec<io::Result<OwnedFd>> =
        add.iter().map(|bind| detached_copy(bind).at(&bind.source)).collect();
    within(process, |root| {
        // One is gone already if the build has removed it.
        remove.iter().for_each(|target| drop(take_away(root, target)));
        let attach = |(bind, tree): (&&Bind, io::Result<OwnedFd>)| {
            attach(root, &tree?, &bind.target).at(&bind.target)
        };
        Ok(add.iter().zip(trees).map(attach).collect())
    })
}

/// Puts `bind` in the place of the gates' mounts that `process` has at its target, which exists.
pub fn rebind(process: &Process, bind: &Bind) -> io::Result<()> {
    let tree = detached_copy(bind).at(&bind.source)?;
    let stacked = stacked_mounts(process, FILE_SYSTEM_TYPE, &bind.target);
    within(process, |root| {
        let (_, name) = enter_parent(root, &bind.target)?;
        replace_mounts(&tree, Path::new(name), stacked).at(&bind.target)
    })
}

/// Runs `work` in the mount namespace of `process`, and gives it that process's root.
fn within<T: Send>(
    process: &Process,
    work: impl FnOnce(&OwnedFd) -> io::Result<T> + Send,
) -> io::Result<T> {
    let root = process.root()?;
    on_own_thread("mount", || enter_mount_namespace(process).and_then(|()| work(&root)))?
}

/// One process from each mount namespace that has a gate's mount at `mount_point`.
pub fn processes_with_gate_mount(mount_point: &Path) -> Vec<Process> {
    let mut seen: BTreeSet<PathBuf> = BTreeSet::new();
    let is_first_in_namespace =
        |it: &Process| it.proc_path("ns/mnt").read_link().is_ok_and(|name| seen.insert(name));
    let firsts = Process::all().filter(is_first_in_namespace);
    firsts.filter(|process| has_gate_mount(process, mount_point)).collect()
}

pub fn has_gate_mount(process: &Process, mount_point: &Path) -> bool {
    stacked_mounts(process, FILE_SYSTEM_TYPE, mount_point) > 0
}

#[allow(unsafe_code)]
fn enter_mount_namespace(process: &Process) -> io::Result<()> {
    // SAFETY: only the root and working directory are unshared; descriptors stay common.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS)? };
    Ok(move_into_thread_name_spaces(process.as_fd(), ThreadNameSpaceType::MOUNT)?)
}

/// The copy is private, or removing it from the sandbox could propagate back to the host.
fn detached_copy(bind: &Bind) -> io::Result<OwnedFd> {
    let tree = open_tree(CWD, &bind.source, CLONE_TREE)?;
    let read_only = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
    set_attributes(&tree, if bind.read_only { read_only } else { 0 }, 0)?;
    Ok(tree)
}

#[allow(unsafe_code)]
fn set_attributes(tree: &OwnedFd, attr_set: u64, attr_clr: u64) -> io::Result<()> {
    let attributes =
        libc::mount_attr { attr_set, attr_clr, propagation: libc::MS_PRIVATE as _, userns_fd: 0 };
    let (tree, flags) = (tree.as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
    let (pointer, size) = (&raw const attributes, size_of_val(&attributes));
    // SAFETY: the path is an empty C string, and `attributes` is as long as the size passed.
    let result =
        unsafe { libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), flags, pointer, size) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn attach(root: &OwnedFd, tree: &OwnedFd, target: &Path) -> io::Result<()> {
    let is_directory = FileType::from_raw_mode(fstat(tree)?.st_mode).is_dir();
    let (parent, name) =
        walk(root, target, |parent, name| open_or_create(parent, name, DIRECTORY))?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    let placeholder = if is_directory { PLACEHOLDER_DIRECTORY } else { PLACEHOLDER_FILE };
    Ok(move_mount(tree, "", open_or_create(&parent, name, placeholder)?, "", flags)?)
}

/// Makes the directory that has `target` the working directory.
fn enter_parent<'a>(root: &OwnedFd, target: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
    let (parent, name) = walk(root, target, |parent, name| Ok(open_entry(parent, name)?))?;
    rustix::process::fchdir(&parent)?;
    Ok((parent, name))
}

fn take_away(root: &OwnedFd, target: &Path) -> io::Result<()> {
    let (parent, name) = enter_parent(root, target)?;
    unmount(name, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
    let left = fstat(open_entry(&parent, name)?)?;
    let flags = match (left.st_mode, left.st_size) {
        (PLACEHOLDER_FILE, 0) => AtFlags::empty(),
        (PLACEHOLDER_DIRECTORY, _) => AtFlags::REMOVEDIR,
        _ => return Ok(()),
    };
    with_write_access(&parent, |parent| unlinkat(parent, name, flags))?;
    Ok(())
}

/// Opens each directory on the way with `step`. Returns the last, and the name of `target` in it.
fn walk<'a>(
    root: &OwnedFd,
    target: &'a Path,
    step: impl Fn(&OwnedFd, &OsStr) -> io::Result<OwnedFd>,
) -> io::Result<(OwnedFd, &'a OsStr)> {
    let names: Vec<&OsStr> = target.iter().filter(|name| *name != "/").collect();
    let is_plain = names.iter().all(|name| *name != "." && *name != "..");
    let (last, parents) = names.split_last().filter(|_| is_plain).ok_or(Errno::INVAL)?;
    Ok((parents.iter().try_fold(root.try_clone()?, |parent, name| step(&parent, name))?, last))
}

fn open_entry(directory: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn open_or_create(directory: &OwnedFd, name: &OsStr, mode: u32) -> io::Result<OwnedFd> {
    let is_directory = FileType::from_raw_mode(mode).is_dir();
    match open_entry(directory, name) {
        Err(Errno::NOENT) => {}
        found => return Ok(found?),
    }
    let owner = fstat(directory)?;
    rustix::process::umask(Mode::empty());
    with_write_access(directory, |directory| {
        if is_directory {
            mkdirat(directory, name, Mode::from_raw_mode(mode))?;
        } else {
            mknodat(directory, name, FileType::RegularFile, Mode::empty(), 0)?;
        }
        // A daemon that is not root must still be able to delete the sandbox.
        let created = open_entry(directory, name)?;
        if fstat(&created)?.st_nlink > 1 && !is_directory {
            return Err(Errno::EXIST);
        }
        let (uid, gid) = (Uid::from_raw(owner.st_uid), Gid::from_raw(owner.st_gid));
        chownat(created, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)
    })?;
    Ok(open_entry(directory, name)?)
}

/// Guix makes a sandbox's root read-only; a writable copy of the mount shows the same directory.
fn with_write_access(
    directory: &OwnedFd,
    change: impl Fn(&OwnedFd) -> Result<(), Errno>,
) -> io::Result<()> {
    let outcome = change(directory);
    if outcome != Err(Errno::ROFS) {
        return Ok(outcome?);
    }
    let copy = open_tree(directory, "", CLONE_TREE | OpenTreeFlags::AT_EMPTY_PATH)?;
    set_attributes(&copy, 0, libc::MOUNT_ATTR_RDONLY)?;
    Ok(change(&copy)?)
}
