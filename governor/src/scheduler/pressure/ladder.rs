//! From an observation to a plan.

use std::collections::BTreeMap;
use std::time::Duration;

use super::restarts::Shortage;
use super::track::{Member, Track};
use super::{FreezeCause, LATEST_LOOK, Plan, Readings, Recourse, SOONEST_LOOK};
use crate::feature::{GIB, MEM};
use crate::scheduler::{Grant, Id};

/// The room that is kept for the leader is this, or three times its size, within 3/4 of the pool.
const LEAST_ROOM_TO_LEAD: u64 = 32 * GIB;
/// A build under this part of the pool is never frozen for the leader, and an unknown one is
/// expected to reach it.
pub(super) const SMALL_PART: u64 = 64;
/// A grant outside the pool may be a server's, and never end.
const LONGEST_WAIT_FOR_OTHERS: Duration = Duration::from_secs(2 * 3600);
/// While the pool is stalled on memory for this part of the time, it takes no more builds.
const STALLING: f64 = 0.1;
/// From this part on, a build that is alone in a full pool is killed, unless it can swap.
const THRASHING: f64 = 0.6;
/// About as fast as one core can fault pages in.
pub const FASTEST_GROWTH_PER_SECOND: u64 = 2 * GIB;

#[derive(Debug, Default)]
pub struct Ladder {
    pub plan: Plan,
    pub(super) tracks: BTreeMap<Id, Track>,
    pub(super) foreign_cores: f64,
    /// What is left for more unknown builds, if one leads.
    pub(super) newcomer_room: Option<u64>,
    /// Whether a build of the pool is getting on, so that waiting for it leads somewhere.
    pub(super) has_progress: bool,
    pub(super) is_stalling: bool,
}

/// The builds that declare no memory, during one look.
struct Pool {
    members: Vec<Member>,
    /// What is left under the pool's limit, and the part of that which the host can give.
    own_room: u64,
    room: u64,
    bytes: u64,
    leader: Option<Member>,
    /// What the other unpredictable builds have, and may have.
    followers: u64,
    follower_share: Option<u64>,
    /// What the builds that keep to their estimates may still grow by.
    promised: u64,
}

impl Pool {
    /// `freed` is what builds that are not among the `members` would give up for them.
    fn new(members: Vec<Member>, freed: u64, seen: &Readings) -> Self {
        let resident: u64 = members.iter().map(|member| member.usage.resident).sum();
        let own_room = seen.pool_bytes.saturating_sub(resident + seen.left_behind);
        let room = own_room.min(seen.host_room.map_or(u64::MAX, |room| room + freed));
        let bytes = resident + room;
        let unpredictable = || members.iter().filter(|member| member.may_lead());
        let leader = unpredictable().filter(|it| it.is_active).max_by_key(|it| it.size).copied();
        let room_to_lead =
            |size: u64| size.saturating_mul(3).max(LEAST_ROOM_TO_LEAD).min(bytes - bytes / 4);
        let predictable =
            members.iter().filter(|member| !member.is_unpredictable && member.is_active);
        Self {
            own_room,
            room,
            bytes,
            leader,
            followers: unpredictable().map(|member| member.size).sum::<u64>()
                - leader.map_or(0, |leader| leader.size),
            follower_share: leader.map(|leader| bytes - room_to_lead(leader.size)),
            promised: predictable.map(|member| member.estimate.saturating_sub(member.size)).sum(),
            members,
        }
    }

