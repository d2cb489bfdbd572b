//! What has happened since the governor began, counted for metrics.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Source;
use crate::history::Outcome;

/// The upper bounds of the classes of waits.
pub const WAIT_BOUNDS_SECONDS: [u64; 9] = [1, 10, 30, 60, 300, 900, 1800, 3600, 14_400];

#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// By the names of their source and outcome.
    ended: BTreeMap<(&'static str, &'static str), u64>,
    kills: BTreeMap<KillCause, u64>,
    pub waits: Waits,
}

/// Times in line, whether they ended in admission or not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    /// How many were no longer than each of the bounds.
    pub within: [u64; WAIT_BOUNDS_SECONDS.len()],
    pub count: u64,
    pub sum: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KillCause {
    Memory,
    Disk,
    /// This host can never give what it needs.
    Refusal,
    /// The agent could not confine, watch or restart it.
    Fault,
    Cancelled,
}

impl KillCause {
    pub const ALL: [Self; 5] =
        [Self::Memory, Self::Disk, Self::Refusal, Self::Fault, Self::Cancelled];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Refusal => "refusal",
            Self::Fault => "fault",
            Self::Cancelled => "cancelled",
        }
    }
}

impl Totals {
    pub fn ended(&self, source: Source, outcome: Outcome) -> u64 {
        self.ended.get(&(source.name(), outcome.name())).copied().unwrap_or(0)
    }

    pub fn kills(&self, cause: KillCause) -> u64 {
        self.kills.get(&cause).copied().unwrap_or(0)
    }

    pub(crate) fn count_end(&mut self, source: Source, outcome: Outcome) {
        *self.ended.entry((source.name(), outcome.name())).or_default() += 1;
    }

    /// A reservation is no build, and so is counted neither here nor among the waits.
    pub(crate) fn count_kill(&mut self, source: Source, cause: KillCause) {
        *self.kills.entry(cause).or_default() += u64::from(source != Source::Reservation);
    }

    pub(crate) fn count_wait(&mut self, source: Source, wait: Duration) {
        if source == Source::Reservation {
            return;
        }
        let Waits { within, count, sum } = &mut self.waits;
        for (within, bound) in within.iter_mut().zip(WAIT_BOUNDS_SECONDS) {
            *within += u64::from(wait <= Duration::from_secs(bound));
        }
        (*count, *sum) = (*count + 1, sum.saturating_add(wait));
    }
}
