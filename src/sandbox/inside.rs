//! Looking at a sandbox's files from outside, where its builder cannot lead us astray.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxAttributes, StatxFlags, openat2,
    statx,
};

use crate::host::Process;

pub(super) fn root_of(sandbox: &Process) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let root = rustix::fs::open(sandbox.proc_path("root"), flags, Mode::empty())?;
    sandbox.ensure_alive().map(|()| root)
}

/// As the builder would find it, and through no link.
pub(super) fn find(root: &OwnedFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    Ok(openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), within)?)
}

/// A `statx` that follows no link and asks no FUSE server, so it rings no doorbell.
pub(super) fn look(directory: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    Ok(statx(directory, name, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?)
}

pub(super) fn is_mount(file: &Statx) -> bool {
    file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
}

pub(super) fn kind(file: &Statx) -> FileType {
    FileType::from_raw_mode(file.stx_mode.into())
}
