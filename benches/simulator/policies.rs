//! Who starts the builds, and the two things that hosts do without the governor.

use std::collections::VecDeque;

use crate::host::{CORES, Host};
use crate::workload::Build;

/// The agent looks more often than this, so the simulator is the harder case.
pub const STEP_SECONDS: f64 = 1.0;

pub trait Policy {
    /// With fixed slots, large builds that are tried again can kill each other for ever. So those
    /// policies lose a killed build, and are spared the rest of its time.
    const TRIES_AGAIN: bool = false;

    fn learn(&mut self, _builds: &[Build]) {}
    fn submit(&mut self, index: usize, host: &mut Host<'_>);
    /// `killed_at` is the memory that it had, if it ran out.
    fn ended(&mut self, _index: usize, _killed_at: Option<f64>, _host: &mut Host<'_>) {}
    /// Returns the seconds until it wants to look again.
    fn look(&mut self, host: &mut Host<'_>) -> f64;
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
    fn submit(&mut self, index: usize, _host: &mut Host<'_>) {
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
    fn submit(&mut self, index: usize, host: &mut Host<'_>) {
        self.slots.submit(index, host);
    }

    fn look(&mut self, host: &mut Host<'_>) -> f64 {
        let runnable: f64 = host.running.keys().map(|index| host.builds[*index].cores).sum();
        let decay = ((self.last_look - host.now) / 60.0).exp();
        (self.load, self.last_look) = (self.load * decay + runnable * (1.0 - decay), host.now);
        while self.load / (CORES as f64) < 0.8 && self.slots.start_one(host).is_some() {}
        STEP_SECONDS
    }
}
