//! One build's jobserver. It has one FIFO, and one more for each gate that has died under it: a
//! client keeps the FIFO that it opened, and only those that start later find the new.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use governor::scheduler::Appetite;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use super::Tokens;
use super::audit::{MOST_LOOKS, most_tokens_held};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FifoIdentity {
    device: (u32, u32),
    inode: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FifoRecord {
    identity: FifoIdentity,
    pub issued: u64,
}

/// Oldest first. Each gets the slots that those before it are not using.
#[derive(Debug)]
pub struct Jobserver(Vec<(FifoIdentity, Arc<Tokens>)>);

impl FifoIdentity {
    /// Not asking the file system, which may be dead, or one that a build serves.
    fn read(directory: impl AsFd, path: &Path) -> io::Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let file = statx(directory, path, flags, StatxFlags::INO)?;
        Ok(Self { device: (file.stx_dev_major, file.stx_dev_minor), inode: file.stx_ino })
    }

    fn of(file: &File) -> io::Result<Self> {
        Self::read(file, Path::new(""))
    }

    pub(super) fn is_at(self, path: &Path) -> bool {
        Self::read(CWD, path).is_ok_and(|found| found == self)
    }

    /// Through a process that has it open.
    fn reopen(self, issued: u64, members: &[u32]) -> Option<Tokens> {
        let tables = members.iter().filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
        let links = tables.flatten().flatten().take(MOST_LOOKS).map(|link| link.path());
        links.filter(|link: &PathBuf| self.is_at(link)).find_map(|link| {
            // The build could change the descriptor, so it is pinned before it is believed.
            let pinned =
                rustix::fs::open(link, rustix::fs::OFlags::PATH, rustix::fs::Mode::empty());
            let pinned = File::from(pinned.ok()?);
            Self::of(&pinned).ok().filter(|found| *found == self)?;
            Tokens::open(&crate::host::path_of(&pinned), issued).ok()
        })
    }
}

impl Jobserver {
    /// `known` is what an earlier agent, or the last gate's jobserver, had. `issued` is for a FIFO
    /// that is not among those.
    pub fn open(
        path: &Path,
        issued: u64,
        known: &[FifoRecord],
        members: impl FnOnce() -> Vec<u32>,
    ) -> io::Result<Self> {
        let mut current = Tokens::open(path, issued)?;
        let identity = FifoIdentity::of(current.fifo())?;
        if let Some(record) = known.iter().find(|record| record.identity == identity) {
            current = Tokens::open(path, record.issued)?;
        }
        let earlier: Vec<&FifoRecord> = known.iter().filter(|it| it.identity != identity).collect();
        let members = if earlier.is_empty() { Vec::new() } else { members() };
        let reopened = earlier
            .into_iter()
            .filter_map(|it| Some((it.identity, it.identity.reopen(it.issued, &members)?)));
        let all = reopened.chain([(identity, current)]);
        Ok(Self(all.map(|(identity, tokens)| (identity, Arc::new(tokens))).collect()))
    }

    pub fn records(&self) -> Vec<FifoRecord> {
        let record = |(identity, tokens): &(FifoIdentity, Arc<Tokens>)| FifoRecord {
            identity: *identity,
            issued: tokens.issued(),
        };
        self.0.iter().map(record).collect()
    }

    pub fn appetite(&self) -> Appetite {
        if self.tokens().any(|tokens| tokens.is_empty()) {
            return Appetite::Hungry;
        }
        Appetite::Uses(self.tokens().map(|tokens| tokens.in_use()).sum::<u64>() + 1)
    }

    pub fn set_slots(&self, mut slots: u64) {
        for tokens in self.tokens() {
            tokens.set_slots(slots);
            slots = slots.saturating_sub(tokens.in_use());
        }
    }

    /// Those whose clients hold tokens that we want back.
    pub fn debtors(&self) -> impl Iterator<Item = Weak<Tokens>> {
        self.tokens().filter(|tokens| tokens.is_owed()).map(Arc::downgrade)
    }

    /// With no `members`, as where there is no cgroup, it looks beneath the process `first`.
    pub fn audit(&self, members: impl Fn() -> Option<Vec<u32>>, first: u32) {
        for (identity, tokens) in &self.0 {
            tokens.audit(|| most_tokens_held(*identity, members(), first));
        }
    }

    fn tokens(&self) -> impl Iterator<Item = &Arc<Tokens>> {
        self.0.iter().map(|(_, tokens)| tokens)
    }
}
