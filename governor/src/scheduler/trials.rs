//! Letting a build that may be trivial start out of turn.
//!
//! Most derivations take a moment and next to no memory, and nothing says which until they have
//! run. One that can be restarted is therefore tried at once, in memory that is counted for others
//! and not in use. If it turns out large, it has the least work to lose.
//!
//! It passes only waiters that would wait even if nothing of its kind had ever passed them. So a
//! waiter is delayed once, by the trials that are running then, and not for ever.

use std::collections::BTreeSet;

use super::sizing::default_estimate;
use super::{BACKFILL_DEPTH, Backfill, Id, Restraints, Scheduler, Ticket};
use crate::feature::{MEM, MIB};

/// What a trial is taken to need until it has been seen.
const TRIAL_BYTES: u64 = 8 * MIB;
/// This part of the offer must be unused.
const SPARE_PART: u64 = 16;

impl Scheduler {
    pub(super) fn next_trial(&self) -> Option<Id> {
        let heads = self.contenders().take(BACKFILL_DEPTH);
        let mut trials = heads.filter(|(_, ticket)| ticket.may_be_trivial).peekable();
        trials.peek().filter(|_| !self.offered.drained && self.entering.is_empty())?;
        let (unused, restraints) = (self.unused_memory(), self.restraints());
        let can_start = |(id, trial): &(Id, &Ticket)| {
            unused >= self.capacity().get(MEM) / SPARE_PART + TRIAL_BYTES
                && restraints.allow_trial(trial)
                && self.wanted_by(trial).only(|name| name != MEM).fits_in(&self.remaining())
                && self.full_shared_limit(trial).is_none()
                && self.delays_nobody(*id, trial, &restraints)
        };
        trials.find(can_start).map(|(id, _)| id)
    }

    /// A trial may have been admitted with no estimate, and declared builds must still leave it room.
    pub(super) fn least_charge(&self, ticket: &Ticket) -> u64 {
        match ticket.prediction {
            _ if !ticket.may_be_trivial => 0,
            Some(_) => TRIAL_BYTES,
            None => default_estimate(self.limits.get(MEM)),
        }
    }

    fn unused_memory(&self) -> u64 {
        let used = self.grants().map(|(id, grant)| match grant.ticket.is_pooled() {
            true => self.ladder.size_of(id).unwrap_or(TRIAL_BYTES),
            false => grant.held.get(MEM),
        });
        let unused = self.capacity().get(MEM).saturating_sub(used.sum::<u64>() + self.left_in_pool);
        if self.plan().is_squeezed { unused.min(self.plan().room) } else { unused }
    }

    /// One that stands behind another waiter gets its turn when that has gone.
    fn delays_nobody(&self, id: Id, trial: &Ticket, restraints: &Restraints) -> bool {
        let mut backfill = Backfill::new(self);
        self.contenders().take_while(|(other, _)| *other != id).all(|(id, waiter)| {
            let is_behind = backfill.delayed_by(id, waiter).is_some();
            backfill.add_waiter(id, waiter, &self.wanted_by(waiter), restraints.on(waiter));
            is_behind || self.waits_anyway(id, waiter, trial)
        })
    }

    fn waits_anyway(&self, id: Id, waiter: &Ticket, trial: &Ticket) -> bool {
        let counted = self.grants().filter(|(other, grant)| {
            let is_of_its_kind =
                grant.ticket.may_be_trivial && (grant.ticket.is_brief || !trial.is_brief);
            !is_of_its_kind || grant.was_found_by(*other, id, waiter)
        });
        let counted: BTreeSet<Id> = counted.map(|(id, _)| id).collect();
        !waiter.maximum(&self.limits).fits_in(&self.room_beside(&counted))
            || self.restraints_among(|id| counted.contains(&id)).on(waiter).is_some()
    }
}
