//! When a request may pass older ones that are waiting.
//!
//! Everything younger than a waiter must, taken together, leave room for it. The waiter then
//! starts at the latest when the builds that are older than it have ended, however many more
//! arrive. Admitting whatever fits would let small builds starve a large one, and strict order
//! would idle the host behind one build that waits for a GPU.

use std::collections::{BTreeMap, btree_map};
use std::iter::Peekable;

use super::{Grant, Id, Request, Scheduler};
use crate::feature::{Amounts, MEM};

/// One walk down the line, oldest first.
pub(super) struct Backfill<'a> {
    scheduler: &'a Scheduler,
    capacity: Amounts,
    /// By resource: the least room that a waiter leaves to younger builds, and that waiter.
    room: BTreeMap<String, (u64, Id)>,
    /// The claims of the running builds that are younger than the last waiter passed, and
    /// those builds.
    younger: Amounts,
    running: Peekable<btree_map::Iter<'a, Id, Grant>>,
    /// Running builds that wait to enter a group, with their claims. Youngest first.
    entering: Vec<(Id, Amounts)>,
}

impl<'a> Backfill<'a> {
    pub fn new(scheduler: &'a Scheduler) -> Self {
        let mut younger = Amounts::default();
        for (_, grant) in scheduler.ledger.grants() {
            younger.add(&grant.claim);
            younger.set(MEM, younger.get(MEM) + grant.excess_memory());
        }
        let claim =
            |(id, _): &(Id, String)| Some((*id, scheduler.ledger.grant(*id)?.claim.clone()));
        let mut entering: Vec<(Id, Amounts)> =
            scheduler.entering.iter().filter_map(claim).collect();
        entering.sort_by(|left, right| right.cmp(left));
        Self {
            scheduler,
            capacity: scheduler.ledger.capacity_now(),
            room: BTreeMap::new(),
            younger,
            running: scheduler.ledger.grants.iter().peekable(),
            entering,
        }
    }

    /// The older waiter that `request` could keep waiting, if there is one.
    pub fn delayed_by(&mut self, id: Id, request: &Request) -> Option<Id> {
        self.pass_entries_before(id);
        let claim = request.claim(self.scheduler.ledger.limits());
        claim.iter().find_map(|(name, amount)| {
            self.room.get(name).filter(|(room, _)| amount > *room).map(|(_, waiter)| *waiter)
        })
    }

    pub fn hold_room_for(&mut self, id: Id, request: &Request) {
        self.pass_entries_before(id);
        if self.scheduler.is_under_ceilings(request) {
            self.hold(id, &request.base());
        }
    }

    fn pass_entries_before(&mut self, id: Id) {
        while self.entering.last().is_some_and(|(entrant, _)| *entrant < id) {
            if let Some((entrant, wanted)) = self.entering.pop() {
                self.hold(entrant, &wanted);
            }
        }
    }

    fn hold(&mut self, id: Id, wanted: &Amounts) {
        while let Some((_, grant)) = self.running.next_if(|(running, _)| **running <= id) {
            self.younger.subtract(&grant.claim);
            self.younger.set(MEM, self.younger.get(MEM).saturating_sub(grant.excess_memory()));
        }
        // Nothing is kept idle for a build that waits for a unit to return to service.
        if !wanted.fits_in(&self.capacity) {
            return;
        }
        for (name, amount) in wanted.iter() {
            let Some(capacity) = self.capacity.stated(name) else { continue };
            let room = (capacity - amount).saturating_sub(self.younger.get(name));
            if self.room.get(name).is_none_or(|(least, _)| room < *least) {
                self.room.insert(name.to_owned(), (room, id));
            }
        }
    }
}
