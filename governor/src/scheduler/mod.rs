//! Who may run. Events and the time go in and actions come out; there is no I/O and no clock.
//!
//! A grant is all or nothing. Requests are served in the order of `queue`, and a later one goes
//! first only within the rules in `backfill` and `trials`. `ledger` keeps the books, and `groups` keeps builds
//! that ask for more in mid-run from deadlocking, as `nesting` does for those that wait for another.
//! `sizing` guesses what a build will use, and `pressure` steps in when the guess is wrong. `jobs`
//! decides which compilers run inside the builds that are admitted, and `disk` who gives way when a
//! file system fills. `allowances` keeps each user within their limits.

mod allowances;
mod backfill;
mod disk;
mod explain;
mod groups;
mod jobs;
mod ledger;
mod nesting;
mod overrides;
mod pressure;
mod queue;
mod shared_limits;
mod sizing;
mod slots;
#[cfg(test)]
mod tests;
mod ticket;
mod timetable;
mod topology;
mod trials;

use std::collections::BTreeMap;
use std::time::Duration;

pub use allowances::{BUILDS_AT_ONCE, Reached};
pub use disk::Space;
pub(crate) use disk::{Disk, Writer};
pub use explain::{Obstacle, Shortage, Wait};
pub use groups::Barred;
pub use jobs::{Birth, JobGoal, JobReading};
pub(crate) use jobs::{Job, Jobs, Supply, Tenant};
pub use ledger::{Capacity, Grant, HeldUnit, Holding};
pub use overrides::Overrides;
pub use pressure::{
    FreezeCause, LATEST_LOOK, Plan, Reading, Readings, Recourse, Restart, Restraint, SOONEST_LOOK,
    tripwire,
};
pub use slots::{Appetite, share_slots};
pub use ticket::{Prediction, Ticket, Turn};
pub(crate) use timetable::{Timetable, Work};
pub use topology::{Seat, Topology};

use crate::feature::{Amounts, Feature, Misfit, is_disk};
use crate::history::with_margin;
use allowances::Tally;
use backfill::Backfill;
use pressure::{FASTEST_GROWTH_PER_SECOND, Ladder, Restraints};
use queue::Queue;

/// Names a request. Ids rise with time.
pub type Id = u64;

/// How many different requests are tried in one pass, which bounds its cost.
const BACKFILL_DEPTH: usize = 64;

/// - `Submitted` replaces a request of the same id that still waits.
/// - `Claimed` is the same, for a request that takes over what `reservation` has.
/// - `Ended` is for a request that was withdrawn, or whose processes are gone.
/// - `Disks` has what is free on each, and what ended builds are about to free.
/// - `Left` also withdraws an entry that is still waiting.
#[derive(Clone, Debug)]
pub enum Event {
    Submitted { id: Id, ticket: Ticket },
    Claimed { id: Id, ticket: Ticket, reservation: Id },
    Ended(Id),
    Observed(Readings),
    Disks { free: Amounts, leaving: Amounts },
    Entering { id: Id, group: String },
    Left { id: Id, group: String },
    Offered(Capacity),
    TimePassed,
}

/// `Expire` is for a reservation that ran out, and `Strand` for a child that would have waited for
/// its parent. After either, the scheduler has forgotten the request.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Admit(Id),
    Refuse { id: Id, misfit: Misfit },
    Expire(Id),
    Strand(Id),
    Enter { id: Id, group: String },
    Bar { id: Id, group: String, why: Barred },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoRoom {
    #[error("only {0} is free")]
    Short(Feature),
    #[error("the room is kept for the groups of running builds")]
    Unsafe,
}

#[derive(Debug, Default)]
pub struct Scheduler {
    offered: Capacity,
    /// The counted part of the offer.
    limits: Amounts,
    /// Only `ledger` changes these three, so that `held` and `used` stay the sums over the grants.
    grants: BTreeMap<Id, Grant>,
    held: Amounts,
    used: Amounts,
    free_on_disks: Amounts,
    leaving_disks: Amounts,
    /// What ended builds left in a tmpfs. It delays a declared build only while the pool is in use.
    left_in_pool: u64,
    /// Builds are admitted by their floors, and must leave this much to the jobs that are there.
    kept_for_jobs: u64,
    queue: Queue,
    /// Running builds that wait to enter a group, oldest wish first.
    entering: Vec<(Id, String)>,
    expiries: BTreeMap<Id, Duration>,
    ladder: Ladder,
    /// The time of the last event.
    now: Duration,
}

impl Scheduler {
    pub fn new(offered: Capacity) -> Self {
        Self { limits: offered.offer.counted(), offered, ..Self::default() }
    }

