//! Finding commands that wait for a sandbox which another client asked for.

use std::collections::{BTreeMap, BTreeSet};

use governor::{Id, News, Source};

use super::{Followed, Sampler};
use crate::host::Process;
use crate::sandbox::OutputLocks;

impl Sampler {
    pub(super) fn find_awaited_sandboxes(&self) {
        if !self.running.values().any(|it| it.record.origin.source == Source::Client) {
            return;
        }
        let mut workers: BTreeMap<u32, (Process, Vec<&Followed>)> = BTreeMap::new();
        for build in self.waiting.values().filter(|it| it.record.origin.source.is_sandbox()) {
            if let Some(Ok(worker)) = build.process.as_ref().map(|sandbox| sandbox.parent()) {
                workers.entry(worker.pid()).or_insert((worker, Vec::new())).1.push(build);
            }
        }
        for (worker, sandboxes) in workers.into_values() {
            self.report_commands_waiting_for(&worker, &sandboxes);
        }
    }

    fn report_commands_waiting_for(&self, worker: &Process, sandboxes: &[&Followed]) {
        let locks = OutputLocks::of(worker);
        let mut wanted: BTreeMap<Id, BTreeSet<String>> = BTreeMap::new();
        for rival in locks.rivals() {
            if let Some(command) = self.tree.build_of(rival.client.pid()) {
                wanted.entry(command).or_default().extend(rival.wanted());
            }
        }
        for Followed { record, process, .. } in sandboxes {
            let sandbox = process.as_ref().filter(|_| !wanted.is_empty());
            let own =
                sandbox.map(|it| locks.hashes_of(it, &record.origin.name)).unwrap_or_default();
            let rivals =
                wanted.iter().filter(|(_, hashes)| own.iter().any(|it| hashes.contains(*it)));
            self.threads
                .report(record.origin.id, News::Awaited(rivals.map(|(id, _)| *id).collect()));
        }
    }
}
