//! How many builds a stock daemon would run at once. It counts them for each client, which has a
//! worker of its own.

use std::collections::{BTreeMap, BTreeSet};

use governor::scheduler::Id;

use super::held::Held;
use crate::agent::Source;
use crate::host::{self, Process};
use crate::sandbox::is_first_of_its_namespace;

/// Of both daemons.
const DEFAULT_JOBS: u64 = 1;

pub(super) struct JobSlots {
    nix_jobs: u64,
    /// A Nix worker that started later has read the host's own `max-jobs`, and keeps to it itself.
    withdrawn_ticks: u64,
    were_raised: bool,
}

impl JobSlots {
    pub fn new(nix_jobs: Option<u64>, were_raised: bool) -> Self {
        Self {
            nix_jobs: nix_jobs.unwrap_or(DEFAULT_JOBS).max(1),
            withdrawn_ticks: host::uptime().as_millis() as u64 * procfs::ticks_per_second() / 1000,
            were_raised,
        }
    }

    /// Those of `line` that have a slot now. The sandboxes with the pids `idle` take none.
    pub fn fill(&self, line: &[&Held], idle: &BTreeSet<u32>) -> Vec<Id> {
        let mut free: BTreeMap<u32, u64> = BTreeMap::new();
        let mut take_slot = |held: &Held| {
            let Ok(worker) = held.sandbox.parent() else { return false };
            let left = free.entry(worker.pid()).or_insert_with(|| {
                self.of(&worker, held.record.source).saturating_sub(running(&worker, idle))
            });
            left.checked_sub(1).map(|fewer| *left = fewer).is_some()
        };
        let served = line.iter().filter(|held| held.is_recursive || take_slot(held));
        served.map(|held| held.record.id).collect()
    }

    fn of(&self, worker: &Process, source: Source) -> u64 {
        let is_new = || worker.stat().is_ok_and(|stat| stat.starttime > self.withdrawn_ticks);
        match source {
            Source::Guix => DEFAULT_JOBS,
            _ if !self.were_raised || is_new() => u64::MAX,
            _ => self.nix_jobs,
        }
    }
}

/// Asking the kernel also counts those that an agent started, and those that no agent saw.
fn running(worker: &Process, idle: &BTreeSet<u32>) -> u64 {
    let is_running = |child: &&Process| {
        child.is_alive() && is_first_of_its_namespace(child.pid()) && !idle.contains(&child.pid())
    };
    worker.children().iter().filter(is_running).count() as u64
}
