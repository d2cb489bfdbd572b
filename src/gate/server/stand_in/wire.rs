//! As much of FUSE as a doorbell needs, in the layouts of linux/fuse.h. fuser cannot serve a
//! connection whose handshake another process has made.

use fuser::Errno;

use crate::gate;
use crate::gate::server::inodes::{DOORBELL, FULL, FULL_NUMBER, ROOT};

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const STATFS: u32 = 17;
const ACCESS: u32 = 34;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;
const NOTIFY_RESEND: i32 = 7;

const REQUEST_HEADER_BYTES: usize = 40;
const REPLY_HEADER_BYTES: usize = 16;
const STATFS_BYTES: usize = 80;

#[derive(Debug)]
pub(super) struct Question {
    unique: u64,
    pub thread: u32,
    pub is_look_at_doorbell: bool,
    /// The body of the reply.
    pub answer: Result<Vec<u8>, Errno>,
}

impl Question {
    /// Nothing, for a message that takes no reply. Grants look as they would on a dead mount.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let (header, body) = message.split_at_checked(REQUEST_HEADER_BYTES)?;
        let word = |at: usize| Some(u32::from_ne_bytes(*header.get(at..)?.first_chunk()?));
        let long = |at: usize| Some(u64::from_ne_bytes(*header.get(at..)?.first_chunk()?));
        let is_named = |name: &str| body.strip_suffix(b"\0") == Some(name.as_bytes());
        // The zeroes are generations and lifetimes: nothing may be cached.
        let entry = |inode: u64| [&inode.to_ne_bytes()[..], &[0; 32], &attributes(inode)].concat();
        let (opcode, inode) = (word(4)?, long(16)?);
        let answer = match (opcode, inode) {
            (FORGET | BATCH_FORGET | INTERRUPT, _) => return None,
            (LOOKUP, ROOT) if is_named(gate::DOORBELL) => Ok(entry(DOORBELL)),
            (LOOKUP, ROOT) if is_named(gate::FULL) => Ok(entry(FULL)),
            (LOOKUP, DOORBELL) => Err(Errno::ENOENT),
            (GETATTR, ROOT | DOORBELL | FULL) => Ok([vec![0; 16], attributes(inode)].concat()),
            (STATFS, ROOT | DOORBELL | FULL) => Ok(vec![0; STATFS_BYTES]),
            (ACCESS, ROOT | DOORBELL | FULL) => Ok(Vec::new()),
            _ => Err(Errno::ENOTCONN),
        };
        let is_look_at_doorbell =
            answer.is_ok() && matches!((opcode, inode), (LOOKUP, _) | (GETATTR, DOORBELL | FULL));
        Some(Self { unique: long(8)?, thread: word(32)?, is_look_at_doorbell, answer })
    }

    pub fn reply(&self) -> Vec<u8> {
        match &self.answer {
            Ok(body) => message(self.unique, 0, body),
            Err(errno) => message(self.unique, -errno.code(), &[]),
        }
    }
}

/// Has the kernel ask again whatever has been read and not answered.
pub(super) fn resend() -> Vec<u8> {
    message(0, NOTIFY_RESEND, &[])
}

fn message(unique: u64, code: i32, body: &[u8]) -> Vec<u8> {
    let length = (REPLY_HEADER_BYTES + body.len()) as u32;
    [&length.to_ne_bytes()[..], &code.to_ne_bytes(), &unique.to_ne_bytes(), body].concat()
}

fn attributes(inode: u64) -> Vec<u8> {
    let (mode, device): (u32, u64) = match inode {
        FULL => (libc::S_IFCHR | 0o666, rustix::fs::makedev(FULL_NUMBER.major, FULL_NUMBER.minor)),
        _ => (libc::S_IFDIR | 0o555, 0),
    };
    let (sizes_and_times, links, owner, block_bytes, flags) = ([0u8; 52], 1, 0, 4096, 0);
    let rest: [u32; 7] = [mode, links, owner, owner, device as u32, block_bytes, flags];
    [&inode.to_ne_bytes()[..], &sizes_and_times, rest.map(u32::to_ne_bytes).as_flattened()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(opcode: u32, inode: u64, body: &[u8]) -> Vec<u8> {
        let words = [0, opcode].map(u32::to_ne_bytes);
        let longs = [9, inode].map(u64::to_ne_bytes);
        let caller = [0, 0, 77, 0].map(u32::to_ne_bytes);
        [words.as_flattened(), longs.as_flattened(), caller.as_flattened(), body].concat()
    }

    #[test]
    fn only_a_doorbell_rings_and_no_grant_is_shown() {
        let ring = Question::parse(&request(LOOKUP, ROOT, b"doorbell\0")).unwrap();
        assert!(ring.is_look_at_doorbell && ring.thread == 77);
        for other in [request(LOOKUP, ROOT, b"grants\0"), request(GETATTR, 1 << 20, &[0; 16])] {
            let reply = Question::parse(&other).unwrap().reply();
            assert_eq!(reply, message(9, -libc::ENOTCONN, &[]));
        }
        assert!(Question::parse(&request(FORGET, DOORBELL, &[0; 8])).is_none());
    }

    #[test]
    fn fuzz_requests() {
        let examples = [request(LOOKUP, ROOT, b"full\0"), request(STATFS, ROOT, &[])];
        governor::fuzz::bytes(&examples.each_ref().map(Vec::as_slice), |input| {
            let reply = Question::parse(input).map(|question| question.reply());
            reply.inspect(|reply| assert_eq!(reply[8..16], input[8..16])).is_some()
        });
    }
}
