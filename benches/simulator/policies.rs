//! Who starts the builds: the real scheduler, and the two things that hosts do without it.

use std::collections::VecDeque;
use std::time::Duration;

use governor::feature::{CPU, MEM, Needs, Offer};
use governor::scheduler::{
    Action, Applicant, Capacity, Event, Observation, Outcome, Sample, Scheduler, Usage,
};

use crate::host::{CORES, Host, MEMORY};

/// The agent looks more often than this, so the simulator is the harder case.
const STEP_SECONDS: f64 = 1.0;

pub trait Policy {
    /// With fixed slots, large builds that are tried again can kill each other for ever. So those
    /// policies lose a killed build, and are spared the rest of its time.
    const TRIES_AGAIN: bool = false;

    /// `killed_at` is the memory that the build had when an earlier try was killed.
    fn submit(&mut self, index: usize, killed_at: Option<f64>, host: &mut Host<'_>);
    fn ended(&mut self, _index: usize, _host: &mut Host<'_>) {}
    /// Returns the seconds until it wants to look again.
    fn look(&mut self, host: &mut Host<'_>) -> f64;
}

pub struct Governed(pub Scheduler);

impl Governed {
    pub fn new() -> Self {
        let mut offer = Offer::default();
        offer.set(CPU, Some(CORES as u64));
        offer.set(MEM, Some(MEMORY));
        Self(Scheduler::new(Capacity {
            offer,
            cores: (0..CORES as u32).collect(),
            ..Capacity::default()
        }))
    }

    fn send(&mut self, event: Event, host: &mut Host<'_>) {
        for action in self.0.handle(event, Duration::from_secs_f64(host.now)) {
            match action {
                Action::Admit(id) => host.start(id as usize),
                other => panic!("unexpected {other:?}"),
            }
        }
    }
}

impl Policy for Governed {
    const TRIES_AGAIN: bool = true;

    fn submit(&mut self, index: usize, killed_at: Option<f64>, host: &mut Host<'_>) {
        let kill = |bytes: f64| Sample {
            peak_bytes: bytes as u64,
            outcome: Outcome::OutOfMemory,
            ..Sample::default()
        };
        let history: Vec<Sample> =
            killed_at.map(kill).into_iter().chain(host.builds[index].history).collect();
        let applicant = Applicant {
            arrived: Duration::from_secs_f64(host.now),
            history: &history,
            ..Applicant::default()
        };
        let request = self.0.size(Needs::default(), applicant);
        self.send(Event::Submitted { id: index as u64, request }, host);
    }

    fn ended(&mut self, index: usize, host: &mut Host<'_>) {
        self.send(Event::Ended(index as u64), host);
    }

    fn look(&mut self, host: &mut Host<'_>) -> f64 {
        let builds = host.running.iter().map(|(index, run)| {
            let (resident, cpu_demand) =
                (host.memory_of(*index) as u64, Some(Duration::from_secs_f64(run.demand)));
            (*index as u64, Usage { resident, cpu_demand, ..Usage::default() })
        });
        let seen =
            Observation { builds: builds.collect(), pool_bytes: MEMORY, ..Observation::default() };
        self.send(Event::Observed(seen), host);
        let plan = self.0.plan();
        for (index, run) in &mut host.running {
            run.is_frozen = plan.held.contains_key(&(*index as u64));
            run.fence =
                plan.fence.filter(|(id, _)| *id == *index as u64).map(|(_, bytes)| bytes as f64);
        }
        plan.look_again.as_secs_f64().max(STEP_SECONDS)
    }
}

/// Nix's `max-jobs`.
pub struct FixedSlots {
    slots: usize,
    line: VecDeque<usize>,
}

impl FixedSlots {
    pub fn new(slots: usize) -> Self {
        Self { slots, line: VecDeque::new() }
    }

    fn start_one(&mut self, host: &mut Host<'_>) -> Option<()> {
        (host.running.len() < self.slots)
            .then(|| self.line.pop_front())?
            .map(|index| host.start(index))
    }
}

impl Policy for FixedSlots {
    fn submit(&mut self, index: usize, _killed_at: Option<f64>, _host: &mut Host<'_>) {
        self.line.push_back(index);
    }

    fn look(&mut self, host: &mut Host<'_>) -> f64 {
        while self.start_one(host).is_some() {}
        STEP_SECONDS
    }
}

/// `guix offload`: fills free slots while the one-minute load over the cores is under 0.8.
pub struct LoadThreshold {
    slots: FixedSlots,
    load: f64,
    last_look: f64,
}

impl LoadThreshold {
    pub fn new() -> Self {
        Self { slots: FixedSlots::new(CORES), load: 0.0, last_look: 0.0 }
    }
}

impl Policy for LoadThreshold {
    fn submit(&mut self, index: usize, killed_at: Option<f64>, host: &mut Host<'_>) {
        self.slots.submit(index, killed_at, host);
    }

    fn look(&mut self, host: &mut Host<'_>) -> f64 {
        let runnable: f64 = host.running.keys().map(|index| host.builds[*index].cores).sum();
        let decay = ((self.last_look - host.now) / 60.0).exp();
        (self.load, self.last_look) = (self.load * decay + runnable * (1.0 - decay), host.now);
        while self.load / (CORES as f64) < 0.8 && self.slots.start_one(host).is_some() {}
        STEP_SECONDS
    }
}