    /// Admits nothing but a claimed reservation, so that many events can share one `serve`.
    pub fn note(&mut self, event: Event, now: Duration) -> Vec<Action> {
        let mut actions: Vec<Action> = Vec::new();
        self.now = now;
        self.expire(now, &mut actions);
        match event {
            Event::Submitted { id, ticket } => self.submit(id, ticket, &mut actions),
            Event::Claimed { id, ticket, reservation } => {
                self.claim(id, ticket, reservation, &mut actions)
            }
            Event::Ended(id) => self.forget(id),
            Event::Observed(seen) => {
                for (id, usage) in &seen.builds {
                    self.observe(*id, with_margin(usage.resident + usage.swapped));
                }
                (self.left_in_pool, self.kept_for_jobs) = (seen.left_behind, seen.kept_for_jobs);
                self.ladder.look(&seen, &self.grants, now);
            }
            Event::Disks { free, leaving } => {
                (self.free_on_disks, self.leaving_disks) = (free, leaving)
            }
            Event::Entering { id, group } => self.begin_entry(id, group, &mut actions),
            Event::Left { id, group } => {
                self.entering.retain(|entry| (entry.0, &entry.1) != (id, &group));
                self.leave(id, &group);
            }
            Event::Offered(capacity) => {
                self.set_capacity(capacity);
                for (id, ticket) in std::mem::take(&mut self.queue).into_tickets() {
                    self.submit(id, ticket, &mut actions);
                }
            }
            Event::TimePassed => {}
        }
        actions
    }

    /// Lets in whatever the events so far have made room for.
    pub fn serve(&mut self) -> Vec<Action> {
        let mut actions: Vec<Action> = Vec::new();
        self.serve_entries(&mut actions);
        loop {
            let next = self.next_admissible().or_else(|| self.next_admissible_child());
            if let Some((id, ticket)) = next.and_then(|id| self.take(id)) {
                self.admit(id, ticket, &mut actions);
            } else if let Some((id, mut ticket)) = self.next_trial().and_then(|id| self.take(id)) {
                ticket.estimate.clamp_to(&self.remaining());
                self.admit(id, ticket, &mut actions);
            } else if let Some(id) = self.stranded_child() {
                self.forget(id);
                actions.push(Action::Strand(id));
            } else {
                return actions;
            }
        }
    }

    /// Changes what a running build holds, if that is possible now. Follow it with `serve`.
    pub fn resize(&mut self, id: Id, ticket: Ticket) -> Result<(), NoRoom> {
        let Some(grant) = self.grant(id) else { return Ok(()) };
        let (before, mut growth) = (grant.ticket.clone(), ticket.base());
        growth.subtract(&before.base());
        let free = self.remaining();
        if let Some(name) = growth.exceeding(&free).next() {
            let (name, amount) = (name.to_owned(), Some(free.get(name)));
            return Err(NoRoom::Short(Feature { group: None, name, amount }));
        }
        let was_safe = self.is_safe_now();
        self.change_ticket(id, ticket);
        if was_safe && !self.is_safe_now() {
            self.change_ticket(id, before);
            return Err(NoRoom::Unsafe);
        }
        Ok(())
    }

    pub fn reservations(&self) -> impl Iterator<Item = Id> {
        self.expiries.keys().copied()
    }

    pub fn next_expiry(&self) -> Option<Duration> {
        self.expiries.values().min().copied()
    }

    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    pub fn is_anyone_waiting(&self) -> bool {
        self.queue.len() + self.entering.len() > 0
    }

    /// What the last observation calls for.
    pub fn plan(&self) -> &Plan {
        &self.ladder.plan
    }

    /// Whether `reservation` holds all that `ticket` declares.
    pub fn covers(&self, reservation: Id, ticket: &Ticket) -> bool {
        self.grant(reservation).is_some_and(|grant| {
            ticket.needs.base.counted().iter().all(|(name, amount)| amount <= grant.held.get(name))
        })
    }

    fn take(&mut self, id: Id) -> Option<(Id, Ticket)> {
        Some((id, self.queue.remove(id)?))
    }

    fn submit(&mut self, id: Id, mut ticket: Ticket, actions: &mut Vec<Action>) {
        self.queue.remove(id);
        match self.vet(&mut ticket) {
            Ok(()) => self.queue.push(id, ticket),
            Err(misfit) => actions.push(Action::Refuse { id, misfit }),
        }
    }

    /// An estimate is only a guess, so it shrinks to fit where a declaration would be refused. The
    /// room on a disk changes all the time, and `wanted_by` allows for that.
    fn vet(&self, ticket: &mut Ticket) -> Result<(), Misfit> {
        let mut room = self.capacity().only(|name| !is_disk(name));
        room.subtract(&ticket.needs.base.counted());
        ticket.estimate.clamp_to(&room);
        self.trim_estimate_of_child(ticket);
        self.offered.offer.check(&ticket.needs).and_then(|()| allowances::check(ticket))
    }

