//! The BPF programs of a cgroup. An attached program belongs to the cgroup, so it outlives the agent.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

// From linux/bpf.h.
const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_DETACH: u32 = 9;
const PROG_GET_FD_BY_ID: u32 = 13;
const PROG_QUERY: u32 = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ALLOW_MULTI: u32 = 2;
const MAX_PROGRAMS_ON_A_HOOK: usize = 64;

/// A place at which the kernel runs a cgroup's programs.
pub(super) type Hook = u32;
pub(super) const DEVICE_HOOK: Hook = 6;
pub(super) const PACKET_HOOKS: [Hook; 2] = [0, 1];

/// The hooks for packets, sockets, devices, sysctl and security modules. The other numbers are not
/// cgroup hooks, and the kernel would take a cgroup's descriptor for something else.
pub(super) fn hooks() -> impl Iterator<Item = Hook> {
    [0..=3, 6..=6, 8..=15, 18..=22, 29..=32, 34..=34, 43..=43, 49..=53].into_iter().flatten()
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Instruction {
    pub opcode: u8,
    pub registers: u8,
    pub offset: i16,
    pub immediate: u32,
}

pub(super) fn load_device_filter(code: &[Instruction]) -> io::Result<OwnedFd> {
    let header = [PROG_TYPE_CGROUP_DEVICE, code.len() as u32];
    let words = [header, address(code.as_ptr()), address(c"MIT".as_ptr())];
    Attributes::of(words.as_flattened()).open(PROG_LOAD)
}

/// The ids of the cgroup's own programs, without those that it inherits.
pub(super) fn attached(cgroup: &File, hook: Hook) -> io::Result<Vec<u32>> {
    const COUNT: usize = 6;
    let mut ids = [0u32; MAX_PROGRAMS_ON_A_HOOK];
    let [low, high] = address(ids.as_mut_ptr());
    let mut query = Attributes::of(&[number(cgroup), hook, 0, 0, low, high, ids.len() as u32]);
    query.call(PROG_QUERY)?;
    Ok(ids.into_iter().take(query.0[COUNT] as usize).collect())
}

pub(super) fn open(id: u32) -> io::Result<OwnedFd> {
    Attributes::of(&[id]).open(PROG_GET_FD_BY_ID)
}

/// Adds the program beside those that are attached. An access must then pass all of them.
pub(super) fn attach(cgroup: &File, hook: Hook, program: &OwnedFd) -> io::Result<()> {
    let words = [number(cgroup), number(program), hook, ALLOW_MULTI];
    Attributes::of(&words).call(PROG_ATTACH).map(drop)
}

pub(super) fn detach(cgroup: &File, hook: Hook, id: u32) -> io::Result<()> {
    let program = open(id)?;
    Attributes::of(&[number(cgroup), number(&program), hook]).call(PROG_DETACH).map(drop)
}

fn number(descriptor: &impl AsRawFd) -> u32 {
    descriptor.as_raw_fd().unsigned_abs()
}

/// A pointer as two words, in the order in which they lie in memory.
fn address<T>(target: *const T) -> [u32; 2] {
    let address = target.expose_provenance() as u64;
    let (low, high) = (address as u32, (address >> 32) as u32);
    if cfg!(target_endian = "little") { [low, high] } else { [high, low] }
}

/// `union bpf_attr` as words. It is longer than any command here uses, because a query also writes
/// to fields that newer kernels have added.
#[repr(C, align(8))]
struct Attributes([u32; 32]);

#[allow(unsafe_code)]
impl Attributes {
    fn of(first_words: &[u32]) -> Self {
        Self(std::array::from_fn(|index| first_words.get(index).copied().unwrap_or(0)))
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
