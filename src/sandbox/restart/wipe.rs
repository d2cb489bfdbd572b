//! Putting a sandbox's files, IPC objects and next pid back as they were.
//!
//! No process of the build runs meanwhile. Whatever removes or writes is done by a thread that has
//! become the build's user for good, with no capability. It starts from the pinned directories,
//! follows no link and enters no mount.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::ForkResult;
use rustix::fs::{
    AtFlags, Gid, Mode, OFlags, ResolveFlags, Uid, chmodat, fchmod, openat, openat2, unlinkat,
};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::thread::{self, CapabilitySet, CapabilitySets, ThreadNameSpaceType};

use super::files::names_in;
use super::{Beginning, Directory, User};
use crate::host::{self, AtPath, Process};
use crate::sandbox::inside::{is_mount, look};

const LAST_PID: &str = "/proc/sys/kernel/ns_last_pid";

/// Checks that the agent and the kernel allow a wipe. The systemd unit of an earlier release does
/// not.
pub(super) fn check(sandbox: &Process) -> Result<()> {
    static HAS_PASSED: OnceLock<()> = OnceLock::new();
    if HAS_PASSED.get().is_none() {
        let needed = CapabilitySet::SETUID | CapabilitySet::SETGID;
        let may_change_users = thread::capabilities(None)?.effective.contains(needed);
        ensure!(may_change_users, "the agent may not change users");
        File::options().write(true).open(LAST_PID).at(Path::new(LAST_PID))?;
        ensure!(Path::new("/proc/sysvipc").exists(), "the kernel lists no IPC objects");
        in_namespaces_of(sandbox, || Ok(message_queues()?))
            .context("the agent cannot reach its IPC objects")?;
        HAS_PASSED.get_or_init(|| ());
    }
    Ok(())
}

pub(super) fn wipe(sandbox: &Process, beginning: &Beginning, pins: &[OwnedFd]) -> Result<()> {
    let (user, files) = (&beginning.start.user, &beginning.files);
    in_namespaces_of(sandbox, || {
        swap_last_pid(Some(beginning.last_pid))?;
        let queues = message_queues()?;
        become_user(user)?;
        remove_system_v_objects()?;
        empty(&queues, &[])?;
        let mut directories = files.directories.iter().zip(pins);
        Ok(directories.try_for_each(|(it, pin)| restore(it, pin, user).at(&it.stamp.path))?)
    })
}

fn in_namespaces_of<T: Send>(
    sandbox: &Process,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let kinds = ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION | ThreadNameSpaceType::PROCESS_ID;
    host::on_own_thread("wipe", || {
        thread::move_into_thread_name_spaces(sandbox.as_fd(), kinds)?;
        work()
    })?
}

/// The last pid that the sandbox's namespace gave out. That is 1, unless its daemon is not root and
/// has started a process there first.
pub(super) fn last_pid(sandbox: &Process) -> Result<u32> {
    let has_had_children = sandbox.stat()?.cminflt > 0;
    if has_had_children { in_namespaces_of(sandbox, || swap_last_pid(None)) } else { Ok(1) }
}

/// Sets the namespace's last pid to `new`, or leaves it, and returns the old value. The setting
/// applies to the writer's own PID namespace, which only a new process can enter, so we fork. The
/// child's pid gives the old value, and its exit status carries that back, up to 255.
#[allow(unsafe_code)]
fn swap_last_pid(new: Option<u32>) -> Result<u32> {
    let setting = File::options().write(true).open(LAST_PID)?;
    // SAFETY: the child makes three system calls, and takes no lock and no memory.
    let ForkResult::Parent { child } = (unsafe { nix::unistd::fork() })? else {
        let (old, mut text) = (std::process::id() - 1, [b' '; 16]);
        let _ = write!(&mut text[..], "{}", new.unwrap_or(old));
        let status = rustix::io::write(setting, &text).map_or(0, |_| old.clamp(1, 255));
        // SAFETY: as above.
        unsafe { libc::_exit(status as i32) }
    };
    loop {
        match waitpid(child, None) {
            Err(Errno::EINTR) => {}
            Ok(WaitStatus::Exited(_, old @ 1..)) => return Ok(old.unsigned_abs()),
            _ => bail!("its next pid cannot be set"),
        }
    }
}

