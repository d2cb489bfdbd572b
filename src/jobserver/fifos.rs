//! One build's jobserver. It has one FIFO, and one more for each gate that has died under it: a
//! client keeps the FIFO that it opened, and only those that start later find the new.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use governor::scheduler::Appetite;
use rustix::fs::{CWD, Mode, OFlags};
use tokio::task::JoinSet;

use super::audit::{MOST_LOOKS, most_tokens_held};
use super::tokens::Tokens;
use crate::host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FifoIdentity {
    pub device: (u32, u32),
    pub inode: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FifoRecord {
    pub identity: FifoIdentity,
    pub issued: u64,
}

/// Oldest first. Each gets the slots that those before it are not using.
#[derive(Debug)]
pub struct Jobserver(Vec<Arc<Tokens>>);

impl FifoIdentity {
    fn read(directory: impl AsFd, path: &Path) -> io::Result<Self> {
        let file = host::cached_stat(directory, path)?;
        Ok(Self { device: (file.stx_dev_major, file.stx_dev_minor), inode: file.stx_ino })
    }

    pub(super) fn of(file: &File) -> io::Result<Self> {
        Self::read(file, Path::new(""))
    }

    pub(super) fn is_at(self, path: &Path) -> bool {
        Self::read(CWD, path).is_ok_and(|found| found == self)
    }

    /// Opens the FIFO of a dead gate again, through a process that still has it open.
    fn reopen(self, issued: u64, members: &[u32]) -> Option<Tokens> {
        let links = members.iter().flat_map(|pid| host::entries(format!("/proc/{pid}/fd")));
        links.take(MOST_LOOKS).filter(|link| self.is_at(link)).find_map(|link| {
            // The build could change the descriptor, so it is pinned before it is believed.
            let pinned = File::from(rustix::fs::open(link, OFlags::PATH, Mode::empty()).ok()?);
            Self::of(&pinned).ok().filter(|found| *found == self)?;
            Tokens::open(&host::path_of(&pinned), issued).ok()
        })
    }
}

impl Jobserver {
    /// `known` is what an earlier agent, or the last gate's jobserver, had.
    pub fn open(
        path: &Path,
        known: &[FifoRecord],
        members: impl FnOnce() -> Vec<u32>,
    ) -> io::Result<Self> {
        let mut current = Tokens::open(path, 0)?;
        let identity = current.identity;
        if let Some(record) = known.iter().find(|record| record.identity == identity) {
            current = Tokens::open(path, record.issued)?;
        }
        let earlier: Vec<&FifoRecord> = known.iter().filter(|it| it.identity != identity).collect();
        let members = if earlier.is_empty() { Vec::new() } else { members() };
        let reopened = earlier.into_iter().filter_map(|it| it.identity.reopen(it.issued, &members));
        Ok(Self(reopened.chain([current]).map(Arc::new).collect()))
    }

    pub fn records(&self) -> Vec<FifoRecord> {
        self.0.iter().map(|tokens| tokens.record()).collect()
    }

    pub fn appetite(&self) -> Appetite {
        let in_use: Option<u64> = self.0.iter().map(|tokens| tokens.in_use_unless_all()).sum();
        in_use.map_or(Appetite::Hungry, |tokens| Appetite::Uses(tokens + 1))
    }

    pub fn set_slots(&self, mut slots: u64) {
        for tokens in &self.0 {
            tokens.set_slots(slots);
            slots = slots.saturating_sub(tokens.in_use());
        }
    }

    /// The tasks take back the tokens that are owed, and end when they are dropped.
    pub fn collect(&self) -> JoinSet<io::Result<()>> {
        let owed = self.0.iter().filter(|tokens| tokens.is_owed()).cloned();
        owed.map(|tokens| async move { tokens.collect().await }).collect()
    }

    /// With no `members`, as where there is no cgroup, it looks beneath the process `first`.
    pub fn audit(&self, members: impl Fn() -> Option<Vec<u32>>, first: u32) {
        for tokens in &self.0 {
            tokens.audit(|| most_tokens_held(tokens.identity, members(), first));
        }
    }
}
