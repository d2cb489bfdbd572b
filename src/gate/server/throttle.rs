//! Keeping a flood of requests from delaying other builds.
//!
//! The kernel has one queue for the whole mount, and a caller is out of it while it waits for its
//! answer. So a build that asks too fast gets its answers late.

use std::sync::Mutex;
use std::time::Duration;

use super::inodes::Caller;
use crate::host::{self, lock};
use crate::rate::Rates;

/// 1000 requests a second, and 2000 at once.
pub(super) const REQUEST: Duration = Duration::from_millis(1);
/// Entering a group is work for the agent too.
pub(super) const GROUP_ENTRY: Duration = Duration::from_millis(50);
const BURST: Duration = Duration::from_secs(2);
/// Kept short, because a caller cannot be killed while it waits.
const LONGEST_DELAY: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    Build(u64),
    User(Option<u32>),
}

pub(super) struct Throttle(Mutex<Rates<Party>>);

impl Throttle {
    pub fn new() -> Self {
        Self(Mutex::new(Rates::new(BURST)))
    }

    /// How long to delay the answer to a request that has just come.
    pub fn delay(&self, caller: Caller, cost: Duration) -> Duration {
        let party = match caller {
            Caller { build: Some(id), .. } => Party::Build(id),
            Caller { uid: Some(0), .. } => return Duration::ZERO,
            Caller { uid, .. } => Party::User(uid),
        };
        let (mut rates, now) = (lock(&self.0), host::now());
        let wait = rates.wait(&party, now);
        if wait < LONGEST_DELAY {
            rates.charge(party, cost, now);
        }
        wait.min(LONGEST_DELAY)
    }
}
