//! How much of the agent one user may have, on the bus and the socket together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::host::{self, Credentials, lock};
use crate::rate::Rates;

/// 500 calls a second, and 1000 at once.
pub(super) const CALL: Duration = Duration::from_millis(2);
const BURST: Duration = Duration::from_secs(2);
/// A costly question is charged this many times its duration. So one user gets at most a tenth of
/// the agent's time.
pub(super) const PARTS_OF_TIME: u32 = 10;

#[derive(Clone, Debug)]
pub struct Quotas(Arc<Mutex<Books>>);

#[derive(Debug)]
struct Books {
    rates: Rates<u32>,
    /// Each user's seat, of which every connection has a clone, and how many clones it may have.
    connections: BTreeMap<u32, (Arc<Seat>, usize)>,
}

/// One connection to the socket, for as long as it is kept.
#[derive(Debug, Default)]
pub(super) struct Seat;

impl Default for Quotas {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Books { rates: Rates::new(BURST), connections: BTreeMap::new() })))
    }
}

impl Quotas {
    pub(super) fn wait(&self, caller: &Credentials) -> Duration {
        lock(&self.0).rates.wait(&caller.uid, host::now())
    }

    pub(super) fn charge(&self, caller: &Credentials, cost: Duration) {
        if !caller.is_operator() {
            lock(&self.0).rates.charge(caller.uid, cost, host::now());
        }
    }

    pub(super) fn seat(&self, caller: &Credentials, most: usize) -> Option<Arc<Seat>> {
        let connections = &mut lock(&self.0).connections;
        connections.retain(|_, (seat, _)| taken(seat) > 0);
        let (seat, limit) = connections.entry(caller.uid).or_default();
        *limit = most;
        (taken(seat) < most).then(|| seat.clone())
    }

    /// Whether the user is at the limit that applied to its last connection.
    pub(super) fn has_no_seat(&self, caller: &Credentials) -> bool {
        lock(&self.0).connections.get(&caller.uid).is_some_and(|(seat, most)| taken(seat) >= *most)
    }
}

fn taken(seat: &Arc<Seat>) -> usize {
    Arc::strong_count(seat) - 1
}
