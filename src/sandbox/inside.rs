//! Looking at a sandbox's files from outside, where its builder cannot lead us astray.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxAttributes};

/// As the builder would find it, and through no link.
pub(super) fn find(root: &OwnedFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    Ok(fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), within)?)
}

/// It follows no link, and rings no doorbell.
pub(super) fn look(directory: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    Ok(fs::statx(directory, name, flags, fs::StatxFlags::BASIC_STATS | fs::StatxFlags::MNT_ID)?)
}

pub(super) fn is_mount(file: &Statx) -> bool {
    file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
}

pub(super) fn kind(file: &Statx) -> FileType {
    FileType::from_raw_mode(file.stx_mode.into())
}
