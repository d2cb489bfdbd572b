//! Why something is not running yet, in numbers. `governor/report` puts them into words.

use std::cmp::Reverse;

use super::backfill::Backfill;
use super::groups::extra_for;
use super::queue::Queue;
use super::{BACKFILL_DEPTH, Id, Reached, Restraint, Scheduler, Ticket};
use crate::feature::{Amounts, Misfit};

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub wanted: Amounts,
    /// The names in `wanted` that are a guess.
    pub estimated: Vec<String>,
    pub obstacle: Obstacle,
    /// 1 for the first in line.
    pub place: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Short(Vec<Shortage>),
    /// It fits, but could keep this older request waiting.
    Behind(Id),
    /// It fits, but running builds may need the room to enter their groups.
    Unsafe,
    Drained,
    Paused,
    /// The other builds of its user, or of a group, leave it no room under their limit.
    Allowance(Reached),
    /// The other builds of its daemon have all of the limit of this name.
    SharedLimit(String),
    Restrained(Restraint),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shortage {
    pub name: String,
    pub free: u64,
    pub capacity: u64,
    /// Largest first.
    pub holders: Vec<(Id, u64)>,
}

impl Scheduler {
    /// What would become of `ticket` if it came now: nothing means that it would start.
    pub fn forecast(&self, mut ticket: Ticket) -> Result<Option<Wait>, Misfit> {
        self.vet(&mut ticket)?;
        Ok(self.wait_at(Id::MAX, &ticket))
    }

    pub fn wait_for_admission(&self, id: Id) -> Option<Wait> {
        self.wait_at(id, self.queue.get(id)?)
    }

    /// 1 for the first in line.
    pub fn place_of(&self, id: Id) -> Option<usize> {
        Some(self.queue.ahead_of(self.queue.get(id)?.position(id)) + 1)
    }

    /// The groups that `id` waits to enter.
    pub fn waits_for_groups(&self, id: Id) -> impl Iterator<Item = (&str, Wait)> {
        let entries = (1..).zip(&self.entering).filter(move |(_, entry)| entry.0 == id);
        entries.filter_map(move |(place, (_, group))| {
            let (wanted, estimated) = (extra_for(self.grant(id)?, group), Vec::new());
            let obstacle =
                self.shortages(&wanted, &self.free_for_entry(id)).unwrap_or(Obstacle::Unsafe);
            Some((group.as_str(), Wait { wanted, estimated, obstacle, place }))
        })
    }

    fn wait_at(&self, id: Id, ticket: &Ticket) -> Option<Wait> {
        let wanted = if self.is_under_ceilings(ticket) {
            self.wanted_by(ticket)
        } else {
            ticket.needs.peak()
        };
        let obstacle = (self.offered.drained && !self.is_child(ticket))
            .then_some(Obstacle::Drained)
            .or(ticket.is_paused.then_some(Obstacle::Paused))
            .or_else(|| self.limit_in_the_way(id, ticket).map(Obstacle::Allowance))
            .or_else(|| self.shortages(&wanted, &self.remaining()))
            .or_else(|| self.full_shared_limit(ticket).cloned().map(Obstacle::SharedLimit))
            .or_else(|| self.restraints().on(ticket).map(Obstacle::Restrained))
            .or_else(|| self.waiter_in_the_way(id, ticket).map(Obstacle::Behind))
            .or_else(|| (!self.stays_safe_admitting(ticket)).then_some(Obstacle::Unsafe))?;
        let place = self.queue.ahead_of(ticket.position(id)) + 1;
        Some(Wait { wanted, estimated: ticket.estimated(), obstacle, place })
    }

    fn waiter_in_the_way(&self, id: Id, ticket: &Ticket) -> Option<Id> {
        if self.is_child(ticket) {
            return self.waiter_before_child(id, ticket);
        }
        let (mut backfill, restraints) = (Backfill::new(self), self.restraints());
        let is_ahead =
            |(other, waiting): &(Id, &Ticket)| waiting.position(*other) < ticket.position(id);
        for (index, (older, waiting)) in self.contenders().take_while(is_ahead).enumerate() {
            if index + 1 == BACKFILL_DEPTH || Queue::share_a_lane(waiting, ticket) {
                return Some(older);
            }
            backfill.add_waiter(older, waiting, &self.wanted_by(waiting), restraints.on(waiting));
        }
        backfill.delayed_by(id, ticket)
    }

    fn shortages(&self, wanted: &Amounts, free: &Amounts) -> Option<Obstacle> {
        let shortage = |name: &str| {
            let charged = self.grants().map(|(id, grant)| (id, grant.charged(name)));
            let mut holders: Vec<(Id, u64)> = charged.filter(|(_, amount)| *amount > 0).collect();
            holders.sort_by_key(|(_, amount)| Reverse(*amount));
            let (free, capacity) = (free.get(name), self.capacity().get(name));
            Shortage { name: name.to_owned(), free, capacity, holders }
        };
        let shortages: Vec<Shortage> = wanted.exceeding(free).map(shortage).collect();
        (!shortages.is_empty()).then_some(Obstacle::Short(shortages))
    }
}
