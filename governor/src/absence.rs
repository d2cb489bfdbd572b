//! Who runs while the agent is away: as many for each client as a stock daemon would start.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::config::{Config, Device};
use crate::device::asks_for_card;
use crate::feature::Needs;
use crate::{Id, Record, Source};

/// The number of job slots that both daemons have by default.
const DEFAULT_JOBS: u64 = 1;

/// A frozen sandbox that waits for nothing but a job slot.
pub struct Candidate<'a> {
    pub record: &'a Record,
    /// It was frozen in mid-run.
    pub has_begun: bool,
    /// A running build waits for it, and lends it its slot.
    pub is_recursive: bool,
    pub worker: Option<Worker>,
}

/// The process of a daemon that serves one client.
#[derive(Clone, Copy)]
pub struct Worker {
    pub pid: u32,
    pub running_builds: u64,
    /// Whether it has the `max-jobs` that the agent raised, and not the host's own.
    pub has_raised_slots: bool,
}

/// `nix_jobs` is the host's own `max-jobs`. Those that have begun go first, since they hold memory.
pub fn next_to_run(mut line: Vec<Candidate<'_>>, nix_jobs: Option<u64>, is_open: bool) -> Vec<Id> {
    line.retain(|candidate| is_open || candidate.has_begun);
    line.sort_by_key(|Candidate { record, has_begun, .. }| {
        let rank = record.ticket.as_ref().map_or(i64::MAX, |ticket| ticket.turn.rank);
        (!has_begun, rank, record.origin.id)
    });
    let mut free: BTreeMap<u32, u64> = BTreeMap::new();
    let mut take_slot = |candidate: &Candidate<'_>| {
        let worker = candidate.worker?;
        let slots = match candidate.record.origin.source {
            Source::Guix => DEFAULT_JOBS,
            _ if worker.has_raised_slots => nix_jobs.unwrap_or(DEFAULT_JOBS).max(1),
            _ => u64::MAX,
        };
        let left = free.entry(worker.pid).or_insert(slots.saturating_sub(worker.running_builds));
        left.checked_sub(1).map(|fewer| *left = fewer)
    };
    let served = line.iter().filter(|it| it.is_recursive || take_slot(it).is_some());
    served.map(|candidate| candidate.record.origin.id).collect()
}

/// The daemon itself gives a sandbox some devices, such as /dev/kvm. Any other must wait for the agent.
pub fn missing_device(
    needs: &Needs,
    config: &Config,
    has: impl Fn(&PathBuf) -> bool,
) -> Option<String> {
    let is_missing = |it: &Device| {
        let mut nodes = it.units.iter().flatten().chain(&it.shared).chain(&it.proxy);
        !(it.discover.is_empty() && nodes.all(&has))
    };
    let cards =
        config.devices.iter().filter(|(name, it)| *name == "gpu" || !it.discover.is_empty());
    let is_unserved = |name: &String| match config.devices.get(name) {
        Some(device) => is_missing(device),
        None => asks_for_card(name) && cards.clone().any(|(_, device)| is_missing(device)),
    };
    needs.features().map(|it| it.name).find(is_unserved)
}
