//! Which jobs run. A job is one run of a tool inside a build, and can wait at no cost.
//!
//! A job starts when a core is free and its memory fits beside what the others will grow to. It is
//! paused when growing would leave no order in which all that have begun can finish. If the sizes
//! were guessed wrong and memory runs out all the same, the job that loses least is rewound.
//! `memory` has those rules, `order` says who goes first, and `choice` puts the two together.

mod choice;
mod job;
mod memory;
mod order;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use job::Job;
use job::State;
pub use job::{Birth, JobGoal, JobReading};

use super::Id;
use crate::ProcessIdentity;

/// The longest pause between two readings of the jobs.
const LATEST_JOB_LOOK: Duration = Duration::from_millis(100);

/// How long a job or a build is passed over before it goes first.
const PATIENCE: Duration = Duration::from_secs(30);

/// What a build's jobs may draw on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tenant {
    pub user: u32,
    /// That user's.
    pub weight: u64,
    /// The cores that it declares. Otherwise it shares the host's.
    pub own_cores: Option<u64>,
    pub most_cores: Option<u64>,
    /// What its floor leaves of the memory that it declares. Otherwise it shares the pool's.
    pub own_room: Option<u64>,
    pub is_frozen: bool,
    /// Whether something that is not a job keeps it busy.
    pub has_other_work: bool,
    /// By its history, if it had the host to itself.
    pub time_left: Duration,
    /// Since when it has had jobs, and none of them running.
    pub stalled_since: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Supply {
    pub tenants: BTreeMap<Id, Tenant>,
    /// What is left for the jobs of those that declare none.
    pub cores: u64,
    pub room: u64,
    pub has_swap: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Jobs {
    pub all: BTreeMap<u32, Job>,
    /// A job of the pool that needs more than every other job could give it.
    pub cornered: Option<u32>,
    pub look_again: Duration,
    /// How many of the latest jobs have ended before they had used any real CPU time.
    pub tiny_in_a_row: u64,
}

impl Jobs {
    pub fn of(&self, build: Id) -> impl Iterator<Item = &Job> {
        self.all.values().filter(move |job| job.build == build)
    }

    /// Returns the jobs whose goals have changed. Those that stop are before those that start.
    pub fn plan(&mut self, supply: &Supply, now: Duration) -> Vec<(ProcessIdentity, JobGoal)> {
        let choice::Outcome { goals, passed_over, cornered, look_again } =
            choice::choose(&self.all, supply, now);
        let is_in_pool =
            |job: &Job| supply.tenants.get(&job.build).is_some_and(|it| it.own_room.is_none());
        let runs_on = |pid: &u32| {
            self.all.get(pid).is_some_and(is_in_pool) && goals.get(pid) == Some(&JobGoal::Run)
        };
        self.cornered = cornered.iter().copied().chain(self.cornered).find(runs_on);
        self.look_again = look_again;
        for pid in passed_over {
            self.all.entry(pid).and_modify(|job| job.passed_over = job.passed_over.or(Some(now)));
        }
        let changed = goals.into_iter().filter_map(|(pid, goal)| {
            let job = self.all.get_mut(&pid)?;
            job.follow(goal, cornered.contains(&pid), now).then_some((job.birth.process, goal))
        });
        let mut changed: Vec<(ProcessIdentity, JobGoal)> = changed.collect();
        changed.sort_by_key(|(_, goal)| *goal == JobGoal::Run);
        changed
    }
}
