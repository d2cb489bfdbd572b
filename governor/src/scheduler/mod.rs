//! Who may run. Events and the time go in and actions come out; there is no I/O and no clock.
//!
//! A grant is all or nothing. Requests are served in the order of `queue`, and a later one goes
//! first only within the rule in `backfill`. `ledger` keeps the books, and `groups` keeps builds
//! that ask for more in mid-run from deadlocking, as `nesting` does for those that wait for another.
//! `sizing` guesses what a build will use, and `pressure` steps in when the guess is wrong.

mod backfill;
mod explain;
mod groups;
mod ledger;
mod nesting;
mod overrides;
mod pressure;
mod queue;
mod request;
mod shared_limits;
mod sizing;
mod slots;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

pub use explain::{Obstacle, Shortage, Wait};
pub use groups::Barred;
pub use ledger::{Capacity, Grant, Holding};
pub use overrides::Overrides;
pub use pressure::{Hold, LATEST_LOOK, Observation, Plan, Restraint, SOONEST_LOOK, Usage, thin};
pub use request::{Request, Turn};
pub use sizing::{
    Applicant, Outcome, Prediction, SAMPLES_USED, Sample, estimate_memory, with_margin,
};
pub use slots::{Appetite, share_slots};

use crate::feature::{Amounts, CPU, Feature, Misfit};
use backfill::Backfill;
use ledger::Ledger;
use pressure::{Ladder, Restraints};
use queue::Queue;

/// Names a request. Ids rise with time.
pub type Id = u64;