/// A detached mount of the POSIX message queues. A sandbox has no such mount, but can make queues
/// all the same.
fn message_queues() -> io::Result<OwnedFd> {
    let context = fsopen("mqueue", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

fn become_user(user: &User) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    thread::set_thread_groups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from_raw)))?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let none = CapabilitySet::empty();
    Ok(thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?)
}

#[allow(unsafe_code)]
fn remove_system_v_objects() -> io::Result<()> {
    for kind in ["shm", "sem", "msg"] {
        let table = host::read_text(format!("/proc/sysvipc/{kind}"))?;
        for id in table.lines().filter_map(|row| row.split_whitespace().nth(1)?.parse().ok()) {
            // SAFETY: this command reads and writes no memory.
            Errno::result(unsafe {
                match kind {
                    "shm" => libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()),
                    "sem" => libc::semctl(id, 0, libc::IPC_RMID),
                    _ => libc::msgctl(id, libc::IPC_RMID, std::ptr::null_mut()),
                }
            })?;
        }
    }
    Ok(())
}

fn restore(directory: &Directory, pin: &OwnedFd, user: &User) -> io::Result<()> {
    let is_owner = look(pin, "")?.stx_uid == user.uid;
    let set_mode =
        |mode: u32| if is_owner { fchmod(pin, Mode::from_raw_mode(mode)) } else { Ok(()) };
    set_mode(directory.mode | 0o700)?;
    empty(pin, &directory.kept)?;
    for given in &directory.given {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let mut file = File::from(open_beneath(pin, &given.name, flags)?);
        file.write_all(&given.contents)?;
        fchmod(&file, Mode::from_raw_mode(given.mode))?;
    }
    Ok(set_mode(directory.mode)?)
}

/// Removes all but mounts and what is `kept`. It has one directory open at a time, since a build can
/// nest them more deeply than we may have descriptors.
fn empty(top: &OwnedFd, kept: &[PathBuf]) -> io::Result<()> {
    let list =
        |it: &OwnedFd| names_in(it).map(|all| Vec::from_iter(all.into_iter().map(|it| it.0)));
    let mut here = open_beneath(top, Path::new("."), OFlags::DIRECTORY)?;
    let mut left: Vec<PathBuf> = list(&here)?;
    left.retain(|name| !kept.contains(name) && !look(top, name).is_ok_and(|it| is_mount(&it)));
    // For each directory that it is inside: the name, and what is left beside it.
    let mut above: Vec<(PathBuf, Vec<PathBuf>)> = Vec::new();
    loop {
        if let Some(name) = left.pop() {
            match unlinkat(&here, &name, AtFlags::empty()) {
                Err(rustix::io::Errno::ISDIR) => {
                    open_beneath(&here, &name, OFlags::PATH | OFlags::DIRECTORY)?;
                    chmodat(&here, &name, Mode::RWXU, AtFlags::empty())?;
                    here = open_beneath(&here, &name, OFlags::DIRECTORY)?;
                    above.push((name, std::mem::replace(&mut left, list(&here)?)));
                }
                outcome => outcome?,
            }
        } else if let Some((name, beside)) = above.pop() {
            here = openat(&here, "..", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
            unlinkat(&here, &name, AtFlags::REMOVEDIR)?;
            left = beside;
        } else {
            return Ok(());
        }
    }
}

fn open_beneath(directory: &OwnedFd, name: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    Ok(openat2(directory, name, flags | OFlags::CLOEXEC, Mode::empty(), within)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deep_tree_goes_and_what_its_links_lead_to_stays() {
        let (top, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::fs::write(outside.path().join("precious"), "").unwrap();
        std::fs::write(top.path().join("kept"), "").unwrap();
        let pin = OwnedFd::from(File::open(top.path()).unwrap());
        let mut here = pin.try_clone().unwrap();
        for _ in 0..3000 {
            rustix::fs::symlinkat(outside.path(), &here, "link").unwrap();
            rustix::fs::mkdirat(&here, "deeper", Mode::RWXU).unwrap();
            let next = open_beneath(&here, Path::new("deeper"), OFlags::DIRECTORY).unwrap();
            fchmod(&here, Mode::RUSR | Mode::XUSR).unwrap();
            here = next;
        }
        fchmod(&pin, Mode::RWXU).unwrap();
        empty(&pin, &["kept".into()]).unwrap();
        assert_eq!(Vec::from_iter(host::entries(top.path())), [top.path().join("kept")]);
        assert!(outside.path().join("precious").exists());
    }
}
