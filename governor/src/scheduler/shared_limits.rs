//! A daemon's own limits, which its builds share within the offer.
//!
//! We let a daemon start more builds than it would by itself, so we must also keep them from
//! crowding under its limit. One build always may run: a limit is the kernel's to enforce, and
//! refuses nothing.

use std::collections::BTreeSet;

use super::{Grant, Scheduler, Ticket};
use crate::feature::{Amounts, CPU, MEM};

/// Builds that declare no cores share them, this many to each.
const BUILDS_PER_CORE: u64 = 2;

impl Scheduler {
    /// The name of a limit under which the running builds leave `ticket` no room.
    pub(super) fn full_shared_limit<'a>(&self, ticket: &'a Ticket) -> Option<&'a String> {
        let is_full = |(name, most): &(&String, &Amounts)| {
            // A parent that waits for a child would otherwise wait for itself.
            let blocked = match self.is_child(ticket) {
                true => &self.blocked() | &self.ancestors(ticket),
                false => BTreeSet::new(),
            };
            let shares_it = |(id, grant): &(_, &Grant)| {
                grant.ticket.shared_limits.contains_key(*name) && !blocked.contains(id)
            };
            let others: Vec<&Grant> = self.grants().filter(shares_it).map(|(_, it)| it).collect();
            let memory = others.iter().map(|grant| grant.charged(MEM));
            let memory = memory.fold(ticket.base().get(MEM), u64::saturating_add);
            let seats: u64 = others.iter().map(|it| &it.ticket).chain([ticket]).map(seats).sum();
            !others.is_empty()
                && (most.stated(MEM).is_some_and(|most| memory > most)
                    || most.stated(CPU).is_some_and(|most| seats.div_ceil(BUILDS_PER_CORE) > most))
        };
        let mut stated = ticket.shared_limits.iter().filter(|(_, it)| it.iter().next().is_some());
        stated.find(is_full).map(|(name, _)| name)
    }
}

fn seats(ticket: &Ticket) -> u64 {
    ticket.needs.base.amount(CPU).map_or(1, |cores| cores.saturating_mul(BUILDS_PER_CORE))
}
