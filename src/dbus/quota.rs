//! How much of the agent one user may have, on the bus and the socket together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crate::agent::Caller;
use crate::host::{self, lock};
use crate::rate::Rates;

/// 500 calls a second, and 1000 at once.
pub(super) const CALL: Duration = Duration::from_millis(2);
const BURST: Duration = Duration::from_secs(2);
/// Questions that are costly to answer may take this small a part of the agent's time.
pub(super) const PARTS_OF_TIME: u32 = 10;

#[derive(Clone, Debug)]
pub struct Quotas(Arc<Mutex<Books>>);

#[derive(Debug)]
struct Books {
    rates: Rates<u32>,
    connections: BTreeMap<u32, Seats>,
}

#[derive(Debug, Default)]
struct Seats {
    taken: usize,
    most: usize,
}

/// One connection to the socket, for as long as it is kept.
pub(super) struct Seat {
    quotas: Quotas,
    uid: u32,
}

impl Default for Quotas {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Books { rates: Rates::new(BURST), connections: BTreeMap::new() })))
    }
}

impl Quotas {
    pub(super) fn wait(&self, caller: &Caller) -> Duration {
        self.books().rates.wait(&caller.uid, host::now())
    }

    pub(super) fn charge(&self, caller: &Caller, cost: Duration) {
        if !caller.is_operator() {
            self.books().rates.charge(caller.uid, cost, host::now());
        }
    }

    pub(super) fn seat(&self, caller: &Caller, most: usize) -> Option<Seat> {
        let mut books = self.books();
        let seats = books.connections.entry(caller.uid).or_default();
        seats.most = most;
        (seats.taken < most).then(|| {
            seats.taken += 1;
            Seat { quotas: self.clone(), uid: caller.uid }
        })
    }

    /// By the limit that its last connection had.
    pub(super) fn has_no_seat(&self, caller: &Caller) -> bool {
        self.books().connections.get(&caller.uid).is_some_and(|seats| seats.taken >= seats.most)
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.0)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let connections = &mut self.quotas.books().connections;
        if connections.entry(self.uid).and_modify(|seats| seats.taken -= 1).or_default().taken == 0
        {
            connections.remove(&self.uid);
        }
    }
}
