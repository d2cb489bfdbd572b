//! File systems: what we call them, and how full they are.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Mutex;

use governor::scheduler::Space;
use procfs::process::MountInfos;
use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statvfs, statx};

use super::{Process, lock};

/// Of the file system that has `directory`.
pub fn disk_space(directory: &Path) -> io::Result<Space> {
    let disk = statvfs(directory)?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.f_frsize);
    Ok(Space { size: bytes(disk.f_blocks), free: bytes(disk.f_bavail) })
}

/// Our own mount point for the file system that has `path`, which is in the mount namespace of
/// `process`.
pub fn mount_point_of(path: &Path, process: &Process) -> Option<String> {
    /// By device, with the id of our mount. Reading the lists of mounts would slow each small build.
    static KNOWN: Mutex<BTreeMap<(u32, u32), (String, u64)>> = Mutex::new(BTreeMap::new());
    let look = |path: &Path| cached_stat(CWD, path).ok();
    let is_in_sight = |(mount_point, id): &(String, u64)| {
        look(Path::new(mount_point)).is_some_and(|top| top.stx_mnt_id == *id)
    };
    let file = look(path)?;
    let device = (file.stx_dev_major, file.stx_dev_minor);
    let known = lock(&KNOWN).get(&device).cloned();
    if let Some((mount_point, _)) = known.filter(is_in_sight) {
        return Some(mount_point);
    }
    // Each btrfs subvolume has a device number of its own, and only the list of mounts shows that
    // they are one file system.
    let MountInfos(theirs) = process.parse("mountinfo").ok()?;
    let wanted = theirs.into_iter().find(|it| it.mnt_id as u64 == file.stx_mnt_id)?.majmin;
    let MountInfos(ours) = Process::open(std::process::id()).ok()?.parse("mountinfo").ok()?;
    let same = ours.iter().filter(|it| it.majmin == wanted);
    let named = same.filter_map(|it| Some((it.mount_point.to_str()?.to_owned(), it.mnt_id as u64)));
    let found = named.filter(is_in_sight).min_by_key(|(mount_point, _)| mount_point.len())?;
    lock(&KNOWN).insert(device, found.clone());
    Some(found.0)
}

/// A file's kind, inode and mount, without asking a server that may be dead, or a build's own.
/// CIFS would wait for its server if we wanted a size or a time too.
pub fn cached_stat(directory: impl AsFd, name: &Path) -> io::Result<Statx> {
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::MNT_ID;
    Ok(statx(directory, name, AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, wanted)?)
}
