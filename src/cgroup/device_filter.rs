//! Denying devices by number, so that a build cannot reach one through a bind mount, a link or a
//! new node.

use std::fs::File;
use std::io;

use governor::device::DeviceNumber;

use super::bpf::{self, DEVICE_HOOK, Instruction};
use super::{Branch, Cgroup};
use crate::host::AtPath;

impl Cgroup {
    /// Replaces the earlier filter. `allowed` is only for v1, where a denial stays until it is
    /// lifted.
    pub fn filter_devices(
        &self,
        denied: &[DeviceNumber],
        allowed: &[DeviceNumber],
    ) -> io::Result<()> {
        let Some(branch) = self.branch("devices") else {
            return filter_with_program(self.unified().ok_or(io::ErrorKind::Unsupported)?, denied);
        };
        for (file, numbers) in [("devices.deny", denied), ("devices.allow", allowed)] {
            for DeviceNumber { block, major, minor } in numbers {
                let kind = if *block { 'b' } else { 'c' };
                branch.write(file, &format!("{kind} {major}:{minor} rwm"))?;
            }
        }
        Ok(())
    }

    pub fn can_filter_devices(&self) -> io::Result<()> {
        match (self.branch("devices"), self.unified()) {
            (Some(_), _) => Ok(()),
            (None, Some(_)) => bpf::load_device_filter(&program(&[])).map(drop),
            (None, None) => Err(io::Error::other("no cgroup hierarchy can filter them")),
        }
    }
}

/// The new program goes on before the old comes off, so there is no moment without a filter.
fn filter_with_program(branch: &Branch, denied: &[DeviceNumber]) -> io::Result<()> {
    let cgroup = File::open(&branch.directory).at(&branch.directory)?;
    let earlier = bpf::attached(&cgroup, DEVICE_HOOK)?;
    bpf::attach(&cgroup, DEVICE_HOOK, &bpf::load_device_filter(&program(denied))?)?;
    earlier.into_iter().try_for_each(|id| bpf::detach(&cgroup, DEVICE_HOOK, id))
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
        let (high, low) =
            if cfg!(target_endian = "little") { (source, target) } else { (target, source) };
        Instruction { opcode, registers: (high << 4) | low, offset, immediate }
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
