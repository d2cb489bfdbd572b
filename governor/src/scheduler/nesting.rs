//! Children: requests that a running build waits for, so that it cannot end before they do.
//!
//! A child keeps its own place in line, but not behind anything that waits for a parent to end. One
//! that itself waits for what parents hold is stranded: it leaves the line, to share its parent's grant.

use std::collections::BTreeSet;

use super::backfill::Backfill;
use super::{BACKFILL_DEPTH, Grant, Id, Restraint, Scheduler, Ticket};
use crate::feature::{Amounts, MEM};

impl Scheduler {
    pub(super) fn is_child(&self, ticket: &Ticket) -> bool {
        ticket.parents().any(|id| self.grant(id).is_some())
    }

    /// A guess must not strand a child in a grant that is smaller than the room beside it.
    pub(super) fn trim_estimate_of_child(&self, ticket: &mut Ticket) {
        let Some(parent) = ticket.parents().find_map(|id| self.grant(id)) else { return };
        ticket.estimate = std::mem::take(&mut ticket.estimate).only(|name| name == MEM);
        let room = self.room_beside_ancestors(ticket);
        if parent.cap(MEM).is_some_and(|cap| cap < room.get(MEM)) {
            ticket.estimate.clamp_to(&room);
        }
    }

    pub(super) fn next_admissible_child(&self) -> Option<Id> {
        let mut children = self.waiting_children().peekable();
        children.peek()?;
        let (free, restraints) = (self.remaining(), self.restraints());
        // A restraint waits for the pool to move on, which parents cannot, however busy they look.
        let blocked = self.blocked();
        let pool_can_move =
            self.grants().any(|(id, grant)| grant.ticket.is_pooled() && !blocked.contains(&id));
        let admissible = children.find(|(id, child)| {
            restraints.on(child).is_none_or(|it| it != Restraint::Pressure && !pool_can_move)
                && self.has_space_for(child, &child.base(), &free)
                && self.is_within_allowances(child)
                && self.waiter_before_child(*id, child).is_none()
        });
        admissible.map(|(id, _)| id)
    }

    /// The waiter that this child must not pass. It may pass the first that waits for a parent to
    /// end, and all behind that one, since they may be waiting for it in turn.
    pub(super) fn waiter_before_child(&self, id: Id, child: &Ticket) -> Option<Id> {
        let blocked = self.blocked();
        if self.offered.drained || self.entering.iter().any(|entry| blocked.contains(&entry.0)) {
            return None;
        }
        let room = self.room_beside(&blocked);
        let (mut backfill, restraints) = (Backfill::new(self), self.restraints());
        let ahead = self.contenders().take(BACKFILL_DEPTH).take_while(|(other, waiter)| {
            waiter.position(*other) < child.position(id)
                && self.could_finish_in(waiter, &room)
                && restraints.on(waiter).is_none()
                && self.full_shared_limit(waiter).is_none()
        });
        for (other, waiter) in ahead {
            backfill.add_waiter(other, waiter, &waiter.base(), None);
        }
        backfill.delayed_by(id, child)
    }

    /// A child that has no room beside its ancestors. If none fits beside all parents, the last.
    pub(super) fn stranded_child(&self) -> Option<Id> {
        // A larger one waits for a device or an operator, as any request would.
        let fits_host = |(_, child): &(Id, &Ticket)| self.could_finish_in(child, &self.capacity());
        let children: Vec<(Id, &Ticket)> = self.waiting_children().filter(fits_host).collect();
        let (last, _) = children.last()?;
        let room = self.room_beside(&self.blocked());
        let has_no_room = |child| !self.could_finish_in(child, &self.room_beside_ancestors(child));
        let shut_out = children.iter().find(|(_, child)| has_no_room(child));
        let none_fits = || children.iter().all(|(_, child)| !self.could_finish_in(child, &room));
        shut_out.map(|(id, _)| *id).or_else(|| none_fits().then_some(*last))
    }

    /// The running builds that cannot end before a waiting child does: its ancestors, and those
    /// that wait for a group which has no room beside them.
    pub(crate) fn blocked(&self) -> BTreeSet<Id> {
        if self.waiting_children().next().is_none() {
            return BTreeSet::new();
        }
        let mut stuck: Vec<(Id, &Grant)> = self.entrants().collect();
        loop {
            let waiting = self.waiting_children().map(|(_, child)| child);
            let blocked: BTreeSet<Id> = (waiting.chain(stuck.iter().map(|(_, it)| &it.ticket)))
                .flat_map(|ticket| self.ancestors(ticket))
                .chain(stuck.iter().map(|(id, _)| *id))
                .collect();
            let can_enter = |(id, grant): &(Id, &Grant)| {
                grant.maximum.fits_in(&self.room_beside(&(&blocked - &BTreeSet::from([*id]))))
            };
            let Some(index) = stuck.iter().position(can_enter) else { return blocked };
            stuck.swap_remove(index);
        }
    }

    fn room_beside_ancestors(&self, ticket: &Ticket) -> Amounts {
        self.room_beside(&self.ancestors(ticket))
    }

    fn could_finish_in(&self, ticket: &Ticket, room: &Amounts) -> bool {
        ticket.maximum(&self.limits).fits_in(room)
    }

    fn waiting_children(&self) -> impl Iterator<Item = (Id, &Ticket)> {
        self.queue.children().filter(|(_, ticket)| self.is_child(ticket))
    }

    /// Its parents, theirs and so on, as far as they are still running.
    pub(super) fn ancestors(&self, ticket: &Ticket) -> BTreeSet<Id> {
        let (mut found, mut unvisited) = (BTreeSet::new(), Vec::from_iter(ticket.parents()));
        while let Some(id) = unvisited.pop() {
            if let Some(grant) = self.grant(id).filter(|_| found.insert(id)) {
                unvisited.extend(grant.ticket.parents());
            }
        }
        found
    }
}
