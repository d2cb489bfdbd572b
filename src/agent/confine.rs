//! Making the kernel hold a build to its grant. Every step can be repeated, which is how a new
//! agent finishes what the last one began.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tracing::warn;

use super::build::Build;
use super::{Agent, Source};
use crate::cgroup::{Limits, Place};
use crate::device::Access;
use crate::feature::{CPU, MEM};
use crate::gate::{DEVICES, Directory, SANDBOX_PATH};
use crate::host;
use crate::sandbox::{Bind, change_mounts, lower_build_cores};
use crate::scheduler::{Grant, Id};

/// Where the kernel must kill and could choose, it takes an undeclared build first.
const ELASTIC_OOM_SCORE: &str = "1000";

pub(super) const SANDBOX_CONTROL_DIRECTORY: &str = "/dev/buildgovernor-control";

impl Agent {
    pub(super) fn confine_or_kill(&mut self, id: Id) {
        let outcome = self.confine(id);
        self.kill_if_failed(id, outcome);
    }

    pub(super) fn enforce_or_kill(&mut self, id: Id) {
        let outcome = self.enforce(id);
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
        let place = if is_elastic && build.record.cgroup_owner.is_none() {
            Place::Pool
        } else {
            Place::Own
        };
        build.record.place = build.record.process.map(|_| place);
        if build.record.process.is_some() && build.record.token.is_none() {
            build.record.token = Some(host::random_token()?);
        }
        self.store.save(&build.record);
        if build.record.process.is_none() {
            return Ok(());
        }
        let (cgroup, lobby) =
            (self.site.tree.cgroup(place, id), self.site.tree.cgroup(Place::Lobby, id));
        cgroup.create()?;
        let (process, source) = (build.process.clone(), build.record.source);
        let has_not_started = build.record.mounts.is_empty();
        let is_paused = build.record.paused_by.is_some();
        self.watch(id, &cgroup)?;
        self.enforce(id)?;
        if let Some(process) = process.filter(|process| process.is_alive()) {
            if let Some(cores) = cores.filter(|_| source.is_sandbox() && has_not_started) {
                lower_build_cores(&process, cores).unwrap_or_else(|error| {
                    warn!("cannot lower NIX_BUILD_CORES of build {id}: {error:#}")
                });
            }
            if is_elastic && is_limited && cgroup.has("memory") {
                let _ = std::fs::write(process.proc_path("oom_score_adj"), ELASTIC_OOM_SCORE);
            }
            if !source.is_sandbox() && !cgroup.holds(process.pid()) {
                cgroup.attach(&process)?;
            }
        }
        if source.is_sandbox() {
            cgroup.take_all_from(&lobby)?;
            let _ = lobby.remove();
        }
        if is_paused {
            cgroup.freeze()?;
            self.explain_wait(id);
        } else {
            cgroup.thaw()?;
        }
        Ok(())
    }

