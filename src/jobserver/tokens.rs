//! One build's FIFO of tokens. N slots are N-1 bytes, since a client runs its first job on none.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use tokio::io::Interest;

use super::{FifoIdentity, FifoRecord};
use crate::host::{self, AtPath, lock};

/// Every pipe has room for this many, so writing them never blocks.
const MAX_TOKENS: u64 = 4096;

#[derive(Debug)]
pub struct Tokens {
    /// Open both ways, so that it keeps its bytes while no client has it open.
    fifo: File,
    pub(super) identity: FifoIdentity,
    books: Mutex<Books>,
}

#[derive(Debug, Default)]
struct Books {
    /// Those in the FIFO, and those that clients hold.
    issued: u64,
    wanted: u64,
    /// How many were missing at the last audit.
    suspected: u64,
}

impl Tokens {
    /// `issued` is how many an earlier agent had handed out.
    pub fn open(path: &Path, issued: u64) -> io::Result<Self> {
        let mut options = File::options();
        let fifo =
            options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path).at(path)?;
        // The FIFO forgot its bytes if nobody had it open in between, so one audit is believed.
        let books = Mutex::new(Books { issued, wanted: issued, suspected: issued });
        Ok(Self { identity: FifoIdentity::of(&fifo)?, fifo, books })
    }

    pub(super) fn record(&self) -> FifoRecord {
        FifoRecord { identity: self.identity, issued: self.books().issued }
    }

    pub fn in_use(&self) -> u64 {
        self.books().issued.saturating_sub(self.unused())
    }

    /// The tokens in use, or `None` if all are. The FIFO is read once, or a build that took its
    /// last token between two reads would seem not to want more.
    pub fn in_use_unless_all(&self) -> Option<u64> {
        let unused = self.unused();
        (unused > 0).then(|| self.books().issued.saturating_sub(unused))
    }

    pub fn set_slots(&self, slots: u64) {
        self.books().wanted = slots.saturating_sub(1).min(MAX_TOKENS);
        self.settle();
    }

    /// Takes tokens as they come back, until none is owed. A busy make reads its token again within
    /// microseconds. We are often first when the cores are full, which is when it matters.
    pub(super) async fn collect(&self) -> io::Result<()> {
        let fifo = host::register(self.fifo.try_clone()?, Interest::READABLE)?;
        while self.is_owed() {
            fifo.readable().await?.clear_ready();
            self.settle();
        }
        Ok(())
    }

    /// Whether clients hold tokens that we want back.
    pub(super) fn is_owed(&self) -> bool {
        let books = self.books();
        books.issued > books.wanted
    }

    /// Adds or takes what it can, and drops what clients have returned too many.
    fn settle(&self) {
        let mut books = self.books();
        books.issued = books.issued.max(self.unused());
        let mut bytes = [b'+'; MAX_TOKENS as usize];
        let difference = &mut bytes[..books.issued.abs_diff(books.wanted).min(MAX_TOKENS) as usize];
        if books.issued > books.wanted {
            books.issued -= (&self.fifo).read(difference).unwrap_or(0) as u64;
        } else if books.issued < books.wanted {
            books.issued += (&self.fifo).write(difference).unwrap_or(0) as u64;
        }
    }

    /// Replaces the tokens that are out beyond what the clients can be holding. A client holds one
    /// for a moment before its job exists, so they must be missing twice running.
    pub fn audit(&self, most_held: impl FnOnce() -> u64) {
        let out_before = self.in_use();
        let missing = if out_before == 0 { 0 } else { out_before.saturating_sub(most_held()) };
        let missing = missing.min(self.in_use());
        let mut books = self.books();
        let lost = missing.min(books.suspected).min(books.issued);
        (books.issued, books.suspected) = (books.issued - lost, missing - lost);
        drop(books);
        self.settle();
    }

    fn unused(&self) -> u64 {
        rustix::io::ioctl_fionread(&self.fifo).unwrap_or(0)
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rustix::fs::{CWD, Mode, mkfifoat};

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Slots(u64),
        Take,
        Return,
        Lose,
        Forge(usize),
        Audit,
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            1 => (1..12u64).prop_map(Step::Slots),
            4 => Just(Step::Take),
            2 => Just(Step::Return),
            1 => Just(Step::Lose),
            1 => (1..9000usize).prop_map(Step::Forge),
            1 => Just(Step::Audit),
        ]
    }

    proptest! {
        #![proptest_config(governor::seeded(200))]

        #[test]
        fn the_pool_is_whole_whatever_clients_did(steps in prop::collection::vec(step(), 0..60)) {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("jobserver");
            mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
            let tokens = Tokens::open(&path, 0).unwrap();
            let (mut client, mut held, mut slots) = (&tokens.fifo, 0u64, 1);
            for step in steps {
                match step {
                    Step::Slots(count) => slots = count,
                    Step::Take => held += client.read(&mut [0]).unwrap_or(0) as u64,
                    Step::Return if held > 0 => held -= client.write(b"x").unwrap_or(0) as u64,
                    Step::Lose => held = held.saturating_sub(1),
                    Step::Forge(count) => drop(client.write(&vec![0; count])),
                    Step::Audit => tokens.audit(|| held),
                    Step::Return => {}
                }
                tokens.set_slots(slots);
            }
            (0..20).for_each(|_| tokens.audit(|| 0));
            prop_assert_eq!((tokens.unused(), tokens.in_use()), (slots - 1, 0));
        }
    }
}
