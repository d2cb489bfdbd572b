//! Whether a process that rang the doorbell is a build daemon's sandbox.
//!
//! Anyone can make namespaces, and can get a root parent by letting the real one die. What nobody
//! can forge is the owner that the kernel recorded for the user namespace.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use governor::{Origin, Source};
use nix::errno::Errno;
use procfs::process::MountInfo;

use super::declaration::derivation_name;
use crate::host::{self, Process};

/// Whether `pid` is process 1 of a PID namespace below ours.
pub fn is_first_of_its_namespace(pid: u32) -> bool {
    let status = Process::open(pid).and_then(|process| process.status());
    status.is_ok_and(|status| status.is_first_of_its_namespace)
}

/// Nothing, if it is not a sandbox that root or one of `daemon_uids` started.
pub fn examine(
    process: &Process,
    daemon_uids: impl FnOnce() -> Vec<u32>,
) -> io::Result<Option<Origin>> {
    let (owners, status) = (user_namespace_owners(process)?, process.status()?);
    let trusted = match owners[..] {
        // Deeper than this, it is something inside a container or another sandbox. A set-uid
        // helper makes such namespaces for anyone, but a daemon's sandbox is still root when it rings.
        [] | [0] => status.ruid == 0,
        [.., outermost] => daemon_uids().contains(&outermost),
    };
    if !trusted || !status.is_first_of_its_namespace {
        return Ok(None);
    }
    let Some(name) = derivation_of(process)? else { return Ok(None) };
    let root_of = |map: &str| if owners == [0] { start_of_range(process, map) } else { Ok(None) };
    let cgroup_owner = root_of("uid_map")?.zip(root_of("gid_map")?);
    let uid = owners.last().copied().unwrap_or(0);
    Ok(Some(Origin { uid, cgroup_owner, ..origin_of(process, name)? }))
}

/// It counts as Nix's until its declaration is read.
pub fn origin_of(sandbox: &Process, name: String) -> io::Result<Origin> {
    let (process, arrived) = (Some(sandbox.identity()?), host::now());
    Ok(Origin { name, source: Source::Nix, arrived, process, ..Origin::default() })
}

/// The user who has made this sandbox without a daemon. It says nothing of whether to believe it.
pub fn maker_of(process: &Process) -> Option<u32> {
    let is_sandbox = process.status().ok()?.is_first_of_its_namespace;
    derivation_of(process).ok()?.filter(|_| is_sandbox)?;
    user_namespace_owners(process).ok()?.last().copied().filter(|uid| *uid != 0)
}

pub fn derivation_of(sandbox: &Process) -> io::Result<Option<String>> {
    Ok(derivation_among(&String::from_utf8_lossy(&sandbox.read("mountinfo")?)))
}

/// A host can have hundreds of mounts, and the sandbox's own come last.
fn derivation_among(mounts: &str) -> Option<String> {
    mounts.lines().rev().filter_map(|line| MountInfo::from_line(line).ok()).find_map(|mount| {
        derivation_name(&mount.mount_point).or_else(|| derivation_name(Path::new(&mount.root)))
    })
}

/// The first outside id of a map that has more than one.
fn start_of_range(process: &Process, map: &str) -> io::Result<Option<u32>> {
    Ok(match host::numbers_in(&process.read(map)?)[..] {
        [0, outside, count] if count > 1 => Some(outside),
        _ => None,
    })
}

/// Who made each user namespace between the one that owns its PID namespace and ours, innermost
/// first. None of them means that it took privilege in ours.
fn user_namespace_owners(process: &Process) -> io::Result<Vec<u32>> {
    let identity = |namespace: &File| namespace.metadata().map(|file| (file.dev(), file.ino()));
    let ours = identity(&File::open("/proc/self/ns/user")?)?;
    let mut namespace = owning_namespace(&File::open(process.proc_path("ns/pid"))?)?;
    process.ensure_alive()?;
    let mut owners: Vec<u32> = Vec::new();
    while identity(&namespace)? != ours {
        owners.push(owner_uid(&namespace)?);
        namespace = owning_namespace(&namespace)?;
    }
    Ok(owners)
}

#[allow(unsafe_code)]
fn owning_namespace(namespace: &File) -> io::Result<File> {
    // SAFETY: this request takes no argument, and returns a new descriptor that nothing else owns.
    unsafe {
        let descriptor = Errno::result(libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS))?;
        Ok(File::from_raw_fd(descriptor))
    }
}

#[allow(unsafe_code)]
fn owner_uid(namespace: &File) -> io::Result<u32> {
    let (descriptor, mut uid): (i32, libc::uid_t) = (namespace.as_raw_fd(), 0);
    // SAFETY: this request writes one `uid_t` through its argument.
    Errno::result(unsafe { libc::ioctl(descriptor, libc::NS_GET_OWNER_UID, &raw mut uid) })?;
    Ok(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_mounts() {
        let example = "9 8 0:1 /nix/store/0a-b-1.drv.chroot/root /nix/store/0a-b-1.drv.chroot/root rw shared:1 - ext4 /dev/a rw";
        governor::fuzz::text(&[example], |mounts| {
            derivation_among(mounts).inspect(|name| governor::fuzz::assert_plain(name)).is_some()
        });
    }
}
