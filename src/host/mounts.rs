//! Counting and replacing the mounts at one path.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use procfs::process::MountInfos;
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, UnmountFlags, move_mount, unmount};

use super::Process;

/// How many of this type lie on top of each other at `mount_point`, counted from the top.
pub fn stacked_mounts(process: &Process, file_system: &str, mount_point: &Path) -> usize {
    process.parse("mountinfo").map_or(0, |MountInfos(mounts)| {
        let here: Vec<_> = mounts.iter().filter(|it| it.mount_point == mount_point).collect();
        let top = here.iter().find(|it| here.iter().all(|other| other.pid != it.mnt_id));
        std::iter::successors(top, |above| here.iter().find(|it| it.mnt_id == above.pid))
            .take(here.len())
            .take_while(|mount| mount.fs_type == file_system)
            .count()
    })
}

/// Replaces the `stacked` mounts at `path` with the detached mount `tree`. From Linux 6.5 on
/// there is no moment with neither.
pub fn replace_mounts(tree: &OwnedFd, path: &Path, stacked: usize) -> io::Result<()> {
    let attach = |flags: MoveMountFlags| {
        move_mount(tree, "", CWD, path, flags | MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
    };
    let take_top = || unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    for left in (1..=stacked).rev() {
        if left == 1 && attach(MoveMountFlags::MOVE_MOUNT_BENEATH).is_ok() {
            return Ok(take_top()?);
        }
        // A locked mount cannot be removed, so it is covered instead.
        let _ = take_top();
    }
    Ok(attach(MoveMountFlags::empty())?)
}
