//! Finding commands that wait for a sandbox which another client asked for.
//!
//! `run -- nix-build X` may hold the room that another client's X waits for, while that one holds
//! the lock on X. The command then counts as one more parent of that sandbox.

use std::collections::{BTreeMap, BTreeSet};

use governor::scheduler::{Event, Id};

use super::build::Build;
use super::{Agent, Source};
use crate::host::Process;
use crate::sandbox::OutputLocks;

impl Agent {
    pub(super) fn find_awaited_sandboxes(&mut self) {
        let is_command =
            |it: &Build| it.record.source == Source::Client && it.has_confined_processes();
        if !self.scheduler.grants().any(|(id, _)| self.builds.get(&id).is_some_and(is_command)) {
            return;
        }
        let awaited: Vec<(Id, Vec<Id>)> = (self.waiting_sandboxes_by_worker().into_values())
            .flat_map(|(worker, sandboxes)| self.commands_waiting_for(&worker, &sandboxes))
            .collect();
        for (id, commands) in awaited {
            self.set_awaited_by(id, commands);
        }
    }

    /// For a sandbox that waits. It keeps its place in line.
    pub(super) fn set_awaited_by(&mut self, id: Id, commands: Vec<Id>) {
        let build = self.builds.get_mut(&id).filter(|it| !it.is_granted() && it.fate.is_none());
        let request = build.and_then(|build| build.record.request.as_mut());
        if let Some(request) = request.filter(|request| request.awaited_by != commands) {
            request.awaited_by = commands;
            let request = request.clone();
            self.feed(Event::Submitted { id, request });
        }
    }

    fn waiting_sandboxes_by_worker(&self) -> BTreeMap<u32, (Process, Vec<Id>)> {
        let mut workers: BTreeMap<u32, (Process, Vec<Id>)> = BTreeMap::new();
        for (id, build) in &self.builds {
            let is_waiting = build.record.source.is_sandbox() && !build.is_granted();
            if let Some(Ok(worker)) =
                build.process.as_ref().filter(|_| is_waiting).map(|it| it.parent())
            {
                workers.entry(worker.pid()).or_insert((worker, Vec::new())).1.push(*id);
            }
        }
        workers
    }

    /// For each of a worker's `sandboxes`.
    fn commands_waiting_for(&self, worker: &Process, sandboxes: &[Id]) -> Vec<(Id, Vec<Id>)> {
        let locks = OutputLocks::of(worker);
        let mut wanted: BTreeMap<Id, BTreeSet<String>> = BTreeMap::new();
        for rival in locks.rivals() {
            let build =
                self.site.tree.build_of(rival.client.pid()).and_then(|id| self.builds.get(&id));
            if let Some(command) = build.filter(|it| it.is_granted() && it.fate.is_none()) {
                wanted.entry(command.record.id).or_default().extend(rival.wanted());
            }
        }
        let commands_for = |id: &Id| -> Option<Vec<Id>> {
            let build = self.builds.get(id).filter(|_| !wanted.is_empty())?;
            let own = locks.hashes_of(build.process.as_ref()?, &build.record.name);
            let rivals =
                wanted.iter().filter(|(_, hashes)| own.iter().any(|it| hashes.contains(*it)));
            Some(rivals.map(|(command, _)| *command).collect())
        };
        sandboxes.iter().map(|id| (*id, commands_for(id).unwrap_or_default())).collect()
    }
}
