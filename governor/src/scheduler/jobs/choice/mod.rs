//! One round of deciding: first who goes on, and then who starts.

mod leader;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::memory::Room;
use super::order::in_order_of_starting;
use super::{Id, Job, JobGoal, LATEST_JOB_LOOK, PATIENCE, State, Supply, Tenant};
use crate::scheduler::{FASTEST_GROWTH_PER_SECOND, SOONEST_LOOK};

/// How many waiting jobs are tried in one round, which bounds its cost.
const DEPTH: usize = 256;

/// The build whose declared memory it is, or else the pool.
type Owner = Option<Id>;

#[derive(Default)]
pub(super) struct Outcome {
    /// A job that is not in here stays as it is.
    pub goals: BTreeMap<u32, JobGoal>,
    /// Those that had their turn, and no room.
    pub passed_over: BTreeSet<u32>,
    /// Leaders that have all that the other jobs could give, and need more.
    pub cornered: BTreeSet<u32>,
    pub look_again: Duration,
}

struct Round<'a> {
    supply: &'a Supply,
    now: Duration,
    rooms: BTreeMap<Owner, Room<'a>>,
    /// The cores in use: by build, and in all by those that declare none.
    cores: BTreeMap<Id, u64>,
    shared_cores: u64,
    /// The shared cores, divided by the builds that have jobs.
    fair_share: u64,
    /// The rooms in which a job has been let run, and those in which none may start.
    busy: BTreeMap<Owner, u64>,
    closed: BTreeSet<Owner>,
    outcome: Outcome,
}

pub(super) fn choose(jobs: &BTreeMap<u32, Job>, supply: &Supply, now: Duration) -> Outcome {
    let (rooms, cores, shared_cores, fair_share, busy, closed, outcome) = Default::default();
    let mut round =
        Round { supply, now, rooms, cores, shared_cores, fair_share, busy, closed, outcome };
    let parents: BTreeSet<u32> = jobs.values().filter_map(|job| job.birth.parent).collect();
    let mut by_owner: BTreeMap<Owner, Vec<&Job>> = BTreeMap::new();
    let mut counts: BTreeMap<Id, usize> = BTreeMap::new();
    for job in jobs.values() {
        by_owner.entry(round.owner(job)).or_default().push(job);
        *counts.entry(job.build).or_default() += 1;
    }
    round.fair_share = supply.cores / counts.len().max(1) as u64;
    let is_passive =
        |job: &Job| parents.contains(&job.pid()) || job.runs() && job.reading.is_asleep;
    let (mut paused, mut waiting) = (Vec::<&Job>::new(), Vec::<&Job>::new());
    for (owner, jobs) in &by_owner {
        let (mut begun, mut unhindered) = (Vec::<&Job>::new(), Vec::<&Job>::new());
        for job in jobs.iter().copied() {
            // A build's only job may be a configure script's, and so gets a moment to show that.
            let is_trial = !job.is_known && counts.get(&job.build) == Some(&1) && !job.has_begun();
            match job.state {
                _ if round.tenant(job).is_frozen => {}
                State::Rewinding { .. } => {}
                _ if is_passive(job) => round.set(job, JobGoal::Run),
                _ if !job.can_be_held(now) => begun.push(job),
                State::Newborn if job.is_tiny() || is_trial => unhindered.push(job),
                _ if job.was_started => begun.push(job),
                _ => waiting.push(job),
            }
        }
        begun.sort_by_key(|it| (!it.birth.has_deadline, Reverse(it.reading.bytes)));
        let own_room = owner.and_then(|id| supply.tenants.get(&id)?.own_room);
        let room = Room::new(own_room.unwrap_or(supply.room), jobs, &begun);
        waiting.extend(unhindered.into_iter().filter(|job| !room.has_step_for(job)));
        round.rooms.insert(*owner, room);
        for (index, job) in begun.iter().copied().enumerate() {
            match job.state {
                _ if index == 0 => round.lead(job, jobs, &parents),
                _ if round.outcome.goals.contains_key(&job.pid()) => {}
                _ if !job.can_be_held(now) => round.run(job),
                State::Running if round.room(job).is_some_and(|it| it.stays_safe(job)) => {
                    round.run(job)
                }
                State::Running => round.hold(job),
                _ => paused.push(job),
            }
        }
    }
    for job in paused {
        let can_go_on = round.has_core(job) && round.room(job).is_some_and(|it| it.stays_safe(job));
        if can_go_on { round.run(job) } else { round.hold(job) }
    }
    waiting.iter().filter(|job| job.runs()).for_each(|job| round.hold(job));
    round.start(waiting, jobs);
    round.finish()
}

