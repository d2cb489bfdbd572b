//! Looking for open devices among a build's processes. The kernel reports no device's open or
//! close, and cannot revoke a descriptor, so looking is all there is.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use crate::cgroup::DeviceNumber;

/// A virtual machine lives on after the handle that made it is closed.
const KVM: DeviceNumber = DeviceNumber { block: false, major: 10, minor: 232 };

/// Counts descriptors. A device that is only mapped, or only has a virtual machine, counts once.
pub fn open_handles(pids: &[u32]) -> BTreeMap<DeviceNumber, u32> {
    let links = |kind: &'static str| {
        pids.iter()
            .filter_map(move |pid| fs::read_dir(format!("/proc/{pid}/{kind}")).ok())
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    };
    let mut handles: BTreeMap<DeviceNumber, u32> = BTreeMap::new();
    let mut in_use: Vec<DeviceNumber> =
        links("map_files").filter_map(|link| device_behind(&link)).collect();
    for link in links("fd") {
        if let Some(number) = device_behind(&link) {
            *handles.entry(number).or_default() += 1;
        } else if fs::read_link(&link)
            .is_ok_and(|target| target.to_string_lossy().starts_with("anon_inode:kvm-"))
        {
            in_use.push(KVM);
        }
    }
    for number in in_use {
        handles.entry(number).or_insert(1);
    }
    handles
}

fn device_behind(link: &Path) -> Option<DeviceNumber> {
    // Not asking the file system, which may be one that the build serves and never answers.
    let file = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
    let block = match FileType::from_raw_mode(file.stx_mode.into()) {
        FileType::CharacterDevice => false,
        FileType::BlockDevice => true,
        _ => return None,
    };
    Some(DeviceNumber { block, major: file.stx_rdev_major, minor: file.stx_rdev_minor })
}
