//! Limits on what the builds of one user, or of one group's members, hold together.
//!
//! A build that waits for such a limit keeps no room on the host, so other users pass it. Under the
//! limit, later builds must leave room for the largest waiter before them, so it does not starve.
//! An estimate counts as at most the whole limit: such a build runs alone, and is never refused.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::{Grant, Id, Scheduler, Ticket};
use crate::feature::{Amounts, CPU, MEM, Misfit, spell_amount};
use crate::text::{plain_name, with_unit};

/// Each build takes one. No feature can have this name.
pub const BUILDS_AT_ONCE: &str = "builds at once";

/// A limit that leaves a build no room.
#[derive(Clone, Debug, PartialEq)]
pub struct Reached {
    pub whose: String,
    pub name: String,
    pub most: u64,
    pub held: u64,
    /// There would be room, but for a build that is before it in line.
    pub is_kept: bool,
}

/// One walk down the line, from the front.
pub(super) struct Tally<'a> {
    scheduler: &'a Scheduler,
    /// By whose limit it is. Each is added up when it is first needed.
    held: BTreeMap<&'a str, Amounts>,
    kept: BTreeMap<&'a str, Amounts>,
    capacity: Option<Amounts>,
}

impl<'a> Tally<'a> {
    pub fn new(scheduler: &'a Scheduler) -> Self {
        Self { scheduler, held: BTreeMap::new(), kept: BTreeMap::new(), capacity: None }
    }

    /// What holds `ticket` back, if anything. Room is kept for it, under the limits up to that one.
    pub fn pass(&mut self, ticket: &'a Ticket) -> Option<Reached> {
        if ticket.allowances.is_empty() {
            return None;
        }
        let (scheduler, reached) = (self.scheduler, self.reached_by(ticket));
        // As on the host, nothing is kept idle for what waits for a unit or an operator.
        if ticket.needs.peak().fits_in(self.capacity.get_or_insert_with(|| scheduler.capacity())) {
            for (whose, most) in in_order(ticket) {
                self.kept.entry(whose).or_default().raise_to(&scheduler.draw_of(ticket, most));
                if reached.as_ref().is_some_and(|it| it.whose == *whose) {
                    break;
                }
            }
        }
        reached
    }

    pub fn reached_by(&mut self, ticket: &'a Ticket) -> Option<Reached> {
        let (scheduler, nothing) = (self.scheduler, Amounts::default());
        in_order(ticket).find_map(|(whose, most)| {
            let wanted = scheduler.draw_of(ticket, most);
            // A parent that waits for a child would otherwise wait for itself.
            if scheduler.is_child(ticket) {
                let blocked = &scheduler.blocked() | &scheduler.ancestors(ticket);
                let held = scheduler.held_under(whose, &blocked);
                return Reached::among(whose, most, &wanted, &held, &nothing);
            }
            let add_up = || scheduler.held_under(whose, &BTreeSet::new());
            let held = self.held.entry(whose).or_insert_with(add_up);
            let kept = self.kept.get(whose.as_str()).unwrap_or(&nothing);
            Reached::among(whose, most, &wanted, held, kept)
        })
    }
}

impl Reached {
    fn among(
        whose: &str,
        most: &Amounts,
        wanted: &Amounts,
        held: &Amounts,
        kept: &Amounts,
    ) -> Option<Self> {
        most.iter().filter(|(name, _)| wanted.get(name) > 0).find_map(|(name, most)| {
            let held = held.get(name);
            let total = held.saturating_add(wanted.get(name));
            (total.saturating_add(kept.get(name)) > most).then(|| {
                let (whose, name) = (whose.to_owned(), name.to_owned());
                Self { whose, name, most, held, is_kept: total <= most }
            })
        })
    }
}

impl fmt::Display for Reached {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { whose, name, most, held, is_kept } = self;
        let (held, most) = (with_unit(name, *held), with_unit(name, *most));
        let rest = if *is_kept { ", and an earlier build is next" } else { "" };
        write!(out, "{}: {whose} holds {held} of {most}{rest}", plain_name(name))
    }
}

