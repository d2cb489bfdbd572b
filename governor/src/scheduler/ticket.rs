//! A ticket: a request that has been sized, and has its turn in line.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Id;
use crate::feature::{Amounts, MEM, MIB, Needs};

/// A package whose history is within both of these may always start out of turn.
const MOST_TRIVIAL_BYTES: u64 = 64 * MIB;
const LONGEST_TRIVIAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ticket {
    /// Declared or set by a rule: a guarantee and a cap.
    pub needs: Needs,
    /// Guessed for what is not declared: counted, and never a cap.
    pub estimate: Amounts,
    /// Set for a reservation.
    pub expires: Option<Duration>,
    /// Absent for a package that has no history.
    pub prediction: Option<Prediction>,
    pub turn: Turn,
    /// What a build that is only observed asked for. Its `needs` then count nothing.
    pub waived: Option<Needs>,
    /// The running build that asked for it, and waits for it.
    pub parent: Option<Id>,
    /// Running builds that have asked for the same thing, and so wait for it too.
    pub awaited_by: Vec<Id>,
    /// By name: the limits of its daemon, which it shares with that daemon's other builds.
    pub shared_limits: BTreeMap<String, Amounts>,
    /// By whose they are: the limits of its user, and of that user's groups.
    pub allowances: BTreeMap<String, Amounts>,
    /// The cores that its daemon may use. Empty if that is all of them.
    pub cores: Vec<u32>,
    /// Whether it may be tried out of turn, and whether there is a sign that it will soon be over.
    pub may_be_trivial: bool,
    pub is_brief: bool,
    /// It keeps its place in line, and neither starts nor keeps room.
    pub is_paused: bool,
}

/// What history says of a build.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Prediction {
    /// Absent until a build has run to its end.
    pub duration: Option<Duration>,
    pub cpu_time: Option<Duration>,
    pub time_alone: Option<Duration>,
    /// The estimate comes from a build that was cut short, and so is only the least that it needs.
    pub is_outgrown: bool,
    pub job_limit: Option<u64>,
    /// It comes on top of the estimate, which is for the floor.
    pub largest_job: u64,
}

/// Where a request stands in line. It is settled on arrival, and stored, so it outlives a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Turn {
    pub user: u32,
    /// That user's. Zero counts as one.
    pub weight: u32,
    pub priority: i32,
    pub arrived: Duration,
    /// The moment at which it counts as having arrived, in microseconds.
    pub rank: i64,
}

/// The line is in this order.
pub(super) type Position = (i64, Id);

impl Turn {
    pub fn weight(&self) -> u64 {
        self.weight.max(1).into()
    }
}

impl Ticket {
    /// The builds that cannot end before it has.
    pub fn parents(&self) -> impl Iterator<Item = Id> + use<'_> {
        self.parent.into_iter().chain(self.awaited_by.iter().copied())
    }

    pub fn asked_for(&self) -> &Needs {
        self.waived.as_ref().unwrap_or(&self.needs)
    }

    pub fn estimated(&self) -> Vec<String> {
        self.estimate.iter().map(|(name, _)| name.to_owned()).collect()
    }

    /// Whether it lives in the pool, on an estimate.
    pub fn is_pooled(&self) -> bool {
        self.estimate.stated(MEM).is_some()
    }

    /// Whether its estimate comes from builds that succeeded.
    pub fn is_known(&self) -> bool {
        self.prediction.is_some_and(|it| it.duration.is_some() && !it.is_outgrown)
    }

    /// The most jobs that it has memory for, if that is fewer than the host has cores.
    pub fn job_limit(&self) -> Option<u64> {
        self.prediction?.job_limit
    }

    /// Zero for a build outside the pool.
    pub fn largest_job(&self) -> u64 {
        self.prediction.filter(|_| self.is_pooled()).map_or(0, |it| it.largest_job)
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        self.prediction?.cpu_time
    }

    /// Decides whether it may start out of turn. Only for the first try of a restartable build.
    pub fn allow_trial(&mut self, is_said_to_be_brief: bool) {
        let is_small = self.estimate.get(MEM) + self.largest_job() <= MOST_TRIVIAL_BYTES;
        let is_brief = self.prediction.map_or(is_said_to_be_brief, |known| {
            is_small && known.duration.is_some_and(|it| it <= LONGEST_TRIVIAL)
        });
        let is_free = self.is_pooled()
            && self.parent.is_none()
            && self.needs.features().all(|feature| feature.amount.is_none());
        self.may_be_trivial = is_free && (is_brief || self.prediction.is_none());
        self.is_brief = is_free && is_brief;
    }

    /// What admission takes.
    pub fn base(&self) -> Amounts {
        let mut base = self.needs.base.counted();
        base.add(&self.estimate);
        base
    }

    pub(super) fn duration(&self) -> Option<Duration> {
        self.prediction?.duration
    }

    /// The cores that it kept busy on average, or 0.
    pub(super) fn parallelism(&self) -> f64 {
        let times = self.prediction.and_then(|known| known.cpu_time.zip(known.duration));
        times.map_or(0.0, |(cpu_time, duration)| {
            cpu_time.as_secs_f64() / duration.as_secs_f64().max(0.001)
        })
    }

    pub(super) fn position(&self, id: Id) -> Position {
        (self.turn.rank, id)
    }

    /// The most that the build can ever hold at once.
    pub(super) fn maximum(&self, limits: &Amounts) -> Amounts {
        let mut maximum = self.base();
        maximum
            .add(&Amounts::from_iter((self.largest_job() > 0).then(|| (MEM, self.largest_job()))));
        self.needs.groups.values().for_each(|demand| maximum.add(&demand.counted()));
        maximum.clamp_to(limits);
        maximum
    }
}
