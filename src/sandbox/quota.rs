//! A project quota on a sandbox's build directory.
//!
//! Its outputs get none, since they would take the project into the store.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use governor::feature::MIB;
use governor::{Id, Workplace};
use nix::errno::Errno;
use rustix::fs::OFlags;
use rustix::ioctl::{Getter, Opcode, Setter, ioctl, opcode};

use super::inside::find;
use crate::host::Process;

/// Far from the numbers that people choose.
const PROJECTS: Range<u32> = 0x6267_0000..0x6268_0000;
const PROJECTS_TRIED: usize = 64;
/// So that a build which meets the quota is past its cap, and is told so.
const SLACK: u64 = 4 * MIB;

/// The kernel's `fsxattr`.
type Attributes = [u32; 7];
const FLAGS_AT: usize = 0;
const PROJECT_AT: usize = 3;
const INHERIT_PROJECT: u32 = 0x200;
const GET_ATTRIBUTES: Opcode = opcode::read::<Attributes>(b'X', 31);
const SET_ATTRIBUTES: Opcode = opcode::write::<Attributes>(b'X', 32);
const PROJECT_QUOTA: libc::c_int = 2;
const QUOTA_BLOCK_BYTES: u64 = 1024;

/// Dropping it lifts the limit.
pub struct Quota {
    directory: OwnedFd,
    project: u32,
}

impl Quota {
    /// Fails where there are no project quotas, or the operator has set one.
    pub fn set(sandbox: &Process, workplace: &Workplace, id: Id, cap: u64) -> io::Result<Self> {
        let directory = find(&sandbox.root()?, &workplace.build_directory, OFlags::DIRECTORY)?;
        let mut attributes = read_attributes(&directory)?;
        let project = match attributes[PROJECT_AT] {
            0 => unused_project(&directory, id)?,
            earlier if PROJECTS.contains(&earlier) => earlier,
            _ => return Err(io::ErrorKind::AlreadyExists.into()),
        };
        let quota = Self { directory, project };
        control(&quota.directory, libc::Q_SETQUOTA, project, cap + SLACK)?;
        attributes[FLAGS_AT] |= INHERIT_PROJECT;
        attributes[PROJECT_AT] = project;
        write_attributes(&quota.directory, attributes).map(|()| quota)
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        let _ = control(&self.directory, libc::Q_SETQUOTA, self.project, 0);
    }
}

/// A directory that was kept after a failure still has its project.
fn unused_project(directory: &OwnedFd, id: Id) -> io::Result<u32> {
    let count = u64::from(PROJECTS.end - PROJECTS.start);
    let candidates = (id..).map(|number| PROJECTS.start + (number % count) as u32);
    for project in candidates.take(PROJECTS_TRIED) {
        match control(directory, libc::Q_GETQUOTA, project, 0) {
            Ok(libc::dqblk { dqb_curinodes: 0, .. }) | Err(Errno::ENOENT) => return Ok(project),
            other => drop(other?),
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

#[allow(unsafe_code)]
fn control(
    directory: &OwnedFd,
    command: libc::c_int,
    project: u32,
    limit_bytes: u64,
) -> Result<libc::dqblk, Errno> {
    let command = libc::QCMD(command, PROJECT_QUOTA);
    // SAFETY: a `dqblk` has only integers, and both commands read or write one through the pointer.
    unsafe {
        let mut quota: libc::dqblk = std::mem::zeroed();
        (quota.dqb_bhardlimit, quota.dqb_valid) =
            (limit_bytes / QUOTA_BLOCK_BYTES, libc::QIF_BLIMITS);
        let descriptor = directory.as_raw_fd();
        let result =
            libc::syscall(libc::SYS_quotactl_fd, descriptor, command, project, &raw mut quota);
        Errno::result(result).map(|_| quota)
    }
}

#[allow(unsafe_code)]
fn read_attributes(directory: &OwnedFd) -> io::Result<Attributes> {
    // SAFETY: this request writes one `fsxattr`.
    Ok(unsafe { ioctl(directory, Getter::<GET_ATTRIBUTES, Attributes>::new()) }?)
}

#[allow(unsafe_code)]
fn write_attributes(directory: &OwnedFd, attributes: Attributes) -> io::Result<()> {
    // SAFETY: this request reads one `fsxattr`.
    Ok(unsafe { ioctl(directory, Setter::<SET_ATTRIBUTES, Attributes>::new(attributes)) }?)
}
