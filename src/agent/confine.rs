//! Making the kernel hold a build to its grant. Every step can be repeated, which is how a new
//! agent finishes what the last one began.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use governor::feature::{CPU, MEM};
use governor::scheduler::{Grant, Id};
use tracing::warn;

use super::Agent;
use super::build::Build;
use super::daemon_limits::return_to_daemon;
use crate::cgroup::{Limits, Place};
use crate::device::Access;
use crate::gate::Directory;
use crate::host;
use crate::sandbox::lower_build_cores;

/// Where the kernel must kill and could choose, it takes an undeclared build first.
const ELASTIC_OOM_SCORE: &str = "1000";

impl Agent {
    pub(super) fn confine_or_kill(&mut self, id: Id) {
        let outcome = self.confine(id);
        self.kill_if_failed(id, outcome);
    }

    pub(super) fn enforce_or_kill(&mut self, id: Id) {
        let outcome =
            self.restrict(id).and_then(|access| access.map_or(Ok(()), |it| self.show(id, it)));
        self.kill_if_failed(id, outcome);
    }

    fn kill_if_failed(&mut self, id: Id, outcome: Result<()>) {
        match outcome {
            Ok(()) => {}
            Err(_) if self.builds.get(&id).is_some_and(|build| build.has_ended(&self.site.tree)) => self.handle.post(move |agent| agent.check(id)),
            Err(error) => self.condemn(id, format!("killed, because it could not be confined: {error:#}; see `buildgovernor doctor`")),
        }
    }

    /// The processes move last, since a frozen sandbox starts to run as it leaves the lobby.
    fn confine(&mut self, id: Id) -> Result<()> {
        let (Some(build), Some(grant)) = (self.builds.get_mut(&id), self.scheduler.grant(id))
        else {
            return Ok(());
        };
        let is_elastic = grant.cap(MEM).is_none();
        let offered_cores = Some(self.scheduler.offered_cores().len())
            .filter(|offered| *offered < self.resources.cores.len());
        let is_limited = !build.is_only_observed();
        let cores = grant
            .cap(CPU)
            .or(grant.request.job_limit())
            .or(offered_cores.map(|offered| offered as u64))
            .filter(|_| is_limited);
        if build.record.process.is_none() {
            self.store.save(&build.record);
            return Ok(());
        }
        if build.record.token.is_none() {
            build.record.token = Some(host::random_token()?);
        }
        let place = self.choose_place(id, is_elastic)?;
        let Some(build) = self.builds.get(&id) else { return Ok(()) };
        let (cgroup, lobby) = (
            build.cgroup(&self.site.tree).unwrap_or_default(),
            build.record.lobby(&self.site.tree),
        );
        cgroup.create()?;
        let (process, source) = (build.process.clone(), build.record.source);
        let has_not_started = build.record.mounts.is_empty();
        let (is_paused, is_frozen) = (build.record.paused_by.is_some(), build.is_frozen());
        self.watch(id, &cgroup)?;
        let Some(access) = self.restrict(id)? else { return Ok(()) };
        let process = process.filter(|process| process.is_alive());
        let outsider =
            process.as_ref().filter(|it| !source.is_sandbox() && !cgroup.holds(it.pid()));
        // A move is mostly a wait for the kernel, so the directory is made meanwhile.
        std::thread::scope(|scope| {
            let moving = outsider
                .map(|it| std::thread::Builder::new().spawn_scoped(scope, || cgroup.attach(it)))
                .transpose()?;
            self.show(id, access)?;
            anyhow::Ok(moving.and_then(|thread| thread.join().ok()).transpose()?)
        })?;
        if let Some(process) = &process {
            if let Some(cores) = cores.filter(|_| source.is_sandbox() && has_not_started) {
                lower_build_cores(process, cores).unwrap_or_else(|error| {
                    warn!("cannot lower NIX_BUILD_CORES of build {id}: {error:#}")
                });
            }
            if is_elastic && is_limited && cgroup.has("memory") {
                let _ = std::fs::write(process.proc_path("oom_score_adj"), ELASTIC_OOM_SCORE);
            }
        }
        if source.is_sandbox() {
            // It stays in the lobby until the next gate has given it its directory.
            if self.gate_lost {
                return Ok(());
            }
            match process.filter(|_| place == Place::Daemon) {
                Some(sandbox) => return_to_daemon(&sandbox, &lobby)?,
                None if cgroup.is_usable() => cgroup.take_all_from(&lobby)?,
                None => {}
            }
            let _ = lobby.remove();
        }
        if is_frozen {
            cgroup.freeze()?
        } else {
            cgroup.thaw()?
        }
        if is_paused {
            self.explain_wait(id);
        }
        Ok(())
    }

    /// Records where it is to run, and prepares the cgroups around that place.
    fn choose_place(&mut self, id: Id, is_elastic: bool) -> Result<Place> {
        let record = &mut self.builds.get_mut(&id).context("it has ended")?.record;
        let is_in_lobby = record.place == Some(Place::Lobby);
        let place = match &record.daemon_limits.obstacle {
            Some(_) => Place::Daemon,
            None if is_elastic && record.cgroup_owner.is_none() => Place::Pool,
            None => Place::Own,
        };
        record.place = Some(place);
        self.store.save(record);
        let carried = self.carry_limits_over(id);
        let record = &mut self.builds.get_mut(&id).context("it has ended")?.record;
        match (carried, record.daemon_limits.obstacle.clone()) {
            (Err(error), _) if is_in_lobby => {
                let obstacle = format!("its daemon's limits cannot be carried over ({error})");
                record.daemon_limits.obstacle = Some(obstacle);
                self.choose_place(id, is_elastic)
            }
            (Err(error), _) if !record.source.is_sandbox() => {
                self.say_once(id, format!("it has lost limits of its service: {error}"));
                Ok(place)
            }
            (Err(error), _) if record.mounts.is_empty() => {
                Err(error).context("cannot carry its daemon's limits over")
            }
            (_, Some(obstacle)) if record.mounts.is_empty() => {
                self.say(
                    id,
                    format!(
                        "it runs in its daemon's cgroup, with no limits of its own: {obstacle}"
                    ),
                );
                Ok(place)
            }
            _ => Ok(place),
        }
    }

