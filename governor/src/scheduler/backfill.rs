//! When a request may pass those that stand before it.
//!
//! Everything behind a waiter must, taken together, leave room for it. The waiter then starts at
//! the latest when the builds before it have ended, however many more arrive. Admitting whatever
//! fits would let small builds starve a large one, and strict order would idle the host behind one
//! build that waits for a GPU.
//!
//! A waiter that has room, and is restrained by the load on the host, would be kept waiting by
//! anything that adds to that load. Nothing that takes a core or memory passes it.
//!
//! A build that history says will be over before the first waiter can start needs to leave no room.
//! That moment is never put later than the expected end of the builds that the waiter found
//! running, so wrong durations delay it once, and not for ever.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::ticket::Position;
use super::{Grant, Id, Restraint, Scheduler, Ticket};
use crate::feature::{Amounts, CPU, MEM};

/// How much longer than last time a build is taken to last, when it wants to slip in.
const DURATION_MARGIN: f64 = 1.25;

/// One walk down the line, from the front.
pub(super) struct Backfill<'a> {
    scheduler: &'a Scheduler,
    capacity: Amounts,
    /// By resource: the least room that a waiter leaves to those behind it, and that waiter.
    room: BTreeMap<String, (u64, Id)>,
    /// `running` has the builds that rank behind the last waiter added, last first. `behind`
    /// is the sum of their maxima.
    behind: Amounts,
    running: Vec<(Position, &'a Grant)>,
    /// Running builds that wait to enter a group. Last first.
    entering: Vec<(Position, &'a Grant)>,
    /// By shared limit: the first waiter for room under it. Nothing passes it there.
    full_limits: BTreeMap<String, Id>,
    /// How long the first waiter cannot start anyway, once that has been looked at.
    gap: Option<Duration>,
}

impl<'a> Backfill<'a> {
    pub fn new(scheduler: &'a Scheduler) -> Self {
        let mut running: Vec<(Position, &Grant)> =
            scheduler.grants().map(|(id, grant)| (grant.ticket.position(id), grant)).collect();
        running.sort_unstable_by_key(|(position, _)| Reverse(*position));
        let mut behind = Amounts::default();
        for (_, grant) in &running {
            behind.add(&grant.maximum);
            behind.set(MEM, behind.get(MEM) + grant.excess_memory());
        }
        let is_entering = |id: Id| scheduler.entering.iter().any(|entry| entry.0 == id);
        let entering = running.iter().copied().filter(|((_, id), _)| is_entering(*id)).collect();
        // No waiter can count on the end of a build that waits for a child, so those stay behind.
        let blocked = scheduler.blocked();
        running.retain(|((_, id), _)| !blocked.contains(id));
        Self {
            scheduler,
            capacity: scheduler.capacity(),
            room: BTreeMap::new(),
            full_limits: BTreeMap::new(),
            behind,
            entering,
            running,
            gap: (!scheduler.entering.is_empty()).then_some(Duration::ZERO),
        }
    }

    /// The waiter that `ticket` could keep waiting, if there is one.
    pub fn delayed_by(&mut self, id: Id, ticket: &Ticket) -> Option<Id> {
        self.pass_entries_before(ticket.position(id));
        if let Some(waiter) = ticket.shared_limits.keys().find_map(|it| self.full_limits.get(it)) {
            return Some(*waiter);
        }
        let lasts = ticket.duration().map(|duration| duration.mul_f64(DURATION_MARGIN));
        if lasts.zip(self.gap).is_some_and(|(lasts, gap)| lasts < gap) {
            return None;
        }
        let maximum = ticket.maximum(&self.scheduler.limits);
        maximum.iter().find_map(|(name, amount)| {
            self.room.get(name).filter(|(room, _)| amount > *room).map(|(_, waiter)| *waiter)
        })
    }

    /// Keeps room for it from here on. `why` is the restraint on it, if there is one.
    pub fn add_waiter(&mut self, id: Id, ticket: &Ticket, base: &Amounts, why: Option<Restraint>) {
        self.pass_entries_before(ticket.position(id));
        if let Some(name) = self.scheduler.full_shared_limit(ticket) {
            self.full_limits.entry(name.clone()).or_insert(id);
        }
        let could_last_for_ever = |restraint: Restraint| match restraint {
            // Unknown builds can grow for hours, and the host must not idle beside them.
            Restraint::Unknowns => !self.found_running(id, ticket).any(|it| it.ticket.is_pooled()),
            _ => true,
        };
        if why.is_some_and(could_last_for_ever) {
            self.room.extend([CPU, MEM].map(|name| (name.to_owned(), (0, id))));
            self.gap = Some(Duration::ZERO);
        }
        if self.scheduler.is_under_ceilings(ticket) && self.keep_room(ticket.position(id), base) {
            self.gap = self.gap.or_else(|| Some(self.gap_before(id, ticket, base)));
        }
    }

    /// The running builds that have not passed `waiter`.
    fn found_running(&self, id: Id, waiter: &Ticket) -> impl Iterator<Item = &Grant> {
        let came_first = move |(own, grant): &(Id, &Grant)| grant.was_found_by(*own, id, waiter);
        self.scheduler.grants().filter(came_first).map(|(_, grant)| grant)
    }

    fn gap_before(&self, id: Id, waiter: &Ticket, wanted: &Amounts) -> Duration {
        let came_first = self.found_running(id, waiter);
        let latest = came_first.filter_map(|grant| grant.time_left(self.scheduler.now)).max();
        self.scheduler.time_until_free(wanted).min(latest).unwrap_or_default()
    }

    fn pass_entries_before(&mut self, position: Position) {
        while let Some(&(entrant, grant)) = self.entering.last().filter(|last| last.0 < position) {
            self.entering.pop();
            self.keep_room(entrant, &grant.maximum);
        }
    }

    /// False for a build that waits for a unit to return to service: nothing is kept idle for it.
    fn keep_room(&mut self, position: Position, wanted: &Amounts) -> bool {
        while let Some(&(_, grant)) = self.running.last().filter(|last| last.0 <= position) {
            self.running.pop();
            self.behind.subtract(&grant.maximum);
            self.behind.set(MEM, self.behind.get(MEM).saturating_sub(grant.excess_memory()));
        }
        if !wanted.fits_in(&self.capacity) {
            return false;
        }
        for (name, amount) in wanted.iter() {
            let Some(capacity) = self.capacity.stated(name) else { continue };
            let room = (capacity - amount).saturating_sub(self.behind.get(name));
            if self.room.get(name).is_none_or(|(least, _)| room < *least) {
                self.room.insert(name.to_owned(), (room, position.1));
            }
        }
        true
    }
}

impl Scheduler {
    /// When the running builds may have returned enough. One of unknown length could end at once.
    fn time_until_free(&self, wanted: &Amounts) -> Option<Duration> {
        let free = self.remaining();
        let until_enough = |name: &str| {
            let end = |it: &Grant| (it.time_left(self.now).unwrap_or_default(), it.charged(name));
            let mut ends: Vec<(Duration, u64)> = self.grants.values().map(end).collect();
            ends.sort_unstable();
            let mut returned = free.get(name);
            ends.into_iter().find_map(|(end, amount)| {
                returned += amount;
                (returned >= wanted.get(name)).then_some(end)
            })
        };
        let mut short = wanted.exceeding(&free);
        short.try_fold(Duration::ZERO, |latest, name| Some(latest.max(until_enough(name)?)))
    }
}
