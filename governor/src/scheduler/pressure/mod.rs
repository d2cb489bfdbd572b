//! What to do when estimates are wrong, from mildest to harshest.
//!
//! A build that can be restarted runs freely until the pool is out, and `restarts` says which gives
//! way then. The rest of this is for the others, such as commands, and counts that memory as free.
//!
//! Without swap, freezing frees nothing. So those must be stopped while one can still finish: two
//! that each need two thirds of the pool are both lost once each has half. A build that is unknown,
//! or far past its estimate, is *unpredictable* until its size settles. The largest of those *leads*,
//! and the others may grow only while they leave it room to multiply. Whatever does not grow is
//! never frozen.
//!
//! When nothing else can run, one frozen build goes on regardless, with a *kill limit* of its own
//! that makes it the only one that the kernel can kill.

mod ladder;
mod restarts;
mod restraints;
mod track;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(super) use ladder::{FASTEST_GROWTH_PER_SECOND, Ladder};
pub use restarts::tripwire;
pub use restraints::Restraint;
pub(super) use restraints::{CoreUse, Restraints};

use super::{Id, JobReading, Space};

/// The shortest and the longest pause between two looks at the pool.
pub const SOONEST_LOOK: Duration = Duration::from_millis(20);
pub const LATEST_LOOK: Duration = Duration::from_millis(500);

/// What one running build uses now.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    /// What cannot be reclaimed without swap, and what is in swap already.
    pub resident: u64,
    pub swapped: u64,
    /// The part of `resident` that its jobs have.
    pub in_jobs: u64,
    /// So far: the CPU time that it has had, and the time that it has waited for a core. Not every
    /// sample reads it.
    pub cpu_demand: Option<Duration>,
    pub peak_bytes: u64,
    pub cpu_time: Duration,
    /// Those that it keeps busy, and the part of that outside its jobs.
    pub cores: f64,
    pub floor_cores: f64,
    /// How many large processes it had outside its jobs, at about its peak.
    pub large_processes: u64,
    /// What it has in its build directory, and in its outputs.
    pub disk_bytes: [u64; 2],
    /// Its VMs now, and the most that it has had at once.
    pub vms: u64,
    pub most_vms: u64,
    /// The governor fills in these three.
    pub paused: bool,
    pub recourse: Recourse,
    /// Whether it can be restarted with fewer cores, and might then use less.
    pub can_narrow: bool,
}

/// What can be done to a build when memory runs out, short of killing it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Recourse {
    #[default]
    Freeze,
    /// It must not be frozen either. A download would lose its connection, and a cornered job would
    /// lose the last of the room to other jobs.
    None,
    Restart,
    /// It has been restarted until it was given the whole offer.
    LastRestart,
    /// Its memory is on its way back.
    Restarting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    /// When there is more room.
    Later(Id),
    /// With fewer cores.
    Narrower(Id),
}

impl Reading {
    pub fn floor(&self) -> u64 {
        self.resident.saturating_sub(self.in_jobs)
    }
}

/// One sample: what the builds and the rest of the host use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Readings {
    pub builds: BTreeMap<Id, Reading>,
    pub jobs: Vec<(u32, JobReading)>,
    /// The limit around the builds that declare no memory. The governor fills in these two.
    pub pool_bytes: u64,
    pub kept_for_jobs: u64,
    /// What finished builds left in a tmpfs, which stays charged to the pool.
    pub left_behind: u64,
    /// What the host can still give, whoever has the rest.
    pub host_room: Option<u64>,
    /// The cores that are busy with work that is not ours.
    pub foreign_cores: f64,
    pub all_cores: u64,
    /// The part of the time in which every build of the pool is stalled on memory.
    pub stalled: f64,
    pub has_swap: bool,
    /// By mount point.
    pub disks: BTreeMap<String, Space>,
}

/// Why a build is frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FreezeCause {
    Behind(Id),
    NoRoom,
}

/// The state that the builds should be in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub pool_bytes: u64,
    pub room: u64,
    /// Whether load that is not ours, and not the offer, bounds `room`.
    pub is_squeezed: bool,
    /// The part of the job slots that is withheld.
    pub withheld: f64,
    pub restart: Option<Restart>,
    pub has_tripwire: bool,
    pub frozen: BTreeMap<Id, FreezeCause>,
    pub swap_out: BTreeSet<Id>,
    /// A build, and the limit at which it has exhausted the pool.
    pub kill_limit: Option<(Id, u64)>,
    pub kill: Option<Id>,
    pub look_again: Duration,
}