    /// Brings its limits and device filter in line with what it holds, and returns what it may use.
    fn restrict(&mut self, id: Id) -> Result<Option<Access>> {
        self.limit_pool();
        let (Some(build), Some(grant)) = (self.builds.get(&id), self.scheduler.grant(id)) else {
            return Ok(None);
        };
        if !(build.is_granted() && build.has_confined_processes()) {
            return Ok(None);
        }
        let cgroup = build.cgroup(&self.site.tree).unwrap_or_default();
        let access = self.access(grant, &build.leaving);
        cgroup.apply(&self.limits(build, grant))?;
        let denied_before = build.access.as_ref().map(|before| &before.denied);
        let needs_filter = denied_before
            .map_or(!self.inventory.devices.is_empty(), |before| *before != access.denied);
        if needs_filter && cgroup.is_usable() && self.site.device_filter_error.is_none() {
            let mut allowed = access.direct();
            allowed.extend(
                denied_before
                    .into_iter()
                    .flatten()
                    .filter(|number| !access.denied.contains(number)),
            );
            cgroup.filter_devices(&access.denied, &allowed).context("cannot filter its devices")?;
        }
        Ok(Some(access))
    }

    /// Gives it its directory, mounts and jobserver.
    fn show(&mut self, id: Id, access: Access) -> Result<()> {
        let (Some(build), Some(grant)) = (self.builds.get(&id), self.scheduler.grant(id)) else {
            return Ok(());
        };
        let directory = Directory {
            id,
            grant_file: serde_json::to_string(&self.grant_file(build, grant, &access))? + "\n",
            nodes: access.nodes.clone(),
            groups: grant.request.needs.groups.keys().cloned().collect(),
        };
        self.site.gate.publish(directory, build.record.uid).context("cannot make its directory")?;
        self.furnish(id, &access);
        self.builds.entry(id).and_modify(|build| build.access = Some(access));
        let opened = self.open_jobserver(id).context("cannot make its jobserver");
        self.steer_jobs();
        // What failed for want of a gate is done again for the next.
        self.gate_lost |= !self.site.gate.is_answering();
        if self.gate_lost { Ok(()) } else { opened }
    }

    /// An offer of fewer cores than the host has is kept by a CPU set. One quota around all builds
    /// would not do: whoever runs first uses it up, whatever the weights.
    fn limits(&self, build: &Build, grant: &Grant) -> Limits {
        let own = build.cores(grant);
        let offered = if build.is_only_observed() {
            &self.resources.cores
        } else {
            self.scheduler.offered_cores()
        };
        let cores = match own {
            Some(count) => grant.holding.cores.iter().copied().take(count as usize).collect(),
            None if offered.len() < self.resources.cores.len()
                || build.core_limit().is_some()
                || build.access.is_some() =>
            {
                // From a different core for each, so that limited builds do not all crowd the first.
                let in_turn = offered
                    .iter()
                    .cycle()
                    .skip(build.record.id as usize % offered.len().max(1))
                    .take(offered.len());
                in_turn
                    .take(build.core_limit().map_or(usize::MAX, |limit| limit as usize))
                    .copied()
                    .collect()
            }
            None => Vec::new(),
        };
        let cores = within(cores, &build.record.daemon_limits.cores);
        let of_sharers = build.record.live_sharers().filter_map(|sharer| sharer.most_tasks);
        let tasks =
            of_sharers.chain((!build.is_only_observed()).then(|| self.tasks_for_one_build())).min();
        Limits { memory_bytes: grant.cap(MEM), cores, owns_cores: own.is_some(), tasks }
    }

    /// What `grant` may use outside the groups in `except`.
    pub(super) fn access(&self, grant: &Grant, except: &BTreeSet<String>) -> Access {
        let groups = &grant.holding.groups - except;
        if let Some(asked) = &grant.request.waived {
            let units = self.inventory.devices.values().flat_map(|device| device.units());
            let keys: Vec<&str> = units.map(|unit| unit.key.as_str()).collect();
            return Access { denied: Vec::new(), ..self.inventory.access(asked, &groups, &keys) };
        }
        let units = grant
            .holding
            .units
            .iter()
            .filter(|unit| unit.group.as_ref().is_none_or(|group| !except.contains(group)));
        let keys: Vec<&str> = units.map(|unit| unit.key.as_str()).collect();
        self.inventory.access(&grant.request.needs, &groups, &keys)
    }
}

/// As many cores as were `chosen`, out of those `allowed`. An empty list stands for all.
fn within(chosen: Vec<u32>, allowed: &[u32]) -> Vec<u32> {
    if allowed.is_empty() {
        return chosen;
    }
    let mut cores: Vec<u32> = allowed.to_vec();
    cores.sort_by_key(|core| !chosen.contains(core));
    cores.truncate(if chosen.is_empty() { allowed.len() } else { chosen.len() });
    cores
}