/// How many different requests are tried in one pass, which bounds its cost.
const BACKFILL_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub enum Event {
    /// It replaces a request of the same id that still waits.
    Submitted {
        id: Id,
        request: Request,
    },
    /// As `Submitted`, for a request that takes over what `reservation` holds.
    Claimed {
        id: Id,
        request: Request,
        reservation: Id,
    },
    /// The request was withdrawn, or its processes are gone.
    Ended(Id),
    Observed(Observation),
    /// The free space where builds work.
    DiskFree(u64),
    Entering {
        id: Id,
        group: String,
    },
    /// Also withdraws an entry that is still waiting.
    Left {
        id: Id,
        group: String,
    },
    Offered(Capacity),
    TimePassed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Admit(Id),
    Refuse {
        id: Id,
        misfit: Misfit,
    },
    /// A reservation ran out, and is forgotten.
    Expire(Id),
    /// A child would have waited for its parent, and is forgotten.
    Strand(Id),
    Enter {
        id: Id,
        group: String,
    },
    Bar {
        id: Id,
        group: String,
        why: Barred,
    },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoRoom {
    #[error("only {0} is free")]
    Short(Feature),
    #[error("the room is kept for the groups of running builds")]
    Unsafe,
}

#[derive(Debug)]
pub struct Scheduler {
    ledger: Ledger,
    queue: Queue,
    /// Running builds that wait to enter a group, oldest wish first.
    entering: Vec<(Id, String)>,
    expiries: BTreeMap<Id, Duration>,
    ladder: Ladder,
    /// The time of the last event.
    now: Duration,
}

impl Scheduler {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            ledger: Ledger::new(capacity),
            queue: Queue::default(),
            entering: Vec::new(),
            expiries: BTreeMap::new(),
            ladder: Ladder::default(),
            now: Duration::ZERO,
        }
    }

    /// Books a grant from before a restart, whether or not it still fits.
    pub fn restore(&mut self, id: Id, request: Request, holding: Holding) {
        self.expiries.extend(request.expires.map(|deadline| (id, deadline)));
        self.ledger.restore(id, request, holding);
    }

    pub fn handle(&mut self, event: Event, now: Duration) -> Vec<Action> {
        let mut actions: Vec<Action> = Vec::new();
        self.now = now;
        self.expire(now, &mut actions);
        match event {
            Event::Submitted { id, request } => self.submit(id, request, &mut actions),
            Event::Claimed { id, request, reservation } => {
                self.claim(id, request, reservation, &mut actions)
            }
            Event::Ended(id) => self.forget(id),
            Event::Observed(seen) => {
                for (id, usage) in &seen.builds {
                    self.ledger.observe(*id, with_margin(usage.resident + usage.swapped));
                }
                self.ledger.left_in_pool = seen.left_behind;
                self.ladder.look(&seen, &self.ledger.grants, now);
            }
            Event::DiskFree(bytes) => self.ledger.free_disk = Some(bytes),
            Event::Entering { id, group } => self.begin_entry(id, group, &mut actions),
            Event::Left { id, group } => {
                self.entering.retain(|entry| (entry.0, &entry.1) != (id, &group));
                self.ledger.leave(id, &group);
            }
            Event::Offered(capacity) => {
                self.ledger.set_capacity(capacity);
                for (id, request) in std::mem::take(&mut self.queue).into_requests() {
                    self.submit(id, request, &mut actions);
                }
            }
            Event::TimePassed => {}
        }
        self.serve_entries(&mut actions);
        loop {
            let next = self.next_admissible().or_else(|| self.next_admissible_child());
            if let Some((id, request)) = next.and_then(|id| Some((id, self.queue.remove(id)?))) {
                self.admit(id, request, &mut actions);
            } else if let Some(id) = self.stranded_child() {
                self.forget(id);
                actions.push(Action::Strand(id));
            } else {
                return actions;
            }
        }
    }

    /// Changes what a running build holds, if that is possible now. Follow it with an event.
    pub fn resize(&mut self, id: Id, request: Request) -> Result<(), NoRoom> {
        let Some(grant) = self.grant(id) else { return Ok(()) };
        let (before, mut growth) = (grant.request.clone(), request.base());
        growth.subtract(&before.base());
        let free = self.remaining();
        if let Some(name) = growth.exceeding(&free).next() {
            return Err(NoRoom::Short(Feature {
                group: None,
                name: name.to_owned(),
                amount: Some(free.get(name)),
            }));
        }
        let was_safe = self.is_safe_now();
        self.ledger.change_request(id, request);
        if was_safe && !self.is_safe_now() {
            self.ledger.change_request(id, before);
            return Err(NoRoom::Unsafe);
        }
        Ok(())
    }

    pub fn next_expiry(&self) -> Option<Duration> {
        self.expiries.values().min().copied()
    }

    pub fn capacity(&self) -> Amounts {
        self.ledger.capacity_now()
    }

    /// Those that builds run on: as many as there is `cpu`.
    pub fn offered_cores(&self) -> &[u32] {
        self.ledger.offered_cores()
    }

    pub fn remaining(&self) -> Amounts {
        self.ledger.free()
    }

    pub fn offered(&self) -> &Capacity {
        self.ledger.offered()
    }

    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    pub fn is_anyone_waiting(&self) -> bool {
        self.queue.len() + self.entering.len() > 0
    }

    pub fn grant(&self, id: Id) -> Option<&Grant> {
        self.ledger.grant(id)
    }

    pub fn grants(&self) -> impl Iterator<Item = (Id, &Grant)> {
        self.ledger.grants()
    }

    /// What the last observation calls for.
    pub fn plan(&self) -> &Plan {
        &self.ladder.plan
    }

    /// Whether `reservation` holds all that `request` declares.
    pub fn covers(&self, reservation: Id, request: &Request) -> bool {
        self.grant(reservation).is_some_and(|grant| {
            request.needs.base.counted().iter().all(|(name, amount)| amount <= grant.held.get(name))
        })
    }

    fn submit(&mut self, id: Id, mut request: Request, actions: &mut Vec<Action>) {
        self.queue.remove(id);
        match self.vet(&mut request) {
            Ok(()) => self.queue.push(id, request),
            Err(misfit) => actions.push(Action::Refuse { id, misfit }),
        }
    }

    /// An estimate is only a guess, so it shrinks to fit where a declaration would be refused.
    fn vet(&self, request: &mut Request) -> Result<(), Misfit> {
        request.estimate.clamp_to(&self.ledger.capacity_now());
        self.trim_estimate_of_child(request);
        self.ledger.offered().offer.check(&request.needs)
    }

    /// Only a request that the reservation covers keeps its place; a larger one joins the line.
    fn claim(&mut self, id: Id, request: Request, reservation: Id, actions: &mut Vec<Action>) {
        if self.expiries.contains_key(&reservation) {
            let covered = self.covers(reservation, &request);
            self.forget(reservation);
            // A guess that has grown since must not cost it what it was promised.
            let (mut claim, free) = (request.clone(), self.ledger.free());
            claim.estimate.clamp_to(&free);
            if covered
                && self.vet(&mut claim).is_ok()
                && self.has_space_for(&claim, &claim.base(), &free)
            {
                return self.admit(id, claim, actions);
            }
        }
        self.submit(id, request, actions);
    }

    fn admit(&mut self, id: Id, request: Request, actions: &mut Vec<Action>) {
        self.expiries.extend(request.expires.map(|deadline| (id, deadline)));
        self.ledger.admit(id, request, self.now);
        actions.push(Action::Admit(id));
    }

    fn forget(&mut self, id: Id) {
        self.queue.remove(id);
        self.ledger.release(id);
        self.expiries.remove(&id);
        self.entering.retain(|entry| entry.0 != id);
    }

    fn expire(&mut self, now: Duration, actions: &mut Vec<Action>) {
        let due: Vec<Id> = self
            .expiries
            .iter()
            .filter(|(_, deadline)| **deadline <= now)
            .map(|(id, _)| *id)
            .collect();
        for id in due {
            self.forget(id);
            actions.push(Action::Expire(id));
        }
    }

    fn has_space_for(&self, request: &Request, base: &Amounts, free: &Amounts) -> bool {
        base.fits_in(free)
            && self.is_under_ceilings(request)
            && self.full_shared_limit(request).is_none()
            && self.stays_safe_admitting(request)
    }

    fn is_under_ceilings(&self, request: &Request) -> bool {
        request.needs.groups.is_empty() || request.needs.peak().fits_in(&self.offered().ceilings)
    }

    fn restraints(&self) -> Restraints {
        let cores = self.offered().ceilings.stated(CPU).or(self.ledger.limits().stated(CPU));
        self.ladder.restraints(&self.ledger.grants, cores.unwrap_or(u64::MAX))
    }

    fn next_admissible(&self) -> Option<Id> {
        if self.queue.len() == 0 || self.offered().drained {
            return None;
        }
        let (free, restraints) = (self.ledger.free(), self.restraints());
        let mut backfill = Backfill::new(self);
        for (id, request) in self.queue.heads().take(BACKFILL_DEPTH) {
            let base = request.base();
            let restraint = restraints.on(request);
            if restraint.is_none()
                && self.has_space_for(request, &base, &free)
                && backfill.delayed_by(id, request).is_none()
            {
                return Some(id);
            }
            backfill.hold_room_for(id, request, &base, restraint);
        }
        None
    }
}
