//! What one build has been seen to do.

use std::time::Duration;

use super::Reading;
use crate::feature::{MEM, MIB};
use crate::scheduler::{Grant, Id};

/// How long a build that uses no CPU is still expected to end, and so return its memory.
const IDLE_PATIENCE: Duration = Duration::from_secs(20);
const SOONEST_SETTLED: Duration = Duration::from_secs(60);
const IDLE_CORES: f64 = 0.02;
const CPU_WINDOW: Duration = Duration::from_millis(900);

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
}

impl Member {
    /// It is neither active nor growing until its `Track` says so.
    pub fn new(id: Id, usage: Reading, grant: &Grant, was_frozen: bool) -> Self {
        let (size, estimate) = (usage.resident + usage.swapped, grant.held.get(MEM));
        let is_unforeseen = grant.ticket.prediction.is_none() || size > estimate + estimate / 2;
        let is_unpredictable = grant.ticket.is_pooled() && is_unforeseen;
        Self { id, usage, size, estimate, is_unpredictable, was_frozen, ..Self::default() }
    }
}

impl Track {
    pub fn new(usage: &Reading, now: Duration) -> Self {
        let window =
            Window { start: now, cpu_demand: usage.cpu_demand.unwrap_or_default(), size: 0 };
        Self { window, last_active: now, first_seen: now, last_spurt: (now, 0), ..Self::default() }
    }

    pub fn follow(&mut self, member: &mut Member, pool: u64, now: Duration) {
        member.is_unpredictable &= !self.has_settled(member, now);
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

    /// Whether it has been free to grow, and has not, for half as long as it took to get this large.
    fn has_settled(&mut self, member: &Member, now: Duration) -> bool {
        let (_, reached) = self.last_spurt;
        if member.was_frozen || member.usage.paused || member.size > reached + reached / 8 {
            self.last_spurt = (now, member.size.max(reached));
        }
        let (spurt, _) = self.last_spurt;
        now >= spurt + SOONEST_SETTLED.max(spurt.saturating_sub(self.first_seen) / 2)
    }

    /// For a build that is not frozen.
    pub fn allow(&mut self, member: &Member) {
        self.allowed = if member.wants_more { member.size } else { self.allowed.min(member.size) };
    }
}