    /// Only a request that the reservation covers keeps its place; a larger one joins the line.
    fn claim(&mut self, id: Id, ticket: Ticket, reservation: Id, actions: &mut Vec<Action>) {
        let reserved = self.grant(reservation).filter(|_| self.expiries.contains_key(&reservation));
        let was_allowed = reserved.is_some_and(|it| it.ticket.allowances == ticket.allowances);
        if let Some(reserved) = reserved.map(|grant| grant.held.clone()) {
            let covered = self.covers(reservation, &ticket);
            self.forget(reservation);
            // What was reserved is its own, however builds have grown or the offer has shrunk since.
            // Only a unit that has left service cannot be handed over.
            let mut room = self.remaining();
            for (name, amount) in reserved.iter() {
                if room.stated(name).is_some() && !self.offered.units.contains_key(name) {
                    room.set(name, room.get(name).max(amount));
                }
            }
            let mut fitted = ticket.clone();
            // Until a sandbox has come, we do not know which disks a reservation is for.
            let is_foreseen = |name: &str| !is_disk(name) || reserved.get(name) > 0;
            fitted.estimate.clamp_to(&room.clone().only(is_foreseen));
            let is_allowed = was_allowed || self.is_within_allowances(&fitted);
            let is_valid = covered && is_allowed && self.vet(&mut fitted).is_ok();
            if is_valid && self.has_space_for(&fitted, &fitted.base(), &room) {
                return self.admit(id, fitted, actions);
            }
        }
        self.submit(id, ticket, actions);
    }

    fn admit(&mut self, id: Id, ticket: Ticket, actions: &mut Vec<Action>) {
        let units = self.pick_units(&ticket.base(), None);
        self.restore(id, ticket, Holding { units, since: self.now, ..Holding::default() });
        actions.push(Action::Admit(id));
    }

    fn forget(&mut self, id: Id) {
        self.queue.remove(id);
        self.release(id);
        self.expiries.remove(&id);
        self.entering.retain(|entry| entry.0 != id);
    }

    fn expire(&mut self, now: Duration, actions: &mut Vec<Action>) {
        let due = self.expiries.iter().filter(|(_, deadline)| **deadline <= now);
        for id in Vec::from_iter(due.map(|(id, _)| *id)) {
            self.forget(id);
            actions.push(Action::Expire(id));
        }
    }

    fn has_space_for(&self, ticket: &Ticket, base: &Amounts, free: &Amounts) -> bool {
        !ticket.is_paused
            && base.fits_in(free)
            && self.is_under_ceilings(ticket)
            && self.full_shared_limit(ticket).is_none()
            && self.stays_safe_admitting(ticket)
    }

    fn is_under_ceilings(&self, ticket: &Ticket) -> bool {
        ticket.needs.groups.is_empty() || ticket.needs.peak().fits_in(&self.offered.ceilings)
    }

    fn restraints(&self) -> Restraints {
        self.restraints_among(|_| true)
    }

    fn restraints_among(&self, counts: impl Fn(Id) -> bool) -> Restraints {
        let counted: Vec<(Id, &Grant)> = self.grants().filter(|(id, _)| counts(*id)).collect();
        self.ladder.restraints(&counted, self.offered_cpu().unwrap_or(u64::MAX))
    }

    /// The first of each lane, in order, of those that only the host can keep waiting.
    fn contenders(&self) -> impl Iterator<Item = (Id, &Ticket)> {
        let mut tally = Tally::new(self);
        self.queue.heads().filter(move |&(_, it)| !it.is_paused && tally.pass(it).is_none())
    }

    fn next_admissible(&self) -> Option<Id> {
        if self.queue.len() == 0 || self.offered.drained {
            return None;
        }
        let (free, restraints) = (self.remaining(), self.restraints());
        // Most passes end at the first in line, which can delay nobody but those at a group.
        let mut backfill = (!self.entering.is_empty()).then(|| Backfill::new(self));
        for (id, ticket) in self.contenders().take(BACKFILL_DEPTH) {
            let base = self.wanted_by(ticket);
            let restraint = restraints.on(ticket);
            if restraint.is_none()
                && self.has_space_for(ticket, &base, &free)
                && backfill.as_mut().is_none_or(|it| it.delayed_by(id, ticket).is_none())
            {
                return Some(id);
            }
            let backfill = backfill.get_or_insert_with(|| Backfill::new(self));
            backfill.add_waiter(id, ticket, &base, restraint);
        }
        None
    }
}
