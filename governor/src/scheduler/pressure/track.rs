//! What one build has been seen to do.

use std::time::Duration;

use super::{Reading, Recourse};
use crate::feature::{MEM, MIB};
use crate::scheduler::{Grant, Id};

/// How long a build that uses no CPU is still expected to end, and so return its memory.
const IDLE_PATIENCE: Duration = Duration::from_secs(20);
/// A build stays unpredictable until it has not grown for at least this long.
const SOONEST_SETTLED: Duration = Duration::from_secs(60);
/// A build that wants fewer cores than this counts as using no CPU.
const IDLE_CORES: f64 = 0.02;
/// A build's demand for cores is averaged over at least this long.
const CPU_WINDOW: Duration = Duration::from_millis(900);
/// About what a restart takes, from the sample that calls for it to the memory's return.
const TIME_TO_RESTART: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Track {
    /// The size that it has been let grow to.
    pub allowed: u64,
    /// Absent until it has been watched for a window, and while an unpredictable build grows fast.
    pub cores: Option<f64>,
    pub first_frozen: Option<Duration>,
    window: Window,
    last_active: Duration,
    first_seen: Duration,
    /// When it last grew by an eighth, and to what.
    last_spurt: (Duration, u64),
    /// When it was last seen, and its floor then.
    last_look: (Duration, u64),
    growth: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Window {
    start: Duration,
    cpu_demand: Duration,
    size: u64,
}

/// A running build, during one look.
#[derive(Clone, Copy, Default)]
pub(super) struct Member {
    pub id: Id,
    pub usage: Reading,
    pub size: u64,
    pub estimate: u64,
    pub is_unpredictable: bool,
    pub is_active: bool,
    pub was_frozen: bool,
    pub wants_more: bool,
    /// What it would add to its floor during a restart.
    pub growth: u64,
    /// What a restart would lose: its CPU time, and the time that it has run.
    pub work: Duration,
}

impl Member {
    /// It is neither active nor growing until its `Track` says so.
    pub fn new(id: Id, usage: Reading, grant: &Grant, was_frozen: bool, now: Duration) -> Self {
        let (size, estimate) = (usage.resident + usage.swapped, grant.held.get(MEM));
        let is_unforeseen = !grant.ticket.is_known() || size > estimate + estimate / 2;
        let is_unpredictable = grant.ticket.is_pooled() && is_unforeseen;
        let work = usage.cpu_time + now.saturating_sub(grant.holding.since);
        Self { id, usage, size, estimate, is_unpredictable, was_frozen, work, ..Self::default() }
    }

    /// Room is kept only for a build that would be lost without it.
    pub fn may_lead(&self) -> bool {
        self.is_unpredictable && self.usage.recourse == Recourse::Freeze
    }
}

impl Track {
    pub fn new(usage: &Reading, now: Duration) -> Self {
        let window =
            Window { start: now, cpu_demand: usage.cpu_demand.unwrap_or_default(), size: 0 };
        let (last_spurt, last_look) = ((now, 0), (now, usage.floor()));
        Self { window, last_active: now, first_seen: now, last_spurt, last_look, ..Self::default() }
    }

    pub fn follow(&mut self, member: &mut Member, pool: u64, now: Duration) {
        member.is_unpredictable &= !self.has_settled(member, now);
        member.growth = self.follow_growth(member.usage.floor(), now);
        let (Member { usage, size, .. }, window) = (*member, self.window);
        if let Some(cpu_demand) = usage.cpu_demand.filter(|_| now >= window.start + CPU_WINDOW) {
            let cores =
                cpu_demand.saturating_sub(window.cpu_demand).div_duration_f64(now - window.start);
            let is_swelling = member.is_unpredictable
                && size.saturating_sub(window.size) > (size / 8).max(pool / 64);
            self.cores = (!is_swelling).then_some(cores);
            self.window = Window { start: now, cpu_demand, size };
            if cores >= IDLE_CORES {
                self.last_active = now;
            }
        }
        self.first_frozen = self.first_frozen.or(member.was_frozen.then_some(now));
        let has_grown = size > self.allowed + MIB.max(pool / 4096);
        member.wants_more = !usage.paused && (member.was_frozen || has_grown);
        if member.wants_more {
            self.last_active = now;
        }
        member.is_active = !usage.paused && now < self.last_active + IDLE_PATIENCE;
    }

    /// A moving average, over about `TIME_TO_RESTART`.
    fn follow_growth(&mut self, floor: u64, now: Duration) -> u64 {
        let (then, before) = std::mem::replace(&mut self.last_look, (now, floor));
        let elapsed = now.saturating_sub(then).div_duration_f64(TIME_TO_RESTART);
        self.growth = ((self.growth + floor as f64 - before as f64) / (1.0 + elapsed)).max(0.0);
        self.growth as u64
    }

    /// Whether it has been free to grow, and has not, for half as long as it took to get this large.
    fn has_settled(&mut self, member: &Member, now: Duration) -> bool {
        let (_, reached) = self.last_spurt;
        if member.was_frozen || member.usage.paused || member.size > reached + reached / 8 {
            self.last_spurt = (now, member.size.max(reached));
        }
        let (spurt, _) = self.last_spurt;
        now >= spurt + SOONEST_SETTLED.max(spurt.saturating_sub(self.first_seen) / 2)
    }

    /// Notes the size of a build that is not frozen.
    pub fn allow(&mut self, member: &Member) {
        self.allowed = if member.wants_more { member.size } else { self.allowed.min(member.size) };
    }
}
