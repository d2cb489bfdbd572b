//! Entering groups without deadlock.
//!
//! A build that waits for a group keeps its base, so two such builds can each hold what the other
//! needs. Their maxima are declared, so the banker's algorithm applies: grant only what leaves an
//! order in which every running build can get its whole claim and finish.

use super::{Action, Grant, Id, Request, Scheduler};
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
type Account<'a> = (&'a Amounts, &'a Amounts);

impl Scheduler {
    pub(super) fn begin_entry(&mut self, id: Id, group: String, actions: &mut Vec<Action>) {
        match self.ledger.grant(id) {
            Some(grant) if grant.holding.groups.contains(&group) => {
                actions.push(Action::Enter { id, group })
            }
            Some(grant) if grant.request.needs.groups.contains_key(&group) => {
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
                    self.ledger.enter(id, &group, &extra);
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
        let grant = self.ledger.grant(id).ok_or(Barred::Undeclared)?;
        let extra = extra_for(grant, group);
        let mut after = grant.held.clone();
        after.add(&extra);
        if !after.fits_in(self.ledger.limits()) {
            return Err(Barred::TooLarge);
        }
        let fits = extra.fits_in(&self.free_for_entry(id));
        let others =
            self.ledger.grants().filter(|(other, _)| *other != id).map(|(_, other)| account(other));
        if fits && self.is_safe(others.chain([(&after, &grant.claim)])) {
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
        let can_finish = |other: Id| self.entering.iter().all(|entry| entry.0 != other);
        let could_fit = self
            .ledger
            .grant(id)
            .is_some_and(|grant| grant.claim.fits_in(&self.offered().ceilings));
        let can_wait = could_fit && self.ledger.grants().any(|(other, _)| can_finish(other));
        let capacity = if can_wait { self.ledger.capacity_now() } else { self.ledger.in_service() };
        self.ledger.free_within(capacity, can_finish)
    }

    /// A build with no groups needs nothing more to finish, so it cannot make things worse.
    pub(super) fn stays_safe_admitting(&self, request: &Request) -> bool {
        request.needs.groups.is_empty()
            || self.is_safe(
                self.accounts().chain([(&request.base(), &request.claim(self.ledger.limits()))]),
            )
    }

    pub(super) fn is_safe_now(&self) -> bool {
        self.is_safe(self.accounts())
    }

    fn accounts(&self) -> impl Iterator<Item = Account<'_>> {
        self.ledger.grants().map(|(_, grant)| account(grant))
    }

    fn is_safe<'a>(&self, accounts: impl Iterator<Item = Account<'a>>) -> bool {
        let mut unfinished: Vec<Account<'_>> = accounts
            .filter(|(held, claim)| claim.iter().any(|(name, amount)| amount > held.get(name)))
            .collect();
        let mut held = Amounts::default();
        unfinished.iter().for_each(|account| held.add(account.0));
        let limits = self.ledger.limits();
        let can_finish = |(own, claim): &Account<'_>, held: &Amounts| {
            claim.iter().filter(|(name, amount)| *amount > own.get(name)).all(|(name, amount)| {
                limits
                    .stated(name)
                    .is_none_or(|limit| held.get(name) - own.get(name) + amount <= limit)
            })
        };
        while let Some(index) = unfinished.iter().position(|account| can_finish(account, &held)) {
            held.subtract(unfinished.swap_remove(index).0);
        }
        unfinished.is_empty()
    }
}

fn account(grant: &Grant) -> Account<'_> {
    (&grant.held, &grant.claim)
}

/// What entering adds. Where the base is an estimate, the sum stops at the claim.
pub(super) fn extra_for(grant: &Grant, group: &str) -> Amounts {
    let mut extra =
        grant.request.needs.groups.get(group).map(|demand| demand.counted()).unwrap_or_default();
    let headroom = |(name, _): (&str, u64)| {
        (name.to_owned(), grant.claim.get(name).saturating_sub(grant.held.get(name)))
    };
    extra.clamp_to(&grant.request.estimate.iter().map(headroom).collect());
    extra
}
