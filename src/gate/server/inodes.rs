//! The whole mount by inode number, and who may reach what.
//!
//! The mount admits every user and its nodes are open to all, so the check is ours. Nothing is
//! cached, which makes the kernel ask at each step of each path.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use fuser::{Errno, FileAttr, FileType, INodeNo};

use super::entries::{Entry, Listing};
use super::state::State;
use crate::gate;
use crate::gate::protocol::DeviceNumber;

pub(super) const ROOT: u64 = 1;
pub(super) const DOORBELL: u64 = 2;
pub(super) const FULL: u64 = 3;
const GRANTS: u64 = 4;
/// The low bits number the entries of a grant, and the rest are its id, which is never 0.
const ENTRY_BITS: u32 = 20;

pub(super) const FULL_NUMBER: DeviceNumber = DeviceNumber { block: false, major: 1, minor: 7 };

/// Names with their inodes.
type Children = BTreeMap<String, INodeNo>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub thread: u32,
    pub uid: Option<u32>,
    /// The build that it belongs to.
    pub build: Option<u64>,
}

impl Caller {
    /// A build reaches its own directory. Root reaches any, unless it is itself a build.
    fn may_reach(self, id: u64) -> bool {
        self.build.map_or(self.uid == Some(0), |own| own == id)
    }
}

pub(super) fn is_doorbell(inode: INodeNo) -> bool {
    [DOORBELL, FULL].contains(&inode.0)
}

fn split(inode: INodeNo) -> (u64, usize) {
    (inode.0 >> ENTRY_BITS, (inode.0 % (1 << ENTRY_BITS)) as usize)
}

fn in_grant(id: u64, entry: usize) -> INodeNo {
    INodeNo((id << ENTRY_BITS) + entry as u64)
}

impl State {
    pub fn listing(&self, id: u64) -> Result<&Listing, Errno> {
        self.grants.get(&id).map(|grant| &grant.listing).ok_or(Errno::ENOENT)
    }

    /// The grant and entry of an inode in a grant's directory.
    pub fn reach(&self, caller: Caller, inode: INodeNo) -> Result<(u64, &Entry), Errno> {
        let (id, number) = split(inode);
        let listing = self.listing(id)?;
        let entry = listing.entry(number).filter(|_| listing.is_shown(number));
        let entry = entry.ok_or(Errno::ENOENT)?;
        if caller.may_reach(id) { Ok((id, entry)) } else { Err(Errno::EACCES) }
    }

    pub fn children(&self, caller: Caller, parent: INodeNo) -> Result<Children, Errno> {
        Ok(match parent.0 {
            ROOT => [(gate::DOORBELL, DOORBELL), (gate::FULL, FULL), (gate::GRANTS, GRANTS)]
                .map(|(name, inode)| (name.to_owned(), INodeNo(inode)))
                .into(),
            DOORBELL => BTreeMap::new(),
            GRANTS => {
                let reachable = self.grants.keys().filter(|id| caller.may_reach(**id));
                reachable.map(|id| (id.to_string(), in_grant(*id, 0))).collect()
            }
            _ => {
                let (id, entry) = self.reach(caller, parent)?;
                let children = self.listing(id)?.numbered_children(entry);
                children.map(|(name, number)| (name, in_grant(id, number))).collect()
            }
        })
    }

    pub fn find(&mut self, caller: Caller, parent: INodeNo, name: &str) -> Result<INodeNo, Errno> {
        if parent.0 == GRANTS {
            let is_known = |id: &u64| self.grants.contains_key(id) && id.to_string() == name;
            let id = name.parse().ok().filter(is_known).ok_or(Errno::ENOENT)?;
            return self.reach(caller, in_grant(id, 0)).map(|_| in_grant(id, 0));
        }
        let found = self.children(caller, parent)?.remove(name);
        if let (None, Ok((id, Entry::Groups))) = (found, self.reach(caller, parent)) {
            self.complain(id, gate::Report::UnknownGroup { id, name: name.to_owned() });
        }
        found.ok_or(Errno::ENOENT)
    }

    /// Also for an entry that is no longer shown, since it may still be open.
    pub fn attributes(&self, inode: INodeNo) -> Result<FileAttr, Errno> {
        let directory = (FileType::Directory, 0o555, 0, 0);
        let node = |number: DeviceNumber| {
            let kind = if number.block { FileType::BlockDevice } else { FileType::CharDevice };
            (kind, 0o666, 0, rustix::fs::makedev(number.major, number.minor) as u32)
        };
        let (kind, perm, size, rdev): (FileType, u16, u64, u32) = match inode.0 {
            ROOT | DOORBELL | GRANTS => directory,
            FULL => node(FULL_NUMBER),
            _ => {
                let (id, number) = split(inode);
                let listing = self.listing(id)?;
                match listing.entry(number).ok_or(Errno::ENOENT)? {
                    Entry::Top | Entry::Devices | Entry::Feature(_) | Entry::Groups => directory,
                    file @ (Entry::GrantFile | Entry::Jobs) => {
                        (FileType::RegularFile, 0o444, listing.text(file).len() as u64, 0)
                    }
                    Entry::Jobserver => (FileType::NamedPipe, 0o666, 0, 0),
                    Entry::Group(_) | Entry::Proxy { .. } => (FileType::RegularFile, 0o666, 0, 0),
                    Entry::Node { number, .. } => node(*number),
                }
            }
        };
        Ok(FileAttr {
            ino: inode,
            size,
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev,
            blksize: 4096,
            flags: 0,
        })
    }
}