impl Scheduler {
    /// For a running build. Nothing is taken from it.
    pub fn set_allowances(&mut self, id: Id, like: &Ticket) {
        if let Some(Grant { ticket, .. }) = self.grants.get_mut(&id) {
            ticket.allowances.clone_from(&like.allowances);
            ticket.turn.weight = like.turn.weight;
        }
    }

    /// The limit that a running build would pass by growing to `amounts`.
    pub fn limit_on_growth(&self, id: Id, amounts: &Amounts) -> Option<Reached> {
        let grant = self.grant(id)?;
        let mut growth = amounts.clone().only(|name| grant.cap(name).is_some());
        growth.subtract(&grant.ticket.base());
        grant.ticket.allowances.iter().find_map(|(whose, most)| {
            let held = self.held_under(whose, &BTreeSet::new());
            Reached::among(whose, most, &growth, &held, &Amounts::default())
        })
    }

    /// As if it were first in line.
    pub(super) fn is_within_allowances(&self, ticket: &Ticket) -> bool {
        Tally::new(self).reached_by(ticket).is_none()
    }

    pub(super) fn limit_in_the_way(&self, id: Id, ticket: &Ticket) -> Option<Reached> {
        let mut tally = Tally::new(self);
        tally.reached_by(ticket).or_else(|| {
            ticket.allowances.first_key_value()?;
            let heads = self.queue.heads();
            let ahead = heads.take_while(|(other, it)| it.position(*other) < ticket.position(id));
            let shares_one =
                |it: &Ticket| it.allowances.keys().any(|key| ticket.allowances.contains_key(key));
            for (_, waiter) in ahead.filter(|(_, it)| !it.is_paused && shares_one(it)) {
                tally.pass(waiter);
            }
            tally.reached_by(ticket)
        })
    }

    /// Its groups count from the start, so that entering one never has to wait for a limit.
    fn draw_of(&self, ticket: &Ticket, most: &Amounts) -> Amounts {
        let mut drawn = as_one_build(ticket.maximum(&self.limits));
        drawn.clamp_to(most);
        drawn
    }

    fn held_under(&self, whose: &str, except: &BTreeSet<Id>) -> Amounts {
        let mut held = Amounts::default();
        for (id, grant) in self.grants() {
            if grant.ticket.allowances.contains_key(whose) && !except.contains(&id) {
                held.add(&as_one_build(grant.maximum.clone()));
                held.set(MEM, held.get(MEM).saturating_add(grant.excess_memory()));
            }
        }
        held
    }
}

/// The user's comes before the groups', so a build that waits for it keeps nothing from other members.
fn in_order(ticket: &Ticket) -> impl Iterator<Item = (&String, &Amounts)> {
    ticket.allowances.iter().rev()
}

/// One that declares no cores still needs one.
fn as_one_build(mut amounts: Amounts) -> Amounts {
    amounts.raise_to(&[(BUILDS_AT_ONCE, 1), (CPU, 1)].into_iter().collect());
    amounts
}

/// For the timetable, which knows only what builds are admitted with.
pub(super) fn fits_beside<'a>(
    ticket: &Ticket,
    running: impl Iterator<Item = &'a Ticket> + Clone,
) -> bool {
    ticket.allowances.iter().all(|(whose, most)| {
        let (mut wanted, mut held) = (as_one_build(ticket.base()), Amounts::default());
        wanted.clamp_to(most);
        let others = running.clone().filter(|it| it.allowances.contains_key(whose));
        others.for_each(|it| held.add(&as_one_build(it.base())));
        Reached::among(whose, most, &wanted, &held, &Amounts::default()).is_none()
    })
}

/// Only what is declared can be too much.
pub(super) fn check(ticket: &Ticket) -> Result<(), Misfit> {
    for (whose, most) in &ticket.allowances {
        let mut declared = ticket.needs.base.counted();
        ticket.needs.groups.values().for_each(|demand| declared.add(&demand.counted()));
        if let Some(name) = declared.exceeding(most).next() {
            let word = |it: &Amounts| format!("{name}:{}", spell_amount(name, it.get(name)));
            let (wanted, whose, most) = (word(&declared), whose.clone(), word(most));
            return Err(Misfit::OverLimit { wanted, whose, most });
        }
    }
    Ok(())
}
