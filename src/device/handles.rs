//! Looking for open devices among a build's processes. The kernel reports no device's open or
//! close, and cannot revoke a descriptor, so looking is all there is.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use governor::device::DeviceNumber;
use rustix::fs::{CWD, FileType};

/// A virtual machine lives on after the handle that made it is closed.
const KVM: DeviceNumber = DeviceNumber { block: false, major: 10, minor: 232 };

/// How many threads, descriptors and mappings are looked at. A build can make millions.
const MOST_LOOKS: usize = 200_000;

/// Counts descriptors. A device that is only mapped, or only has a virtual machine, counts once.
/// Nothing, if there is too much to look at.
pub fn open_handles(pids: &[u32]) -> Option<BTreeMap<DeviceNumber, u32>> {
    let mut handles: BTreeMap<DeviceNumber, u32> = BTreeMap::new();
    let mut looks_left = MOST_LOOKS;
    for pid in pids {
        for (number, count) in handles_of_process(*pid, &mut looks_left)? {
            *handles.entry(number).or_default() += count;
        }
    }
    Some(handles)
}

fn entries(directory: impl AsRef<Path>, looks_left: &mut usize) -> Option<Vec<PathBuf>> {
    let paths: Vec<PathBuf> = crate::host::entries(directory).take(*looks_left).collect();
    *looks_left = looks_left.checked_sub(paths.len() + 1)?;
    Some(paths)
}

/// Each thread is asked, since the first may have exited and others may have tables of their own.
fn handles_of_process(pid: u32, looks_left: &mut usize) -> Option<BTreeMap<DeviceNumber, u32>> {
    let mut most: BTreeMap<DeviceNumber, u32> = BTreeMap::new();
    let is_virtual_machine = |it: PathBuf| it.to_string_lossy().starts_with("anon_inode:kvm-");
    let mut mappings: Vec<PathBuf> = Vec::new();
    for thread in entries(format!("/proc/{pid}/task"), looks_left)? {
        if mappings.is_empty() {
            let own = Path::new("/proc").join(thread.file_name().unwrap_or_default());
            mappings = entries(own.join("map_files"), looks_left)?;
        }
        let mut counts: BTreeMap<DeviceNumber, u32> = BTreeMap::new();
        for link in entries(thread.join("fd"), looks_left)? {
            if let Some(number) = device_behind(&link) {
                *counts.entry(number).or_default() += 1;
            } else if fs::read_link(&link).is_ok_and(is_virtual_machine) {
                most.entry(KVM).or_insert(1);
            }
        }
        for (number, count) in counts {
            most.insert(number, count.max(most.get(&number).copied().unwrap_or(0)));
        }
    }
    for number in mappings.iter().filter_map(|link| device_behind(link)) {
        most.entry(number).or_insert(1);
    }
    Some(most)
}

pub(super) fn device_behind(link: &Path) -> Option<DeviceNumber> {
    let file = crate::host::cached_stat(CWD, link).ok()?;
    let block = match FileType::from_raw_mode(file.stx_mode.into()) {
        FileType::CharacterDevice => false,
        FileType::BlockDevice => true,
        _ => return None,
    };
    Some(DeviceNumber { block, major: file.stx_rdev_major, minor: file.stx_rdev_minor })
}
