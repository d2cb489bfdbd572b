//! The simulated daemon and kernel. One starts builds as their inputs are ready, and the other
//! shares the cores, and kills the largest process when memory runs out.

use std::collections::{BTreeMap, BTreeSet};

use crate::governed::Governed;
use crate::run::{Event, Run};
use crate::workload::{Build, Machine};

/// Nix's `max-jobs` and `cores`.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub builds: usize,
    pub jobs: usize,
}

pub struct Host<'a> {
    pub machine: Machine,
    pub builds: &'a [Build],
    pub running: BTreeMap<usize, Run<'a>>,
    pub now: f64,
    setting: Setting,
    last_pid: u32,
}

#[derive(Debug, Default)]
pub struct Totals {
    pub seconds: f64,
    /// Of the tries that came to an end.
    pub cpu_seconds: f64,
    pub lost: usize,
}

pub struct Ended {
    pub index: usize,
    pub is_lost: bool,
    cpu: f64,
}

impl<'a> Host<'a> {
    pub fn new(builds: &'a [Build], machine: Machine, setting: Setting) -> Self {
        Self { machine, builds, running: BTreeMap::new(), now: 0.0, setting, last_pid: 1 << 20 }
    }

    pub fn start(&mut self, index: usize) {
        self.running.insert(index, Run::new(&self.builds[index], self.setting.jobs));
    }

    /// With no governor, it gives up at the first loss.
    pub fn run(mut self, mut governor: Option<&mut Governed>) -> Totals {
        let mut unsubmitted: Vec<usize> = (0..self.builds.len()).collect();
        let (mut ended, mut lost, mut cpu_seconds) = (BTreeSet::<usize>::new(), 0, 0.0);
        while ended.len() < self.builds.len() && (lost == 0 || governor.is_some()) {
            assert!(self.now < 1e5, "the builds have stopped ending");
            while self.builds.len() - unsubmitted.len() - ended.len() < self.setting.builds {
                let is_ready = |it: &Build| {
                    it.arrives <= self.now && it.inputs.iter().all(|it| ended.contains(it))
                };
                let Some(at) = unsubmitted.iter().position(|it| is_ready(&self.builds[*it])) else {
                    break;
                };
                match (unsubmitted.remove(at), &mut governor) {
                    (index, Some(governor)) => governor.submit(index, None, &self),
                    (index, None) => self.start(index),
                }
            }
            for Ended { index, is_lost, cpu } in self.tick(governor.as_deref_mut()) {
                (lost, cpu_seconds) = (lost + usize::from(is_lost), cpu_seconds + cpu);
                ended.insert(index);
            }
        }
        governor.iter_mut().for_each(|governor| governor.step(&mut self));
        Totals { seconds: self.now, cpu_seconds, lost }
    }

    pub fn tick(&mut self, mut governor: Option<&mut Governed>) -> Vec<Ended> {
        governor.iter_mut().for_each(|governor| governor.step(self));
        let events = self.advance(governor.is_some());
        governor.iter_mut().for_each(|governor| governor.hear(events.as_slice(), self));
        let victim = self.victim();
        let done = self.running.iter().filter(|(_, run)| run.is_done()).map(|(index, _)| *index);
        let ending = BTreeSet::from_iter(done.chain(victim));
        let end = |index: usize| {
            let is_lost = victim == Some(index);
            governor.iter_mut().for_each(|it| it.end(index, is_lost, self));
            Ended { index, is_lost, cpu: self.running.remove(&index).unwrap().cpu }
        };
        ending.into_iter().map(end).collect()
    }

    /// In cgroups each build has an equal share, and otherwise each process has.
    fn advance(&mut self, has_cgroups: bool) -> Vec<(usize, Event)> {
        let runs = self.running.iter_mut().map(|(index, run)| (run.runnable() as f64, *index, run));
        let mut runs: Vec<(f64, usize, &mut Run<'a>)> = runs.filter(|run| run.0 > 0.0).collect();
        runs.sort_by(|left, right| left.0.total_cmp(&right.0));
        let weight = |processes: f64| if has_cgroups { 1.0 } else { processes };
        let (mut cores, tick) = (self.machine.cores as f64, self.machine.tick);
        let mut weights: f64 = runs.iter().map(|run| weight(run.0)).sum();
        let mut all: Vec<(usize, Event)> = Vec::new();
        for (processes, index, run) in runs {
            let (share, mut events) =
                (processes.min(cores * weight(processes) / weights), Vec::new());
            (cores, weights) = (cores - share, weights - weight(processes));
            run.advance(tick * share / processes, tick, &mut self.last_pid, &mut events);
            all.extend(events.into_iter().map(|event| (index, event)));
        }
        self.now += tick;
        all
    }

    fn victim(&self) -> Option<usize> {
        let sizes =
            Vec::from_iter(self.running.iter().map(|(index, run)| (*index, run, run.bytes())));
        let at_its_limit =
            sizes.iter().find(|(_, run, bytes)| run.kill_limit.is_some_and(|most| *bytes > most));
        let is_full = sizes.iter().map(|size| size.2).sum::<f64>() > self.machine.bytes as f64;
        let largest = |run: &Run<'_>| run.processes.values().map(|it| it.bytes() as u64).max();
        let by_kernel = || sizes.iter().filter(|_| is_full).max_by_key(|size| largest(size.1));
        at_its_limit.or_else(by_kernel).map(|size| size.0)
    }
}
