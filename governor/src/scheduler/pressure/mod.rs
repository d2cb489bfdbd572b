//! What to do when estimates are wrong, from mildest to harshest.
//!
//! Without swap, freezing frees nothing. So builds must be stopped while one can still finish: two
//! that each need two thirds of the pool are both lost once each has half. A build that is unknown,
//! or far past its estimate, is *wild* until its size settles. The largest wild build *leads*, and
//! the other wild ones may grow only while they leave it room to multiply. Whatever does not grow
//! is never frozen.
//!
//! When nothing else can run, one frozen build goes on regardless, behind a fence that makes it the
//! only one that the kernel can kill.

mod ladder;
mod restraints;
mod thinning;
mod track;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(super) use ladder::Ladder;
pub use restraints::Restraint;
pub(super) use restraints::Restraints;
pub use thinning::thin;

use super::Id;

/// Builds are never looked at more often than this.
pub const SOONEST_LOOK: Duration = Duration::from_millis(20);
pub const LATEST_LOOK: Duration = Duration::from_millis(500);

/// What one running build uses now.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// What cannot be reclaimed without swap, and what is in swap already.
    pub resident: u64,
    pub swapped: u64,
    /// So far: the CPU time that it has had, and the time that it has waited for a core. Not every
    /// look reads it.
    pub cpu_demand: Option<Duration>,
    pub paused: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observation {
    pub builds: BTreeMap<Id, Usage>,
    /// The limit around the builds that declare no memory.
    pub pool_bytes: u64,
    /// What finished builds left in a tmpfs, which stays charged to the pool.
    pub left_behind: u64,
    /// What the host can still give, whoever has the rest.
    pub host_room: Option<u64>,
    /// The cores that are busy with work that is not ours.
    pub foreign_cores: f64,
    /// The part of the time in which every build of the pool is stalled on memory.
    pub stalled: f64,
    pub has_swap: bool,
}

/// Why a build is frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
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
    pub held: BTreeMap<Id, Hold>,
    /// The build whose processes must take turns.
    pub thinned: Option<Id>,
    pub swap_out: BTreeSet<Id>,
    /// A build, and the limit at which it has exhausted the pool.
    pub fence: Option<(Id, u64)>,
    pub kill: Option<Id>,
    pub look_again: Duration,
}