    fn for_restarts(&self, seen: &Readings, grants: &BTreeMap<Id, Grant>) -> Shortage<'_> {
        let swapped: u64 = self.members.iter().map(|member| member.usage.swapped).sum();
        Shortage {
            members: &self.members,
            bytes: self.bytes,
            room: self.room,
            guaranteed: grants.values().filter_map(|grant| grant.cap(MEM)).sum(),
            can_swap: seen.has_swap && seen.stalled < STALLING && swapped < self.bytes / 4,
        }
    }

    fn freeze_cause(&self, member: &Member) -> Option<FreezeCause> {
        // A frozen build is thawed only well below the mark, or it would flutter there.
        let slack = if member.was_frozen { self.bytes / 32 + member.usage.swapped } else { 0 };
        let is_large = member.is_unpredictable && member.size > self.bytes / SMALL_PART;
        let to_double =
            if is_large { member.size.min(self.promised.max(self.bytes / 8)) } else { 0 };
        match self.leader.filter(|leader| is_large && leader.id != member.id) {
            _ if !member.wants_more || member.usage.recourse != Recourse::Freeze => None,
            Some(leader) if Some(self.followers + slack) > self.follower_share => {
                Some(FreezeCause::Behind(leader.id))
            }
            _ => {
                (self.room < to_double.max(self.bytes / 32) + slack).then_some(FreezeCause::NoRoom)
            }
        }
    }

    /// From 0 with a quarter of the pool left to 1 with none, while a build is past its estimate.
    fn shortage(&self) -> f64 {
        let is_past = |member: &Member| member.is_active && member.size > member.estimate;
        let left = 4.0 * self.room as f64 / self.bytes.max(1) as f64;
        if self.members.iter().any(is_past) { (1.0 - left).max(0.0) } else { 0.0 }
    }

    /// It is just short of the pool's limit, so it is met first. It never comes down to what the
    /// build has already, and rises only as others make room.
    fn kill_limit_for(&self, member: &Member, earlier: Option<(Id, u64)>) -> Option<(Id, u64)> {
        let resident = member.usage.resident;
        let earlier =
            earlier.filter(|(id, _)| *id == member.id).map_or(u64::MAX, |(_, bytes)| bytes);
        let nearest = earlier.min(resident + self.bytes / 256);
        let limit = (resident + self.own_room).saturating_sub(self.bytes / 64).max(nearest);
        (self.members.len() > 1 && self.own_room < self.bytes / 2).then_some((member.id, limit))
    }

    /// The followers are taken to double. Newcomers that filled their share would all end up frozen,
    /// and run one at a time.
    fn newcomer_room(&self) -> Option<u64> {
        let leader = self.leader?;
        let followers =
            self.members.iter().filter(|member| member.may_lead() && member.id != leader.id);
        let doubled = |member: &Member| (member.size * 2).max(self.bytes / SMALL_PART);
        let expected = followers.map(|it| if it.is_active { doubled(it) } else { it.size });
        Some(self.follower_share?.saturating_sub(expected.sum()))
    }

    /// How soon builds that grow as fast as they can would reach the next mark.
    fn time_to_next_mark(&self) -> Duration {
        if self.members.is_empty() {
            return LATEST_LOOK;
        }
        let share = self.follower_share.filter(|_| self.followers > 0);
        let for_followers = share.map_or(u64::MAX, |share| share.saturating_sub(self.followers));
        let distance = self.room.saturating_sub(self.bytes / 8).min(for_followers);
        // Of those that keep to their estimates, only one is taken to run away at a time.
        let unpredictable = self.members.iter().filter(|member| member.is_unpredictable).count();
        let rate =
            FASTEST_GROWTH_PER_SECOND * (unpredictable + 1).min(self.members.len()).min(16) as u64;
        Duration::from_secs_f64(distance as f64 / rate as f64).clamp(SOONEST_LOOK, LATEST_LOOK)
    }
}

