//! Finding who waits for a sandbox that another client asked for.

use std::collections::{BTreeMap, BTreeSet};

use governor::{Id, News, Source};

use super::{Followed, Sampler};
use crate::host::Process;
use crate::sandbox::{OutputLocks, Rival};

impl Sampler {
    pub(super) fn find_awaited_sandboxes(&self) {
        if self.running.values().any(|it| it.record.origin.source == Source::Client) {
            let command_of = |rival: &Rival| self.tree.build_of(rival.client.pid());
            for (id, commands) in waiting_for(self.waiting.values(), command_of) {
                self.threads.report(id, News::Awaited(commands));
            }
        }
    }

    pub(super) fn find_other_users(&self) {
        if self.plan.seeks_other_users {
            let builds = self.running.values().chain(self.waiting.values());
            let found = waiting_for(builds, |rival| rival.user).into_iter();
            for (id, users) in found.filter(|(_, users)| !users.is_empty()) {
                self.threads.report(id, News::WantedBy(users));
            }
        }
    }
}

/// For each sandbox, the other clients that need its outputs, by the names that `name_of` gives them.
fn waiting_for<'a, Name: Ord + Copy>(
    builds: impl Iterator<Item = &'a Followed>,
    name_of: impl Fn(&Rival) -> Option<Name>,
) -> Vec<(Id, Vec<Name>)> {
    let mut workers: BTreeMap<u32, (Process, Vec<&Followed>)> = BTreeMap::new();
    for build in builds.filter(|it| it.record.origin.source.is_sandbox()) {
        if let Some(Ok(worker)) = build.process.as_ref().map(|sandbox| sandbox.parent()) {
            workers.entry(worker.pid()).or_insert((worker, Vec::new())).1.push(build);
        }
    }
    let mut found: Vec<(Id, Vec<Name>)> = Vec::new();
    for (worker, sandboxes) in workers.into_values() {
        let locks = OutputLocks::of(&worker);
        let mut wanted: BTreeMap<Name, BTreeSet<String>> = BTreeMap::new();
        for rival in locks.rivals() {
            if let Some(name) = name_of(&rival) {
                wanted.entry(name).or_default().extend(rival.wanted());
            }
        }
        for Followed { record, process, .. } in sandboxes {
            let sandbox = process.as_ref().filter(|_| !wanted.is_empty());
            let own =
                sandbox.map(|it| locks.hashes_of(it, &record.origin.name)).unwrap_or_default();
            let rivals =
                wanted.iter().filter(|(_, hashes)| own.iter().any(|it| hashes.contains(*it)));
            found.push((record.origin.id, rivals.map(|(name, _)| *name).collect()));
        }
    }
    found
}