    /// Brings its limits, device filter, directory and mounts in line with what it holds.
    fn enforce(&mut self, id: Id) -> Result<()> {
        self.limit_pool();
        let (Some(build), Some(grant)) = (self.builds.get(&id), self.scheduler.grant(id)) else {
            return Ok(());
        };
        let Some(cgroup) = build
            .record
            .place
            .filter(|_| build.is_granted())
            .map(|place| self.site.tree.cgroup(place, id))
        else {
            return Ok(());
        };
        let access = self.access(grant, &build.leaving);
        cgroup.apply(&self.limits(build, grant))?;
        let denied_before = build.access.as_ref().map(|before| &before.denied);
        let needs_filter = denied_before
            .map_or(!self.inventory.devices.is_empty(), |before| *before != access.denied);
        if needs_filter && self.site.device_filter_error.is_none() {
            let mut allowed = access.direct();
            allowed.extend(
                denied_before
                    .into_iter()
                    .flatten()
                    .filter(|number| !access.denied.contains(number)),
            );
            cgroup.filter_devices(&access.denied, &allowed).context("cannot filter its devices")?;
        }
        let directory = Directory {
            id,
            grant_file: serde_json::to_string(&self.grant_file(build, grant, &access))? + "\n",
            nodes: access.nodes.clone(),
            groups: grant.request.needs.groups.keys().cloned().collect(),
        };
        let binds = self.binds(build, &access);
        self.site.gate.publish(directory, build.record.uid).context("cannot make its directory")?;
        self.builds.entry(id).and_modify(|build| build.access = Some(access));
        self.mount(id, binds);
        self.open_jobserver(id).context("cannot make its jobserver")?;
        self.steer_jobs();
        self.site.gate.sync();
        Ok(())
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
        Limits { memory_bytes: grant.cap(MEM), cores, owns_cores: own.is_some() }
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

    fn binds(&self, build: &Build, access: &Access) -> Vec<Bind> {
        if !build.record.source.is_sandbox() {
            return Vec::new();
        }
        let directory = self.site.gate.path_of(build.record.id);
        let writable = |source: PathBuf, target: &Path| Bind {
            source,
            target: target.to_owned(),
            read_only: false,
        };
        let mut binds: Vec<Bind> = vec![writable(directory.clone(), Path::new(SANDBOX_PATH))];
        let control = self.settings.paths.build_control().parent().map(Path::to_owned);
        binds.extend(control.map(|source| Bind {
            source,
            target: SANDBOX_CONTROL_DIRECTORY.into(),
            read_only: true,
        }));
        // Guix rang through /dev/full. With the real one back, it does not depend on the gate.
        binds.extend(
            (build.record.source == Source::Guix)
                .then(|| writable("/dev/full".into(), Path::new("/dev/full"))),
        );
        binds.extend(access.nodes.iter().map(|node| {
            writable(directory.join(DEVICES).join(&node.feature).join(node.name()), &node.path)
        }));
        binds.extend(access.paths.iter().map(|path| Bind {
            source: path.source.clone(),
            target: path.target.clone(),
            read_only: true,
        }));
        binds
    }

    /// A mount that fails is explained and the build goes on, since it may never need that path.
    fn mount(&mut self, id: Id, wanted: Vec<Bind>) {
        let Some(build) = self.builds.get_mut(&id).filter(|build| build.record.mounts != wanted)
        else {
            return;
        };
        let Some(process) = build.process.clone() else { return };
        let mounted = &build.record.mounts;
        let add: Vec<&Bind> = wanted.iter().filter(|bind| !mounted.contains(bind)).collect();
        let mut remove: Vec<&Path> = mounted
            .iter()
            .rev()
            .filter(|bind| !wanted.contains(bind))
            .map(|bind| bind.target.as_path())
            .collect();
        // Nix has bound the doorbell there, or an earlier gate its directory.
        remove.extend(
            add.iter()
                .map(|bind| bind.target.as_path())
                .filter(|target| *target == Path::new(SANDBOX_PATH)),
        );
        let outcomes = change_mounts(&process, &remove, &add)
            .unwrap_or_else(|error| add.iter().map(|_| Err(error.kind().into())).collect());
        let failures: Vec<(&Bind, std::io::Error)> = add
            .into_iter()
            .zip(outcomes)
            .filter_map(|(bind, outcome)| Some((bind, outcome.err()?)))
            .collect();
        build.record.mounts = wanted
            .iter()
            .filter(|bind| failures.iter().all(|(failed, _)| failed != bind))
            .cloned()
            .collect();
        self.save(id);
        for (bind, error) in failures.into_iter().filter(|_| process.is_alive()) {
            self.say(
                id,
                format!("{} is not available to this build: {error}", bind.target.display()),
            );
        }
    }

    /// Takes away what a sandbox has from a gate that is gone, so that `enforce` mounts it anew.
    pub(super) fn unmount_dead_gate(&mut self, id: Id) {
        let gate = self.settings.paths.gate();
        let Some(build) = self.builds.get_mut(&id) else { return };
        // Its clients keep the old FIFO and the tokens in it; those that start later get the new.
        (build.jobs, build.record.tokens_issued) = (None, 0);
        let kept = build
            .record
            .mounts
            .iter()
            .filter(|bind| !bind.source.starts_with(&gate))
            .cloned()
            .collect();
        self.mount(id, kept);
    }
}
