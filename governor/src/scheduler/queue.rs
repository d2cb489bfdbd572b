//! The line. Similar requests share a lane, so a thousand of one kind hide no other behind them.
//!
//! A request counts as having arrived a bounded time before it did, and never goes ahead of another
//! user's first. So only finitely many can ever come to stand before any one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use super::ticket::Position;
use super::{Id, Ticket, Turn};
use crate::feature::Needs;

/// Each point of priority counts as this long in line.
const HEAD_START_PER_PRIORITY: Duration = Duration::from_secs(600);
/// Among builds that come together the long ones go first, or one of them would end last, alone.
const CPU_SECONDS_PER_SECOND_OF_HEAD_START: u32 = 100;
const MOST_HEAD_START: Duration = Duration::from_secs(60);
/// A build with no history could be a long one.
const UNKNOWN_CPU_TIME: Duration = Duration::from_secs(300);

/// The needs, the orders of magnitude of the estimates and of the duration, the limits that it
/// shares, and how it may go out of turn or is held.
type Lane = (Needs, Vec<Option<u32>>, Option<u32>, Vec<String>, [bool; 3]);

#[derive(Debug, Default)]
pub(super) struct Queue {
    tickets: BTreeMap<Id, Arc<Ticket>>,
    lanes: BTreeMap<Lane, BTreeSet<Position>>,
    heads: BTreeMap<Position, Arc<Ticket>>,
    /// Sorted. Requests come near its back and leave near its front, so little has to move.
    line: VecDeque<Position>,
    /// By priority and user.
    owners: BTreeMap<(i32, u32), BTreeSet<Position>>,
    children: BTreeSet<Position>,
}

impl Queue {
    /// `memory_share` is the part of the host's memory that history gives it. A large build goes
    /// before small ones, which fill the gaps beside it.
    pub fn rank(&self, ticket: &Ticket, memory_share: f64) -> i64 {
        let Turn { user, priority, arrived, .. } = ticket.turn;
        let for_length =
            ticket.cpu_time().unwrap_or(UNKNOWN_CPU_TIME) / CPU_SECONDS_PER_SECOND_OF_HEAD_START;
        let for_size = MOST_HEAD_START.mul_f64(memory_share.min(1.0).powi(2));
        let natural = micros(arrived)
            - micros(MOST_HEAD_START.min(for_length + for_size))
            - i64::from(priority) * micros(HEAD_START_PER_PRIORITY);
        // Users take turns. With weights of 3 and 2, it comes after two more of the other's than its
        // owner's third last does.
        let own = || self.owners.get(&(priority, user)).into_iter().flatten().rev();
        let others = self.owners.range((priority, 0)..=(priority, u32::MAX));
        let next_turns = others.filter(|((_, other), _)| *other != user).filter_map(|(_, line)| {
            let (_, last) = line.last()?;
            let (own_turns, their_turns) = turns(ticket, self.get(*last)?);
            let start = own().nth(own_turns - 1).map_or(Unbounded, Excluded);
            line.range((start, Unbounded)).take(their_turns).last()
        });
        let next_turn =
            next_turns.max().map(|turn| own().next().map_or(turn, |last| last.max(turn)));
        next_turn.map_or(natural, |(rank, _)| natural.min(*rank))
    }

    pub fn push(&mut self, id: Id, ticket: Ticket) {
        let (position, ticket) = (ticket.position(id), Arc::new(ticket));
        self.tickets.insert(id, ticket.clone());
        self.line.insert(self.ahead_of(position), position);
        self.owners.entry(owner(&ticket)).or_default().insert(position);
        self.children.extend(ticket.parents().next().map(|_| position));
        self.edit_lane(&ticket, |lane| lane.insert(position));
    }

    pub fn remove(&mut self, id: Id) -> Option<Ticket> {
        let ticket = self.tickets.remove(&id)?;
        let position = ticket.position(id);
        self.line.remove(self.ahead_of(position));
        self.children.remove(&position);
        let line = self.owners.entry(owner(&ticket)).or_default();
        line.remove(&position);
        if line.is_empty() {
            self.owners.remove(&owner(&ticket));
        }
        self.edit_lane(&ticket, |lane| lane.remove(&position));
        Some(Arc::unwrap_or_clone(ticket))
    }

    pub fn get(&self, id: Id) -> Option<&Ticket> {
        self.tickets.get(&id).map(Arc::as_ref)
    }

    pub fn in_order(&self) -> impl Iterator<Item = (Id, &Ticket)> {
        self.line.iter().filter_map(|(_, id)| Some((*id, self.get(*id)?)))
    }

    /// The first of each lane, in order.
    pub fn heads(&self) -> impl Iterator<Item = (Id, &Ticket)> {
        self.heads.iter().map(|((_, id), ticket)| (*id, ticket.as_ref()))
    }

    /// Those that name a parent, in order.
    pub fn children(&self) -> impl Iterator<Item = (Id, &Ticket)> {
        self.children.iter().filter_map(|(_, id)| Some((*id, self.get(*id)?)))
    }

    pub fn ahead_of(&self, position: Position) -> usize {
        self.line.partition_point(|other| *other < position)
    }

    pub fn share_a_lane(one: &Ticket, other: &Ticket) -> bool {
        lane(one) == lane(other)
    }

    pub fn len(&self) -> usize {
        self.tickets.len()
    }

    pub fn into_tickets(self) -> impl Iterator<Item = (Id, Ticket)> {
        self.tickets.into_iter().map(|(id, ticket)| (id, Arc::unwrap_or_clone(ticket)))
    }

    fn edit_lane(&mut self, like: &Ticket, edit: impl FnOnce(&mut BTreeSet<Position>) -> bool) {
        let key = lane(like);
        let lane = self.lanes.entry(key.clone()).or_default();
        if let Some(head) = lane.first() {
            self.heads.remove(head);
        }
        edit(lane);
        match lane.first().and_then(|head| Some((*head, self.tickets.get(&head.1)?.clone()))) {
            Some((head, ticket)) => drop(self.heads.insert(head, ticket)),
            None => drop(self.lanes.remove(&key)),
        }
    }
}

fn lane(ticket: &Ticket) -> Lane {
    let duration = ticket.duration().map(|duration| duration.as_secs().max(1).ilog(16));
    let shared_limits = ticket.shared_limits.keys().chain(ticket.allowances.keys()).cloned();
    let sizes = ticket.estimate.iter().map(|(_, amount)| amount.checked_ilog2()).collect();
    let flags = [ticket.may_be_trivial, ticket.is_brief, ticket.is_paused];
    (ticket.needs.clone(), sizes, duration, shared_limits.collect(), flags)
}

/// The ratio of their weights, in its lowest terms.
fn turns(one: &Ticket, other: &Ticket) -> (usize, usize) {
    let [one, other] = [one, other].map(|ticket| ticket.turn.weight() as usize);
    let common = (1..=one).rev().find(|it| one % it == 0 && other % it == 0).unwrap_or(1);
    (one / common, other / common)
}

fn owner(ticket: &Ticket) -> (i32, u32) {
    (ticket.turn.priority, ticket.turn.user)
}

fn micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}
