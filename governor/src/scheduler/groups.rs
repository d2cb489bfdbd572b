//! Entering groups without deadlock.
//!
//! A build that waits for a group keeps its base, so two such builds can each hold what the other
//! needs. Their maxima are declared, so the banker's algorithm applies: grant only what leaves an
//! order in which every running build can get its maximum and finish. In that order a parent
//! comes after its children, since it waits for them.

use std::collections::BTreeSet;

use super::{Action, Grant, Id, Scheduler, Ticket};
use crate::feature::Amounts;

/// Why a build cannot enter a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Barred {
    #[error("it is not among this build's needs")]
    Undeclared,
    #[error("with what this build holds already, it needs more than the host offers")]
    TooLarge,
    #[error("the offer shrank under running builds, and waiting could deadlock them; try again")]
    OfferShrank,
}

/// What a build holds, and the most that it may come to hold.
#[derive(Clone, Copy)]
struct Account<'a> {
    id: Id,
    ticket: &'a Ticket,
    held: &'a Amounts,
    maximum: &'a Amounts,
}

impl<'a> Account<'a> {
    fn of((id, grant): (Id, &'a Grant)) -> Self {
        Self { id, ticket: &grant.ticket, held: &grant.held, maximum: &grant.maximum }
    }

    fn wishes(&self) -> impl Iterator<Item = (&str, u64)> {
        self.maximum.iter().filter(|(name, amount)| *amount > self.held.get(name))
    }
}

impl Scheduler {
    pub(super) fn begin_entry(&mut self, id: Id, group: String, actions: &mut Vec<Action>) {
        match self.grant(id) {
            Some(grant) if grant.holding.groups.contains(&group) => {
                actions.push(Action::Enter { id, group })
            }
            Some(grant) if grant.ticket.needs.groups.contains_key(&group) => {
                let entry = (id, group);
                if !self.entering.contains(&entry) {
                    self.entering.push(entry);
                }
            }
            _ => actions.push(Action::Bar { id, group, why: Barred::Undeclared }),
        }
    }

    /// Entries come before admissions, and any may pass another: the builds that they unblock are
    /// the ones that everybody else is waiting for.
    pub(super) fn serve_entries(&mut self, actions: &mut Vec<Action>) {
        let mut index: usize = 0;
        while let Some((id, group)) = self.entering.get(index).cloned() {
            match self.judge_entry(id, &group) {
                Ok(None) => {
                    index += 1;
                    continue;
                }
                Ok(Some(extra)) => {
                    self.enter(id, &group, &extra);
                    actions.push(Action::Enter { id, group });
                }
                Err(why) => actions.push(Action::Bar { id, group, why }),
            }
            self.entering.remove(index);
            index = 0;
        }
    }

    /// What to take now, or nothing if the build must wait.
    fn judge_entry(&self, id: Id, group: &str) -> Result<Option<Amounts>, Barred> {
        let grant = self.grant(id).ok_or(Barred::Undeclared)?;
        let extra = extra_for(grant, group);
        let mut after = grant.held.clone();
        after.add(&extra);
        // An estimate gives way to a group, but one group does not to another.
        let (needs, inside) = (&grant.ticket.needs, &grant.holding.groups);
        let mut declared = needs.base.counted();
        let entered =
            needs.groups.iter().filter(|(name, _)| *name == group || inside.contains(*name));
        entered.for_each(|(_, demand)| declared.add(&demand.counted()));
        if !after.fits_in(&self.limits) || !declared.fits_in(&self.limits) {
            return Err(Barred::TooLarge);
        }
        let fits = extra.fits_in(&self.free_for_entry(id));
        let others = self.accounts().filter(|other| other.id != id);
        let entered = Account { held: &after, ..Account::of((id, grant)) };
        if fits && self.is_safe(others.chain([entered]).collect()) {
            Ok(Some(extra))
        } else if self.is_safe_now() {
            Ok(None)
        } else if fits {
            Ok(Some(extra))
        } else {
            Err(Barred::OfferShrank)
        }
    }

    /// Memory past an estimate counts only while its build can still finish and return it. The
    /// ceilings give way where waiting could not help, since a group is promised at admission.
    pub(super) fn free_for_entry(&self, id: Id) -> Amounts {
        let with_ancestors =
            |(id, grant): (Id, &Grant)| self.ancestors(&grant.ticket).into_iter().chain([id]);
        let waiting: BTreeSet<Id> = self.entrants().flat_map(with_ancestors).collect();
        let can_finish = |other: Id| !waiting.contains(&other);
        let could_fit = self.grant(id).is_some_and(|it| it.maximum.fits_in(&self.offered.ceilings));
        let can_wait = could_fit && self.grants().any(|(other, _)| can_finish(other));
        let capacity = if can_wait { self.capacity() } else { self.in_service() };
        self.free_within(capacity, can_finish)
    }

    /// A build with no groups needs nothing more to finish, so it cannot make things worse.
    pub(super) fn stays_safe_admitting(&self, ticket: &Ticket) -> bool {
        ticket.needs.groups.is_empty() || {
            let (held, maximum) = (&ticket.base(), &ticket.maximum(&self.limits));
            let newcomer = Account { id: Id::MAX, ticket, held, maximum };
            self.is_safe(self.accounts().chain([newcomer]).collect())
        }
    }

    pub(super) fn is_safe_now(&self) -> bool {
        self.is_safe(self.accounts().collect())
    }

    /// The running builds that wait to enter a group.
    pub(super) fn entrants(&self) -> impl Iterator<Item = (Id, &Grant)> {
        self.entering.iter().filter_map(|(id, _)| Some((*id, self.grant(*id)?)))
    }

    fn accounts(&self) -> impl Iterator<Item = Account<'_>> {
        self.grants().map(Account::of)
    }

    fn is_safe(&self, mut unfinished: Vec<Account<'_>>) -> bool {
        let limits = &self.limits;
        let mut held = Amounts::default();
        unfinished.iter().for_each(|account| held.add(account.held));
        loop {
            let parents: BTreeSet<Id> =
                unfinished.iter().flat_map(|account| account.ticket.parents()).collect();
            let count = unfinished.len();
            unfinished.retain(|account| {
                let fits = |(name, amount): (&str, u64)| {
                    let total = held.get(name) - account.held.get(name) + amount;
                    limits.stated(name).is_none_or(|limit| total <= limit)
                };
                let can_finish = !parents.contains(&account.id) && account.wishes().all(fits);
                if can_finish {
                    held.subtract(account.held);
                }
                !can_finish
            });
            if unfinished.len() == count {
                return unfinished.is_empty();
            }
        }
    }
}

/// What entering adds. Where the base is an estimate, the sum stops at the maximum.
pub(super) fn extra_for(grant: &Grant, group: &str) -> Amounts {
    let demand = grant.ticket.needs.groups.get(group);
    let mut extra = demand.map(|demand| demand.counted()).unwrap_or_default();
    let headroom = |name: &str| grant.maximum.get(name).saturating_sub(grant.held.get(name));
    extra.clamp_to(&grant.ticket.estimate.iter().map(|(name, _)| (name, headroom(name))).collect());
    extra
}