impl<'a> Round<'a> {
    fn start(&mut self, mut waiting: Vec<&'a Job>, all: &BTreeMap<u32, Job>) {
        waiting
            .retain(|job| self.outcome.goals.get(&job.pid()).is_none_or(|it| *it == JobGoal::Hold));
        if !waiting.iter().any(|job| self.has_core(job)) {
            return;
        }
        let room_of = |job: &Job| self.room(job).map_or(0, |room| room.bytes);
        let line = in_order_of_starting(waiting, self.supply, &self.cores, room_of, self.now);
        let mut kept_for: BTreeMap<Owner, &Job> = BTreeMap::new();
        // First come the jobs that have room to their end. A core that would still idle then goes
        // to one that has room for a third of its time.
        for part in [1, 3] {
            let mut tries: usize = 0;
            for job in line.iter().copied() {
                let owner = self.owner(job);
                let is_open = !self.closed.contains(&owner) || job.birth.has_deadline;
                if tries == DEPTH || self.is_let_run(job) || !self.has_core(job) || !is_open {
                    continue;
                }
                tries += 1;
                let fits = self.room(job).is_some_and(|room| {
                    let is_kept = kept_for.get(&owner).filter(|it| it.pid() != job.pid());
                    room.stays_safe(job)
                        && (job.birth.has_deadline || room.fits_for(job, job.time_left() / part))
                        && room.bytes >= job.least_room
                        && is_kept.is_none_or(|waiter| room.leaves_room(job, waiter))
                });
                if fits {
                    self.run(job);
                } else if self.room(job).is_some_and(|room| room.bytes >= job.least_room) {
                    self.outcome.passed_over.insert(job.pid());
                    if job.is_overdue(self.now) {
                        kept_for.entry(owner).or_insert(job);
                    }
                }
            }
        }
        // One job always runs, unless the room is taken by work that may soon be over.
        for job in line {
            let owner = self.owner(job);
            let is_idle = !self.busy.contains_key(&owner) && !self.closed.contains(&owner);
            if !is_idle || !self.has_core(job) {
                continue;
            }
            let is_recent = job.held_since().is_none_or(|since| {
                self.now < since + PATIENCE * if job.least_room > 0 { 20 } else { 1 }
            });
            let is_rival = |it: &Job| {
                it.least_room == 0
                    && it.held_since().is_some()
                    && self.owner(it) == owner
                    && !self.tenant(it).is_frozen
            };
            let must_let_others = job.least_room > 0 && all.values().any(is_rival);
            if !(self.others_work(job) && is_recent || must_let_others) {
                self.run(job);
            }
        }
    }

    fn others_work(&self, job: &Job) -> bool {
        let mut others = self.supply.tenants.iter().filter(|(id, _)| **id != job.build);
        self.owner(job).is_none()
            && !job.birth.has_deadline
            && others.any(|(_, it)| it.own_room.is_none() && it.has_other_work)
    }

    fn has_core(&self, job: &Job) -> bool {
        let (tenant, own) = (self.tenant(job), self.cores.get(&job.build).copied().unwrap_or(0));
        let is_shared_free = || self.shared_cores < self.supply.cores.max(1);
        job.birth.has_deadline
            || own < tenant.most_cores.unwrap_or(u64::MAX)
                && tenant.own_cores.map_or_else(is_shared_free, |declared| own < declared)
    }

    fn run(&mut self, job: &'a Job) {
        let (owner, cores) = (self.owner(job), (job.cores.round() as u64).max(1));
        self.rooms.entry(owner).and_modify(|room| room.let_run(job));
        *self.busy.entry(owner).or_default() += 1;
        let own = *self.cores.entry(job.build).and_modify(|it| *it += cores).or_insert(cores);
        // Jobs that never wait must not keep other builds from their shares.
        let is_extra = job.birth.has_deadline && own > self.fair_share;
        self.shared_cores +=
            if self.tenant(job).own_cores.is_some() || is_extra { 0 } else { cores };
        self.outcome.passed_over.remove(&job.pid());
        self.set(job, JobGoal::Run);
    }

    /// Leaves any other goal that it has in this round.
    fn hold(&mut self, job: &Job) {
        self.outcome.goals.entry(job.pid()).or_insert(JobGoal::Hold);
    }

    fn set(&mut self, job: &Job, goal: JobGoal) {
        self.outcome.goals.insert(job.pid(), goal);
    }

    fn is_let_run(&self, job: &Job) -> bool {
        self.outcome.goals.get(&job.pid()) == Some(&JobGoal::Run)
    }

    fn tenant(&self, job: &Job) -> Tenant {
        self.supply.tenants.get(&job.build).copied().unwrap_or_default()
    }

    fn owner(&self, job: &Job) -> Owner {
        self.tenant(job).own_room.map(|_| job.build)
    }

    fn room(&self, job: &Job) -> Option<&Room<'a>> {
        self.rooms.get(&self.owner(job))
    }

    fn finish(self) -> Outcome {
        let time_to_fill = |(owner, room): (&Owner, &Room<'_>)| {
            let growing = self.busy.get(owner).copied().unwrap_or(0).clamp(1, 16);
            Duration::from_secs_f64(
                room.free() as f64 / (FASTEST_GROWTH_PER_SECOND * growing) as f64,
            )
        };
        let soonest = self.rooms.iter().map(time_to_fill).fold(LATEST_JOB_LOOK, Duration::min);
        Outcome { look_again: soonest.max(SOONEST_LOOK), ..self.outcome }
    }
}