impl Ladder {
    pub fn look(&mut self, seen: &Readings, grants: &BTreeMap<Id, Grant>, now: Duration) {
        let (members, others_are_active) = self.follow(seen, grants, now);
        let whole = Pool::new(members, 0, seen);
        let shortage = whole.for_restarts(seen, grants);
        let mut giving_way: Vec<&Member> = shortage.yielding();
        giving_way.extend(shortage.returning());
        let stays = |member: &&Member| giving_way.iter().all(|other| other.id != member.id);
        let freed: u64 = giving_way.iter().map(|member| member.usage.resident).sum();
        let pool = Pool::new(whole.members.iter().filter(stays).copied().collect(), freed, seen);
        let to_freeze = |member: &Member| Some((member.id, pool.freeze_cause(member)?));
        let mut frozen: BTreeMap<Id, FreezeCause> =
            pool.members.iter().filter_map(to_freeze).collect();
        let active = pool.members.iter().filter(|member| member.is_active).count();
        if active == frozen.len() {
            let stopped = pool.members.iter().filter(|member| frozen.contains_key(&member.id));
            let first = stopped.max_by_key(|member| (member.is_unpredictable, member.size));
            // What the others return may still save it, so it waits for them at the very end.
            let goes_on = |member: &&Member| {
                let since = self.tracks.get(&member.id).and_then(|track| track.first_frozen);
                !others_are_active
                    || pool.room > pool.bytes / 16
                    || since.is_some_and(|since| now >= since + LONGEST_WAIT_FOR_OTHERS)
            };
            if let Some(member) = first.filter(goes_on) {
                frozen.remove(&member.id);
            }
        }
        // The leader, or else the largest build while it alone runs.
        let largest =
            pool.members.iter().filter(|member| member.is_active).max_by_key(|member| member.size);
        let alone = largest.filter(|_| active == frozen.len() + 1).copied();
        let front =
            pool.leader.into_iter().chain(alone).find(|member| !frozen.contains_key(&member.id));
        for member in whole.members.iter().filter(|member| !frozen.contains_key(&member.id)) {
            self.tracks.entry(member.id).and_modify(|track| track.allow(member));
        }
        self.foreign_cores = seen.foreign_cores;
        self.newcomer_room = pool.newcomer_room();
        self.has_progress = whole.members.iter().any(|member| member.is_active);
        self.is_stalling = seen.stalled >= STALLING;

        let runs_alone = !others_are_active && active == frozen.len() + 1;
        // A build that rereads its own code from disk for ever is never killed by the kernel.
        let is_lost = |member: &Member| {
            let can_swap = seen.has_swap && member.usage.swapped <= pool.bytes;
            runs_alone && seen.stalled >= THRASHING && pool.room < pool.bytes / 32 && !can_swap
        };
        let must_swap = seen.has_swap && pool.room < pool.bytes / 4;
        self.plan = Plan {
            pool_bytes: whole.bytes,
            room: whole.room,
            is_squeezed: whole.room < whole.own_room,
            withheld: whole.shortage().max(if self.is_stalling { 0.5 } else { 0.0 }),
            restart: shortage.restart(),
            has_tripwire: shortage.has_remedy(),
            swap_out: frozen.keys().copied().filter(|_| must_swap).collect(),
            kill_limit: front.and_then(|member| pool.kill_limit_for(&member, self.plan.kill_limit)),
            kill: front.filter(is_lost).map(|member| member.id),
            frozen,
            look_again: whole.time_to_next_mark(),
        };
    }

    /// The size that a build has been let grow to. Nothing, until it has been seen.
    pub fn size_of(&self, id: Id) -> Option<u64> {
        self.tracks.get(&id).map(|track| track.allowed)
    }

    /// Returns the builds of the pool, and whether any other is getting on.
    fn follow(
        &mut self,
        seen: &Readings,
        grants: &BTreeMap<Id, Grant>,
        now: Duration,
    ) -> (Vec<Member>, bool) {
        self.tracks.retain(|id, _| grants.contains_key(id));
        let mut members: Vec<Member> = Vec::new();
        // A lease or a reservation has no processes to look at, and returns its memory all the same.
        let mut unseen = grants.iter().filter(|(id, _)| !seen.builds.contains_key(id));
        let mut others_are_active = unseen.any(|(_, grant)| grant.cap(MEM).is_some());
        for (id, usage) in &seen.builds {
            let Some(grant) = grants.get(id) else { continue };
            let was_frozen = self.plan.frozen.contains_key(id);
            let mut member = Member::new(*id, *usage, grant, was_frozen, now);
            let track = self.tracks.entry(*id).or_insert_with(|| Track::new(usage, now));
            track.follow(&mut member, seen.pool_bytes, now);
            if grant.ticket.is_pooled() {
                members.push(member);
            } else {
                track.allow(&member);
                others_are_active |= member.is_active;
            }
        }
        (members, others_are_active)
    }
}
