//! The simulated kernel: it shares cores equally among builds, and kills when memory runs out.

use std::collections::BTreeMap;

use governor::feature::GIB;

use crate::policies::Policy;
use crate::workload::Build;

pub const CORES: usize = 64;
pub const MEMORY: u64 = 128 * GIB;

#[derive(Default)]
pub struct Running {
    pub cpu_done: f64,
    pub is_frozen: bool,
    pub kill_limit: Option<f64>,
    /// The CPU time that it had, or waited for.
    pub demand: f64,
    cores: f64,
}

pub struct Host<'a> {
    pub builds: &'a [Build],
    pub running: BTreeMap<usize, Running>,
    pub now: f64,
}

pub struct Totals {
    pub seconds: f64,
    pub killed: usize,
}

/// The largest of CPU work over cores, memory-time over memory, and the longest build.
pub fn lower_bound(builds: &[Build]) -> f64 {
    let cpu: f64 = builds.iter().map(|build| build.cpu_seconds).sum();
    let memory: f64 = builds.iter().map(|build| build.peak_bytes * build.seconds_alone()).sum();
    builds
        .iter()
        .map(Build::seconds_alone)
        .fold((cpu / CORES as f64).max(memory / MEMORY as f64), f64::max)
}

impl<'a> Host<'a> {
    pub fn new(builds: &'a [Build]) -> Self {
        Self { builds, running: BTreeMap::new(), now: 0.0 }
    }

    pub fn start(&mut self, index: usize) {
        self.running.insert(index, Running::default());
    }

    pub fn memory_of(&self, index: usize) -> f64 {
        let build = &self.builds[index];
        build.peak_bytes
            * (self.running[&index].cpu_done / (build.ramp * build.cpu_seconds)).min(1.0)
    }

    pub fn run<P: Policy>(mut self, policy: &mut P) -> Totals {
        policy.learn(self.builds);
        (0..self.builds.len()).for_each(|index| policy.submit(index, &mut self));
        let (mut left, mut killed) = (self.builds.len(), 0);
        while left > 0 {
            let patience = policy.look(&mut self);
            self.advance(patience);
            while let Some(victim) = self.victim() {
                let peak = self.memory_of(victim);
                self.running.remove(&victim);
                killed += 1;
                policy.ended(victim, Some(peak), &mut self);
                if P::TRIES_AGAIN { policy.submit(victim, &mut self) } else { left -= 1 }
            }
            let is_done = |(index, run): (&usize, &Running)| {
                (run.cpu_done >= self.builds[*index].cpu_seconds - 1e-6).then_some(*index)
            };
            for index in self.running.iter().filter_map(is_done).collect::<Vec<usize>>() {
                self.running.remove(&index);
                left -= 1;
                policy.ended(index, None, &mut self);
            }
        }
        Totals { seconds: self.now, killed }
    }

    /// By `seconds`, or to the next end of a build.
    fn advance(&mut self, mut seconds: f64) {
        let mut runnable: Vec<(&Build, &mut Running)> = self
            .running
            .iter_mut()
            .filter(|(_, run)| !run.is_frozen)
            .map(|(index, run)| (&self.builds[*index], run))
            .collect();
        runnable.sort_by(|left, right| left.0.cores.total_cmp(&right.0.cores));
        let (mut cores, mut sharers) = (CORES as f64, runnable.len() as f64);
        for (build, run) in &mut runnable {
            run.cores = build.cores.min(cores / sharers);
            (cores, sharers) = (cores - run.cores, sharers - 1.0);
            seconds = seconds.min((build.cpu_seconds - run.cpu_done) / run.cores);
        }
        for (_, run) in runnable {
            run.cpu_done += seconds * run.cores;
            run.demand += seconds * run.cores.max(1.0);
        }
        self.now += seconds;
    }

    fn victim(&self) -> Option<usize> {
        let sizes = || self.running.keys().map(|index| (*index, self.memory_of(*index)));
        let at_its_limit = sizes().find(|(index, size)| {
            self.running[index].kill_limit.is_some_and(|kill_limit| *size > kill_limit)
        });
        let is_full = sizes().map(|(_, size)| size).sum::<f64>() > MEMORY as f64;
        let largest =
            || sizes().max_by(|left, right| left.1.total_cmp(&right.1)).filter(|_| is_full);
        at_its_limit.or_else(largest).map(|(index, _)| index)
    }
}
