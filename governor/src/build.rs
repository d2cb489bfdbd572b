//! One request, from its arrival to its end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::history::{JobHistory, Pace, Shortages};
use crate::scheduler::{Appetite, FreezeCause, Ticket};
use crate::{Entrance, GrantView, Id, Location, MemoryKill, Origin, Reading, Retry, Sharer, Terms};

pub(crate) struct Build {
    pub origin: Origin,
    pub stage: Stage,
    pub said: VecDeque<String>,
    /// Since when it has waited, and when its log last heard of that.
    pub wait: Option<(Duration, Duration)>,
    /// What its followers were last told.
    pub announced: Option<GrantView>,
    /// Whether another user's client has been seen to wait for its outputs.
    pub is_wanted_by_another: bool,
}

/// A build's life. It moves down this list, may skip stages, and can end at any.
pub(crate) enum Stage {
    /// A sandbox that is being set up, and has not said what it needs.
    Arriving,
    Waiting(Ticket),
    /// A sandbox on its way into its parent's grant. It then ends as a build of its own.
    Joining {
        ticket: Ticket,
        parent: Id,
    },
    /// Admitted, and not yet recorded and confined.
    Starting(Box<Run>),
    Running(Box<Run>),
    /// It keeps what it holds until its processes are gone.
    Killed {
        was: Box<Stage>,
        reason: String,
        memory_had: Option<u64>,
    },
}

/// What a build has once it is admitted. The amounts that it holds are in the scheduler.
#[derive(Default)]
pub(crate) struct Run {
    pub ticket: Ticket,
    pub terms: Terms,
    pub sharers: Vec<Sharer>,
    pub visits: BTreeMap<String, Visit>,
    pub job_slots: u64,
    /// Its part of the cores that its user may have, if it declares none.
    pub allowed_cores: Option<u64>,
    pub appetite: Appetite,
    pub reading: Reading,
    /// How much its floor has lately grown between two readings.
    pub floor_growth: u64,
    pub jobs: JobHistory,
    pub pace: Pace,
    pub shortages: Shortages,
    /// The time for which it has had jobs, and none of them running.
    pub time_stalled: Duration,
    pub stall_explained: Duration,
    pub relief: Relief,
    pub has_memory_alarm: bool,
    /// The disk for want of which it is frozen, and when its files last grew.
    pub awaited_disk: Option<String>,
    pub last_write: Duration,
    pub restarting: Option<Restarting>,
    /// In which its user had it paused, and other users waited.
    pub time_in_the_way: Duration,
}

/// A restart that is under way. It is not stored, since it does not outlive the agent.
pub(crate) struct Restarting {
    pub next: Retry,
    /// It had too little memory even alone.
    pub is_too_wide: bool,
    /// Set if it is this disk that has run out, and not memory.
    pub full_disk: Option<String>,
    /// If the restart is given up, the build must fail for this.
    pub kill: Option<MemoryKill>,
}

/// A build's latest visit to one group.
#[derive(Clone, Copy, Default)]
pub(crate) struct Visit {
    pub number: u64,
    pub entrance: Option<Entrance>,
    /// The build has left, and the group is not returned while it still uses something of it.
    pub is_over: bool,
}

/// What has been done to a build for want of memory. None of it is stored: a new governor starts
/// without it, and its first sample does again what is still needed.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Relief {
    /// Why it is frozen, and since when.
    pub frozen: Option<(FreezeCause, Duration)>,
    pub frozen_before: Duration,
    pub is_swapped_out: bool,
    pub kill_limit: Option<u64>,
}

impl Stage {
    pub fn ticket(&self) -> Option<&Ticket> {
        match self {
            Stage::Arriving => None,
            Stage::Waiting(ticket) | Stage::Joining { ticket, .. } => Some(ticket),
            Stage::Starting(run) | Stage::Running(run) => Some(&run.ticket),
            Stage::Killed { was, .. } => was.ticket(),
        }
    }

    /// A build that has been killed still has one.
    pub fn run(&self) -> Option<&Run> {
        match self {
            Stage::Starting(run) | Stage::Running(run) => Some(run),
            Stage::Killed { was, .. } => was.run(),
            _ => None,
        }
    }

    /// Nothing more is done to a build that has been killed.
    pub fn live_run(&mut self) -> Option<&mut Run> {
        match self {
            Stage::Starting(run) | Stage::Running(run) => Some(run),
            _ => None,
        }
    }

    pub fn advance(&mut self, next: impl FnOnce(Stage) -> Stage) {
        *self = next(std::mem::replace(self, Stage::Arriving));
    }
}

impl Build {
    pub fn new(origin: Origin, stage: Stage) -> Self {
        let (said, wait, announced, is_wanted_by_another) = Default::default();
        Self { origin, stage, said, wait, announced, is_wanted_by_another }
    }

    /// Absent unless it has processes that are ours to confine and kill.
    pub fn location(&self) -> Option<Location> {
        self.origin.location(self.stage.run().map(|run| &run.ticket))
    }

    /// The user who asked for it, where `origin.uid` may be a daemon's.
    pub fn requester(&self) -> Option<u32> {
        self.stage.ticket().map(|ticket| ticket.turn.user)
    }

    /// The user who may steer it. There is none while another user's build shares its grant.
    pub fn owner(&self) -> Option<u32> {
        let mut sharers = self.stage.run().into_iter().flat_map(|run| &run.sharers);
        self.requester().filter(|_| !sharers.any(|sharer| sharer.is_anothers))
    }
}

impl Run {
    /// Whether the whole build should be frozen. Nothing else decides that.
    pub fn is_frozen(&self) -> bool {
        self.terms.paused_by.is_some()
            || self.is_frozen_for_room()
            || self.has_memory_alarm
            || self.restarting.is_some()
    }

    /// For want of memory or disk.
    pub fn is_frozen_for_room(&self) -> bool {
        self.relief.frozen.is_some() || self.awaited_disk.is_some()
    }

    pub fn is_only_observed(&self) -> bool {
        self.ticket.waived.is_some()
    }

    pub fn left_groups(&self) -> BTreeSet<String> {
        let over = self.visits.iter().filter(|(_, visit)| visit.is_over);
        over.map(|(group, _)| group.clone()).collect()
    }
}

impl Relief {
    pub fn time_frozen(&self, now: Duration) -> Duration {
        let present = self.frozen.map(|(_, since)| now.saturating_sub(since));
        self.frozen_before + present.unwrap_or_default()
    }
}
