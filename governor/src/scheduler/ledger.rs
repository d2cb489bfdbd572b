//! The host's one set of books: who holds what, down to device units and cores.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Id, Scheduler, Ticket, Topology};
use crate::feature::{Amounts, CPU, DISK, MEM, Offer, is_disk};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capacity {
    /// The totals. A request beyond them can never fit.
    pub offer: Offer,
    /// For each feature that comes in units, the keys of those that may be handed out now.
    pub units: BTreeMap<String, Vec<String>>,
    pub cores: Vec<u32>,
    pub topology: Topology,
    /// What an operator has set. Nothing is admitted beyond it, and a larger request waits.
    pub ceilings: Amounts,
    /// Nothing is admitted, unless a running build waits for it.
    pub drained: bool,
}

/// The particular things that a grant holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holding {
    pub groups: BTreeSet<String>,
    pub units: Vec<HeldUnit>,
    /// Empty unless the build declares `cpu`.
    pub cores: Vec<u32>,
    /// When it was admitted.
    pub since: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HeldUnit {
    pub feature: String,
    pub key: String,
    /// The group that returns it.
    pub group: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Grant {
    pub ticket: Ticket,
    pub holding: Holding,
    /// The base, with every group that the build is inside.
    pub held: Amounts,
    pub(super) maximum: Amounts,
    observed_memory: u64,
    /// What it has been seen to use of disks and VMs. `held` grows to that.
    used: Amounts,
}

impl Grant {
    /// The enforced amount. There is none unless the base declares one.
    pub fn cap(&self, name: &str) -> Option<u64> {
        self.ticket.needs.base.amount(name).map(|_| self.held.get(name))
    }

    /// How far the build is seen to be past its estimate.
    pub fn excess_memory(&self) -> u64 {
        self.observed_memory.saturating_sub(self.held.get(MEM))
    }

    /// The time until it ends, if it lasts as long as history says. Zero once it is overdue.
    pub fn time_left(&self, now: Duration) -> Option<Duration> {
        Some(self.holding.since.saturating_add(self.ticket.duration()?).saturating_sub(now))
    }

    /// Whether this grant, whose id is `own`, was before `waiter` in line or ran when that arrived.
    pub(super) fn was_found_by(&self, own: Id, id: Id, waiter: &Ticket) -> bool {
        self.ticket.position(own) < waiter.position(id) || self.holding.since <= waiter.turn.arrived
    }

    /// What it keeps from others.
    pub fn charged(&self, name: &str) -> u64 {
        self.held.get(name) + if name == MEM { self.excess_memory() } else { 0 }
    }
}

impl Scheduler {
    pub(super) fn set_capacity(&mut self, offered: Capacity) {
        (self.limits, self.offered) = (offered.offer.counted(), offered);
        for grant in self.grants.values_mut() {
            grant.maximum = grant.ticket.maximum(&self.limits);
            grant.maximum.raise_to(&grant.used);
        }
    }

    pub fn offered(&self) -> &Capacity {
        &self.offered
    }

    pub fn grant(&self, id: Id) -> Option<&Grant> {
        self.grants.get(&id)
    }

    pub fn grants(&self) -> impl Iterator<Item = (Id, &Grant)> {
        self.grants.iter().map(|(id, grant)| (*id, grant))
    }

    pub fn capacity(&self) -> Amounts {
        let mut capacity = self.in_service();
        capacity.clamp_to(&self.offered.ceilings);
        // What builds have written is in what they hold, so it must not be taken off here as well.
        for (name, free) in self.free_on_disks.iter() {
            let all = free + self.used.get(name) + self.leaving_disks.get(name);
            capacity.set(name, all.min(capacity.stated(name).unwrap_or(all)));
        }
        capacity
    }

    /// The totals, less the units that are out of service. One that is held counts until returned.
    pub fn in_service(&self) -> Amounts {
        let mut capacity = self.limits.clone();
        for feature in self.offered.units.keys() {
            let usable = self.spare_units(feature).count() as u64 + self.held.get(feature);
            capacity.set(feature, usable.min(self.limits.get(feature)));
        }
        capacity
    }

    /// The cores that builds run on: as many as there is `cpu`.
    pub fn offered_cores(&self) -> &[u32] {
        let count = self.offered_cpu().and_then(|count| usize::try_from(count).ok());
        count.and_then(|count| self.offered.cores.get(..count)).unwrap_or(&self.offered.cores)
    }

    pub(super) fn offered_cpu(&self) -> Option<u64> {
        self.offered.ceilings.stated(CPU).or(self.limits.stated(CPU))
    }

    pub fn remaining(&self) -> Amounts {
        self.free_within(self.capacity(), |_| true)
    }

    /// What the grants leave of `free`. `counts` says whose memory past an estimate is taken.
    pub(super) fn free_within(&self, mut free: Amounts, counts: impl Fn(Id) -> bool) -> Amounts {
        free.subtract(&self.held);
        free.subtract(&self.unbooked(counts));
        free
    }

    /// What would be free if only these were running.
    pub(super) fn room_beside(&self, ids: &BTreeSet<Id>) -> Amounts {
        let mut room = self.capacity();
        ids.iter().filter_map(|id| self.grant(*id)).for_each(|grant| room.subtract(&grant.held));
        room.subtract(&self.unbooked(|id| ids.contains(&id)));
        room
    }

    fn unbooked(&self, counts: impl Fn(Id) -> bool) -> Amounts {
        let counted = self.grants().filter(|(id, _)| counts(*id));
        let excess: u64 = counted.map(|(_, grant)| grant.excess_memory()).sum();
        let left = if self.job_room(&counts).is_some() { self.left_in_pool } else { 0 };
        let mut unbooked = self.leaving_disks.clone();
        unbooked.set(MEM, excess + left + self.job_room(&counts).unwrap_or(0));
        unbooked
    }

    /// The pool's jobs can take turns, so room for the largest is enough. Absent for an empty pool.
    fn job_room(&self, counts: impl Fn(Id) -> bool) -> Option<u64> {
        let pooled = self.grants().filter(|(id, grant)| grant.ticket.is_pooled() && counts(*id));
        Some(pooled.map(|(_, grant)| grant.ticket.largest_job()).max()?.max(self.kept_for_jobs))
    }

    /// What must be free for its admission.
    pub(super) fn wanted_by(&self, ticket: &Ticket) -> Amounts {
        let (mut wanted, largest) = (ticket.base(), ticket.largest_job());
        if largest > 0 {
            let all = (wanted.get(MEM) + largest).min(self.capacity().get(MEM));
            let more = all.saturating_sub(self.job_room(|_| true).unwrap_or(0));
            wanted.set(MEM, wanted.get(MEM).max(more));
        }
        if ticket.estimate.iter().any(|(name, _)| is_disk(name)) {
            let is_guess = |name: &str| is_disk(name) && ticket.estimate.stated(name).is_some();
            wanted.clamp_to(&self.capacity().only(is_guess));
        }
        wanted
    }

    /// Books a grant whether or not it fits, as for one from before a restart.
    pub fn restore(&mut self, id: Id, ticket: Ticket, holding: Holding) {
        self.expiries.extend(ticket.expires.map(|deadline| (id, deadline)));
        let (held, maximum) = (Amounts::default(), ticket.maximum(&self.limits));
        let (observed_memory, used) = (self.least_charge(&ticket), Amounts::default());
        self.book(id, Grant { ticket, holding, held, maximum, observed_memory, used });
    }

    pub(super) fn change_ticket(&mut self, id: Id, ticket: Ticket) {
        let Some(grant) = self.release(id) else { return };
        self.book(id, Grant { maximum: ticket.maximum(&self.limits), ticket, ..grant });
    }

    pub(super) fn release(&mut self, id: Id) -> Option<Grant> {
        let grant = self.grants.remove(&id)?;
        self.held.subtract(&grant.held);
        self.used.subtract(&grant.used);
        Some(grant)
    }

    pub(super) fn enter(&mut self, id: Id, group: &str, extra: &Amounts) {
        let units = self.pick_units(extra, Some(group));
        let Some(mut grant) = self.release(id) else { return };
        grant.holding.groups.insert(group.to_owned());
        grant.holding.units.extend(units);
        self.book(id, grant);
    }

    pub(super) fn leave(&mut self, id: Id, group: &str) {
        let Some(mut grant) = self.release(id) else { return };
        grant.holding.groups.remove(group);
        grant.holding.units.retain(|unit| unit.group.as_deref() != Some(group));
        self.book(id, grant);
    }

    pub(super) fn observe(&mut self, id: Id, memory_bytes: u64) {
        let least = self.grant(id).map_or(0, |grant| self.least_charge(&grant.ticket));
        if let Some(grant) = self.grants.get_mut(&id).filter(|grant| grant.ticket.is_pooled()) {
            grant.observed_memory = memory_bytes.max(least);
        }
    }

    /// Books what a build uses of disks and VMs. True if that has changed; follow it with `serve`.
    pub fn charge(&mut self, id: Id, used: Amounts) -> bool {
        let is_news = self.grant(id).is_some_and(|grant| grant.used != used);
        if let Some(grant) = is_news.then(|| self.release(id)).flatten() {
            self.book(id, Grant { maximum: grant.ticket.maximum(&self.limits), used, ..grant });
        }
        is_news
    }

    fn book(&mut self, id: Id, mut grant: Grant) {
        grant.held = grant.ticket.base();
        let needs = &grant.ticket.needs;
        for demand in grant.holding.groups.iter().filter_map(|group| needs.groups.get(group)) {
            grant.held.add(&demand.counted());
        }
        // An estimate gives way, so that a group which asks for all there is can be entered.
        for (name, _) in grant.ticket.estimate.iter() {
            grant.held.set(name, grant.held.get(name).min(grant.maximum.get(name)));
        }
        let has_cap = needs.base.amount(DISK).is_some();
        grant.held.raise_to(&grant.used.clone().only(|name| name != DISK || !has_cap));
        grant.maximum.raise_to(&grant.used);
        self.used.add(&grant.used);
        let cores = usize::try_from(grant.cap(CPU).unwrap_or(0)).unwrap_or(usize::MAX);
        self.resize_cores(&mut grant.holding.cores, cores, &grant.ticket.cores);
        self.held.add(&grant.held);
        self.grants.insert(id, grant);
    }

    /// Keeps the cores that the build has, and adds the least shared ones.
    fn resize_cores(&self, cores: &mut Vec<u32>, wanted: usize, allowed: &[u32]) {
        cores.retain(|core| self.offered.cores.contains(core));
        if cores.len() < wanted {
            let mut sharers: BTreeMap<u32, usize> = BTreeMap::new();
            for core in self.grants.values().flat_map(|grant| &grant.holding.cores) {
                *sharers.entry(*core).or_default() += 1;
            }
            let cost = |core: &u32| {
                let is_outside = (!allowed.contains(core), !self.offered_cores().contains(core));
                (*core, (is_outside, sharers.get(core).copied().unwrap_or(0)))
            };
            let costs = self.offered.cores.iter().map(cost).collect();
            self.offered.topology.add_cores(cores, wanted, costs, |it| sharers.contains_key(&it));
        }
        cores.truncate(wanted);
    }

    fn spare_units<'a>(&'a self, feature: &'a str) -> impl Iterator<Item = &'a String> {
        let is_held = |key: &String| {
            self.grants.values().flat_map(|grant| &grant.holding.units).any(|unit| unit.key == *key)
        };
        self.offered.units.get(feature).into_iter().flatten().filter(move |key| !is_held(key))
    }

    pub(super) fn pick_units(&self, amounts: &Amounts, group: Option<&str>) -> Vec<HeldUnit> {
        let mut units: Vec<HeldUnit> = Vec::new();
        for (feature, count) in amounts.iter() {
            let keys = self.spare_units(feature).take(usize::try_from(count).unwrap_or(usize::MAX));
            units.extend(keys.map(|key| HeldUnit {
                feature: feature.to_owned(),
                key: key.clone(),
                group: group.map(str::to_owned),
            }));
        }
        units
    }
}
