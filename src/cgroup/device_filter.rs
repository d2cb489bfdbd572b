//! Denying devices by number, so that no path to them helps: not a bind, a link or a new node.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cgroups_rs::fs::devices::{DevicePermissions, DeviceType, DevicesController};
use serde::{Deserialize, Serialize};

use super::{Branch, Cgroup};
use crate::host::AtPath;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub block: bool,
    pub major: u32,
    pub minor: u32,
}

impl Cgroup {
    /// Replaces the earlier filter. `allowed` only matters for what that one denied.
    pub fn filter_devices(
        &self,
        denied: &[DeviceNumber],
        allowed: &[DeviceNumber],
    ) -> io::Result<()> {
        match (self.branch("devices"), self.unified()) {
            (Some(branch), _) => {
                filter_with_controller(branch, denied, allowed).map_err(io::Error::other)
            }
            (None, Some(branch)) => filter_with_program(branch, denied),
            (None, None) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    pub fn can_filter_devices(&self) -> io::Result<()> {
        match (self.branch("devices"), self.unified()) {
            (Some(_), _) => Ok(()),
            (None, Some(_)) => load(&program(&[])).map(drop),
            (None, None) => Err(io::Error::other("no cgroup hierarchy can filter them")),
        }
    }
}

fn filter_with_controller(
    branch: &Branch,
    denied: &[DeviceNumber],
    allowed: &[DeviceNumber],
) -> cgroups_rs::fs::error::Result<()> {
    let devices = DevicesController::new(branch.directory.clone(), branch.directory.clone());
    let kind =
        |number: &DeviceNumber| if number.block { DeviceType::Block } else { DeviceType::Char };
    let everything = DevicePermissions::all();
    for number in denied {
        devices.deny_device(kind(number), number.major.into(), number.minor.into(), &everything)?;
    }
    allowed.iter().try_for_each(|number| {
        devices.allow_device(kind(number), number.major.into(), number.minor.into(), &everything)
    })
}

// From linux/bpf.h.
const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_DETACH: u32 = 9;
const PROG_GET_FD_BY_ID: u32 = 13;
const PROG_QUERY: u32 = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
const ALLOW_MULTI: u32 = 2;
const MAX_PROGRAMS_ON_A_CGROUP: usize = 64;

/// An attached program belongs to the cgroup, so it outlives the agent. The new one goes on before
/// the old comes off, and while both are there a device must pass both.
fn filter_with_program(branch: &Branch, denied: &[DeviceNumber]) -> io::Result<()> {
    let cgroup = File::open(&branch.directory).at(&branch.directory)?;
    let earlier = attached_programs(&cgroup)?;
    let change = |command: u32, program: &OwnedFd, flags: u32| {
        let mut attributes = Attributes::default();
        attributes.set(&[
            cgroup.as_raw_fd().unsigned_abs(),
            program.as_raw_fd().unsigned_abs(),
            ATTACH_CGROUP_DEVICE,
            flags,
        ]);
        attributes.call(command).map(drop)
    };
    change(PROG_ATTACH, &load(&program(denied))?, ALLOW_MULTI)?;
    earlier.iter().try_for_each(|program| change(PROG_DETACH, program, 0))
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: u32,
}

/// Returns 0 for a denied device and 1 for any other. Register 1 points at three words: the access
/// and the type in the low half, the major, and the minor.
fn program(denied: &[DeviceNumber]) -> Vec<Instruction> {
    const LOAD_WORD: u8 = 0x61;
    const AND: u8 = 0x57;
    const SKIP_UNLESS_EQUAL: u8 = 0x55;
    const SET: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    let instruction = |opcode: u8, target: u8, source: u8, offset: i16, immediate: u32| {
        let registers = if cfg!(target_endian = "little") {
            (source << 4) | target
        } else {
            (target << 4) | source
        };
        Instruction { opcode, registers, offset, immediate }
    };
    let verdict = |allow: u32| [instruction(SET, 0, 0, 0, allow), instruction(EXIT, 0, 0, 0, 0)];
    let mut code: Vec<Instruction> = vec![
        instruction(LOAD_WORD, 2, 1, 0, 0),
        instruction(AND, 2, 0, 0, 0xffff),
        instruction(LOAD_WORD, 3, 1, 4, 0),
        instruction(LOAD_WORD, 4, 1, 8, 0),
    ];
    for number in denied {
        code.push(instruction(SKIP_UNLESS_EQUAL, 2, 0, 4, if number.block { 1 } else { 2 }));
        code.push(instruction(SKIP_UNLESS_EQUAL, 3, 0, 3, number.major));
        code.push(instruction(SKIP_UNLESS_EQUAL, 4, 0, 2, number.minor));
        code.extend(verdict(0));
    }
    code.extend(verdict(1));
    code
}

fn load(code: &[Instruction]) -> io::Result<OwnedFd> {
    let mut attributes = Attributes::default();
    attributes.set(&[PROG_TYPE_CGROUP_DEVICE, code.len() as u32]);
    attributes.point(2, code.as_ptr());
    attributes.point(4, c"MIT".as_ptr());
    attributes.open(PROG_LOAD)
}

fn attached_programs(cgroup: &File) -> io::Result<Vec<OwnedFd>> {
    const COUNT: usize = 6;
    let mut ids = [0u32; MAX_PROGRAMS_ON_A_CGROUP];
    let mut query = Attributes::default();
    query.set(&[cgroup.as_raw_fd().unsigned_abs(), ATTACH_CGROUP_DEVICE]);
    query.point(4, ids.as_mut_ptr());
    query.0[COUNT] = MAX_PROGRAMS_ON_A_CGROUP as u32;
    query.call(PROG_QUERY)?;
    let open = |id: &u32| {
        let mut attributes = Attributes::default();
        attributes.set(&[*id]);
        attributes.open(PROG_GET_FD_BY_ID)
    };
    ids.iter().take(query.0[COUNT] as usize).map(open).collect()
}

/// `union bpf_attr` as words. It is longer than any command here uses, because a query also writes
/// to fields that newer kernels have added.
#[derive(Default)]
#[repr(C, align(8))]
struct Attributes([u32; 32]);

#[allow(unsafe_code)]
impl Attributes {
    fn set(&mut self, first_words: &[u32]) {
        self.0.iter_mut().zip(first_words).for_each(|(word, value)| *word = *value);
    }

    fn point<T>(&mut self, word: usize, target: *const T) {
        let address = target.expose_provenance() as u64;
        let halves = [address as u32, (address >> 32) as u32];
        (self.0[word], self.0[word + 1]) = if cfg!(target_endian = "little") {
            (halves[0], halves[1])
        } else {
            (halves[1], halves[0])
        };
    }

    fn call(&mut self, command: u32) -> io::Result<i32> {
        // SAFETY: `self` is as long as the size passed. The two callers that put pointers in it
        // point at buffers that outlive this call and are as long as the counts beside them.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), size_of::<Self>())
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
    }

    fn open(&mut self, command: u32) -> io::Result<OwnedFd> {
        // SAFETY: both commands that come here return a new descriptor, which nothing else owns.
        self.call(command).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
    }
}
