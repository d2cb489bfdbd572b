//! The mildest answer to a shortage: admitting nothing more, though the ledger has room.

use super::ladder::SMALL_PART;
use super::{FreezeCause, Ladder};
use crate::feature::{CPU, MEM};
use crate::scheduler::{Grant, Id, Ticket};

/// Builds that share a core end together, where a line leaves cores idle beside its last build.
const BUILDS_PER_CORE: f64 = 2.0;
/// With those that are tried out of turn, and may not be trivial after all.
const MOST_BUILDS_PER_CORE: f64 = 3.0;
/// Once this part of the pool is promised, more builds on full cores only hold memory for longer.
const MEMORY_THAT_MATTERS: f64 = 0.25;
/// The cores count as full from this part of each limit on.
const FULL: f64 = 0.95;
/// A build that is wider than this part of the cores gives way to others, so counts as no wider.
const WIDEST_SHARE: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restraint {
    /// Running builds are frozen or stalled for want of memory.
    Pressure,
    /// Other load has left the host only this much memory.
    ForeignMemory(u64),
    /// Unknown builds have what they may have, beside the one that leads.
    Unknowns,
    /// Every core has a build, or other load.
    Cores { foreign: u64 },
}

/// Worked out once for a walk down the line.
pub struct Restraints {
    is_short: bool,
    has_progress: bool,
    is_stalling: bool,
    host_room: Option<u64>,
    newcomer_room: Option<u64>,
    no_core: Option<Restraint>,
    builds_per_core: f64,
}

/// How full a set of builds keeps the cores.
#[derive(Clone, Copy)]
pub struct CoreUse {
    cores: f64,
    foreign: f64,
    pool_bytes: u64,
    /// With each build counted up to what it has a right to, and up to its widest share.
    taken: f64,
    in_use: f64,
    charged_bytes: u64,
}

impl Ladder {
    pub fn restraints(&self, grants: &[(Id, &Grant)], cores: u64) -> Restraints {
        let (mut promised, mut unseen_unknowns, mut has_progress): (u64, u64, bool) = (0, 0, false);
        for (id, grant) in grants.iter().filter(|(_, grant)| grant.ticket.is_pooled()) {
            let track = self.tracks.get(id);
            let unused = grant.held.get(MEM).saturating_sub(track.map_or(0, |track| track.allowed));
            promised += unused;
            has_progress |= self.has_progress || track.is_none();
            if grant.ticket.prediction.is_none() && track.is_none() {
                unseen_unknowns += unused.max(self.plan.pool_bytes / SMALL_PART);
            }
        }
        let frozen = || grants.iter().filter_map(|(id, _)| self.plan.frozen.get(id));
        let cores = self.core_use_of(grants, cores);
        let for_newcomers = |room: u64| {
            if frozen().next().is_some() { 0 } else { room.saturating_sub(unseen_unknowns) }
        };
        Restraints {
            is_short: frozen().any(|cause| *cause == FreezeCause::NoRoom),
            has_progress,
            is_stalling: self.is_stalling,
            host_room: self.plan.is_squeezed.then(|| self.plan.room.saturating_sub(promised)),
            newcomer_room: self.newcomer_room.map(for_newcomers),
            no_core: cores
                .is_full()
                .then_some(Restraint::Cores { foreign: cores.foreign.round() as u64 }),
            builds_per_core: cores.builds_per_core(),
        }
    }

    /// Of a host on which no build runs yet.
    pub fn core_use(&self, cores: u64) -> CoreUse {
        let (cores, pool_bytes) = (cores as f64, self.plan.pool_bytes);
        let foreign = self.foreign_cores.min(cores - 1.0).max(0.0);
        CoreUse { cores, foreign, pool_bytes, taken: 0.0, in_use: foreign, charged_bytes: 0 }
    }

    fn core_use_of(&self, grants: &[(Id, &Grant)], cores: u64) -> CoreUse {
        let mut all = self.core_use(cores);
        for (id, grant) in grants {
            let track = self.tracks.get(id);
            // A build that declares no cores runs at least one job, and gives way with the others.
            let has_processes = grant.ticket.is_pooled() || track.is_some();
            let own = grant.cap(CPU).unwrap_or(u64::from(has_processes)) as f64;
            let used =
                track.and_then(|track| track.cores).unwrap_or(own.max(grant.ticket.parallelism()));
            all.add(own, used, grant.charged(MEM));
        }
        all
    }
}

impl CoreUse {
    /// Counts a build that has a right to `own` cores, and keeps `used` busy.
    pub fn add(&mut self, own: f64, used: f64, charged_bytes: u64) {
        self.taken += used.min(own);
        self.in_use += used.min(own.max(self.cores * WIDEST_SHARE));
        self.charged_bytes += charged_bytes;
    }

    /// Those that other programs leave.
    pub fn cores_for_builds(&self) -> f64 {
        (self.cores - self.foreign).max(f64::EPSILON)
    }

    pub fn is_full(&self) -> bool {
        let memory_matters =
            self.charged_bytes as f64 > self.pool_bytes as f64 * MEMORY_THAT_MATTERS;
        self.builds_per_core() >= BUILDS_PER_CORE * FULL
            || (memory_matters && self.in_use >= self.cores * FULL)
    }

    fn builds_per_core(&self) -> f64 {
        self.taken / self.cores_for_builds()
    }
}

impl Restraints {
    pub fn allow_trial(&self, ticket: &Ticket) -> bool {
        !self.is_stalling && (ticket.is_brief || self.builds_per_core < MOST_BUILDS_PER_CORE * FULL)
    }

    /// None of them delays a build while the pool has nothing to wait for.
    pub fn on(&self, ticket: &Ticket) -> Option<Restraint> {
        let estimate = ticket.estimate.get(MEM);
        if self.is_short && (ticket.is_pooled() || ticket.needs.base.amount(MEM).is_some()) {
            Some(Restraint::Pressure)
        } else if !ticket.is_pooled() || !self.has_progress {
            None
        } else if self.is_stalling {
            Some(Restraint::Pressure)
        } else if let Some(room) = self.host_room.filter(|room| estimate > *room) {
            Some(Restraint::ForeignMemory(room))
        } else if ticket.prediction.is_none()
            && self.newcomer_room.is_some_and(|room| estimate > room)
        {
            Some(Restraint::Unknowns)
        } else {
            self.no_core.filter(|_| ticket.needs.base.amount(CPU).is_none())
        }
    }
}
