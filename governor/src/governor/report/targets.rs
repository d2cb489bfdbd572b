//! What should be true of each build, and of the cgroups around them.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{replace, take};
use std::path::PathBuf;

use crate::config::MAX_WEIGHT;
use crate::device::{Access, GrantedNode};
use crate::feature::{CPU, MEM};
use crate::history::with_margin;
use crate::scheduler::tripwire;
use crate::{
    Admitted, Build, Confinement, FORMAT, Goal, Governor, GrantFile, HostTarget, Id, LeftGroup,
    Limits, Location, Pool, Record, Run, Sampling, Stage, Target,
};

impl Governor {
    /// Adds what has changed to the step's effects. It is called at the end of each step.
    pub(crate) fn put_out_targets(&mut self) {
        let host = HostTarget {
            steering: self.steering.clone(),
            pool: self.pool(),
            ..self.copies_of_daemon_limits()
        };
        if replace(&mut self.output.host, host.clone()) != host {
            self.output.effects.orders.host = Some(host);
            let outside = self.with_processes().filter(|it| it.build.origin.cgroup_owner.is_some());
            let limited_as_the_pool: Vec<Id> = outside.map(|it| it.id).collect();
            self.output.touched.extend(limited_as_the_pool);
        }
        let mut seen: BTreeSet<Id> = BTreeSet::new();
        for id in take(&mut self.output.touched).into_iter().filter(|id| seen.insert(*id)) {
            let Some(build) = self.builds.get(&id) else { continue };
            // Its followers hear of it when it is confined, which is a moment away.
            let is_starting = matches!(build.stage, Stage::Starting(_));
            self.output.effects.orders.targets.extend(self.target(build));
            if !is_starting {
                self.announce(id);
            }
        }
        // A sandbox starts to run as it joins its parent, which must have given it its mounts.
        let targets = &mut self.output.effects.orders.targets;
        targets.sort_by_key(|target| matches!(target.goal, Goal::Join { .. }));
        let sampling = self.sampling();
        if replace(&mut self.output.sampling, sampling) != sampling {
            self.output.effects.sampling = Some(sampling);
        }
    }

    pub(crate) fn target(&self, build: &Build) -> Option<Target> {
        let (id, run) = (build.origin.id, build.stage.run());
        let goal = match &build.stage {
            Stage::Arriving => Goal::Catch,
            Stage::Waiting(_) => Goal::Wait,
            Stage::Joining { parent, .. } => self.goal_of_joining(build, *parent),
            Stage::Killed { .. } => Goal::Kill,
            _ if build.origin.process.is_none() => Goal::Count,
            _ => Goal::Run(Box::new(self.confinement(self.admitted(id)?))),
        };
        let record = Record {
            origin: build.origin.clone(),
            ticket: build.stage.ticket().cloned(),
            holding: self.admitted(id).map(|it| it.grant.holding.clone()),
            terms: run.map(|run| run.terms.clone()).unwrap_or_default(),
            sharers: run.map(|run| run.sharers.clone()).unwrap_or_default(),
        };
        Some(Target { record, goal })
    }

    fn goal_of_joining(&self, build: &Build, parent: Id) -> Goal {
        let (outer, own) = (self.admitted(parent), &build.origin.daemon_limits);
        // Its daemon's limits cannot be copied into a cgroup that has processes.
        let stays_with_daemon = outer.is_some_and(|outer| {
            let theirs = &outer.build.origin.daemon_limits;
            let differ = (&own.cgroups, &own.cores, &own.obstacle)
                != (&theirs.cgroups, &theirs.cores, &theirs.obstacle);
            outer.build.location() == Some(Location::Daemon) || (own.is_restricted && differ)
        });
        Goal::Join { parent, stays_with_daemon, build_cores: outer.and_then(|it| it.own_cores()) }
    }

    fn confinement(&self, admitted: Admitted<'_>) -> Confinement {
        let Admitted { build, run, grant, .. } = admitted;
        let (left, is_limited) = (run.left_groups(), !run.is_only_observed());
        let access = self.access(admitted, &left);
        let offered_cores = Some(self.scheduler.offered_cores().len() as u64)
            .filter(|offered| *offered < self.host.resources.cores.len() as u64);
        let allowed = run.ticket.allowances.values().filter_map(|most| most.stated(CPU));
        let allowed = allowed.filter(|cores| *cores < self.host.resources.cores.len() as u64);
        let shared_cores = grant.ticket.job_limit().or(offered_cores).into_iter().chain(allowed);
        let build_cores = grant.cap(CPU).or(shared_cores.min());
        let visits = run.visits.iter();
        let answers =
            visits.filter_map(|(name, it)| Some((name.clone(), (it.number, it.entrance?))));
        // A `uid-range` build cannot move into the pool, and is held to its size instead.
        let is_outside_pool = grant.cap(MEM).is_none() && build.origin.cgroup_owner.is_some();
        let pool = self.output.host.pool.filter(|_| is_outside_pool);
        Confinement {
            limits: self.limits(admitted),
            grant_file: grant_file(admitted, &access, &left),
            access,
            build_cores: build_cores.filter(|_| is_limited),
            dies_first: is_limited && grant.cap(MEM).is_none(),
            job_slots: run.job_slots,
            entrances: answers.collect(),
            left_groups: left.into_iter().map(|group| self.left_group(admitted, group)).collect(),
            is_frozen: run.is_frozen(),
            is_swapped_out: run.relief.is_swapped_out,
            kill_limit: pool.map_or(run.relief.kill_limit, |pool| pool.memory_bytes),
            disk_cap: admitted.disk_cap(),
            restart: run.restarting.as_ref().map(|restarting| restarting.next),
        }
    }

    /// An offer of fewer cores than the host has is kept by a CPU set. One quota around all builds
    /// would not do: whoever runs first uses it up, whatever the weights.
    fn limits(&self, admitted: Admitted<'_>) -> Limits {
        let Admitted { id, build, run, grant } = admitted;
        let (own, all) = (admitted.own_cores(), &self.host.resources.cores);
        let offered = if run.is_only_observed() { all } else { self.scheduler.offered_cores() };
        let most = admitted.core_limit().map_or(usize::MAX, |limit| limit as usize);
        let of_daemon = &build.origin.daemon_limits.cores;
        let chosen: Option<Vec<u32>> = match own {
            Some(count) => Some(grant.holding.cores.iter().copied().take(count as usize).collect()),
            None => (most < offered.len()).then(|| {
                // From a different core for each, so that limited builds do not all crowd the first.
                let in_turn = offered.iter().cycle().skip(id as usize % offered.len());
                in_turn.take(most).copied().collect()
            }),
        };
        let cores = chosen.map(|chosen| within(chosen, of_daemon)).unwrap_or_default();
        let fewer = if offered.len() < all.len() { offered.to_vec() } else { Vec::new() };
        let mut allowed_cores: BTreeSet<u32> = within(fewer, of_daemon).into_iter().collect();
        if !allowed_cores.is_empty() {
            allowed_cores.extend(&cores);
        }
        let seen = (!cores.is_empty()).then_some(cores.len() as u64);
        let own_tasks = (!run.is_only_observed()).then(|| self.host.tasks_for_one_build());
        Limits {
            memory_bytes: grant.cap(MEM),
            owns_cores: own.is_some(),
            cpu_weight: self.cpu_weight(run, own.map_or(0, |_| cores.len())),
            cpu_quota: seen.into_iter().chain(run.allowed_cores).min(),
            allowed_cores: allowed_cores.into_iter().collect(),
            cores,
            tasks: run.sharers.iter().filter_map(|it| it.most_tasks).chain(own_tasks).min(),
        }
    }

    /// What a build may use outside the groups in `except`.
    pub(super) fn access(&self, admitted: Admitted<'_>, except: &BTreeSet<String>) -> Access {
        let (grant, inventory) = (admitted.grant, &self.host.inventory);
        let groups = &grant.holding.groups - except;
        if let Some(asked) = &grant.ticket.waived {
            let units = inventory.devices.values().flat_map(|device| device.units());
            let keys: Vec<&str> = units.map(|unit| unit.key.as_str()).collect();
            return Access { denied: Vec::new(), ..inventory.access(asked, &groups, &keys) };
        }
        let units = grant.holding.units.iter();
        let kept = units.filter(|unit| unit.group.as_ref().is_none_or(|it| !except.contains(it)));
        let keys: Vec<&str> = kept.map(|unit| unit.key.as_str()).collect();
        let mut access = inventory.access(&grant.ticket.needs, &groups, &keys);
        access.denied.retain(|number| !self.is_kvm_left_open(admitted, number));
        access
    }

    fn left_group(&self, admitted: Admitted<'_>, name: String) -> LeftGroup {
        let without = self.access(admitted, &BTreeSet::from([name.clone()])).nodes;
        let with = self.access(admitted, &BTreeSet::new()).nodes.into_iter();
        let lost = with.filter(|node| !without.contains(node)).map(|node| {
            let kept = without.iter().find(|it| it.path == node.path).and_then(|it| it.handles);
            GrantedNode { handles: node.handles.map(|_| kept.unwrap_or(0)), ..node }
        });
        let added = admitted.grant.ticket.needs.groups.get(&name).and_then(|it| it.amount(MEM));
        let cap = admitted.grant.cap(MEM).zip(added);
        LeftGroup {
            visit: admitted.run.visits.get(&name).map_or(0, |visit| visit.number),
            nodes: lost.collect(),
            memory_bytes: cap.map(|(cap, added)| cap.saturating_sub(added)),
            name,
        }
    }

    /// Jobs fill whatever room there is, so the limit comes down only as they give that back.
    pub(crate) fn pool(&self) -> Option<Pool> {
        let (pool, before) =
            (self.settled_pool()?, self.output.host.pool.and_then(|it| it.memory_bytes));
        let pooled = || {
            self.with_processes().filter(|it| it.grant.ticket.is_pooled()).map(|it| it.run.reading)
        };
        let used = pooled()
            .any(|it| it.in_jobs > 0)
            .then(|| with_margin(pooled().map(|it| it.resident).sum()));
        let least = used.map_or(0, |used| used.min(before.unwrap_or(used)));
        let pool = Pool { memory_bytes: pool.memory_bytes.map(|bytes| bytes.max(least)), ..pool };
        let limit = self.capped(pool).filter(|_| self.scheduler.plan().has_tripwire);
        Some(Pool { tripwire_bytes: limit.map(tripwire), ..pool })
    }

    /// The pool gets what the guarantees leave, so an undeclared build can take from none of them.
    pub(crate) fn settled_pool(&self) -> Option<Pool> {
        let mut offered = self.scheduler.capacity().stated(MEM);
        let (mut guaranteed, mut estimated, mut weight): (u64, u64, u64) = (0, 0, 0);
        for Admitted { build, run, grant, .. } in self.all_admitted() {
            let promised = run.terms.memory_offered.unwrap_or(0);
            offered = offered.filter(|_| !run.is_only_observed()).map(|it| it.max(promised));
            if let Some(cap) = grant.cap(MEM) {
                guaranteed = guaranteed.saturating_add(cap);
            } else if build.origin.process.is_some() {
                estimated += grant.held.get(MEM);
                weight += self.cpu_weight(run, grant.holding.cores.len());
            }
        }
        let memory_bytes = offered.map(|bytes| bytes.saturating_sub(guaranteed).max(estimated));
        (weight > 0).then_some(Pool { memory_bytes, tripwire_bytes: None, cpu_weight: weight })
    }

    fn copies_of_daemon_limits(&self) -> HostTarget {
        let mut target = HostTarget::default();
        let (mut in_pool, mut in_copy) = (0usize, BTreeMap::<&[PathBuf], usize>::new());
        for Admitted { build, run, grant, .. } in self.with_processes() {
            let Some(at @ (Location::Own | Location::Pool)) = build.location() else { continue };
            in_pool += usize::from(at == Location::Pool);
            let cgroups = &build.origin.daemon_limits.cgroups;
            for copied in (1..=cgroups.len()).map(|depth| &cgroups[..depth]) {
                let tenants = target.copies.entry((at, copied.to_vec())).or_default();
                tenants.memory_bytes = tenants.memory_bytes.saturating_add(grant.held.get(MEM));
                tenants.cpu_weight += self.cpu_weight(run, grant.holding.cores.len());
                *in_copy.entry(copied).or_default() += usize::from(at == Location::Pool);
            }
        }
        for ((at, copied), tenants) in &mut target.copies {
            tenants.are_whole_pool =
                *at == Location::Pool && in_copy.get(&**copied) == Some(&in_pool);
        }
        target
    }

    fn sampling(&self) -> Sampling {
        let plan = self.scheduler.plan();
        let has_pool = self.with_processes().any(|it| it.grant.ticket.is_pooled());
        let for_jobs = (!self.jobs.all.is_empty()).then_some(self.jobs.look_again);
        Sampling {
            pause: has_pool.then_some(plan.look_again),
            pool_bytes: (has_pool && !plan.is_squeezed).then_some(plan.pool_bytes),
            sample_pause: for_jobs.into_iter().chain(self.disk_pause).min(),
            could_fill_disk: self.could_fill_disk,
            seeks_other_users: self.has_yielding_pause(),
            expects_tiny_jobs: self.expects_tiny_jobs(),
            is_room_awaited: self.scheduler.is_anyone_waiting() || !plan.frozen.is_empty(),
        }
    }

    /// A declared core outweighs a hundred builds that declare none, which makes it a guarantee and
    /// still lets them use it while it is idle. So users' weights are scaled to stay below that.
    fn cpu_weight(&self, run: &Run, own_cores: usize) -> u64 {
        let unit = u64::from(MAX_WEIGHT / self.host.config.allowances.heaviest());
        (1000 * own_cores as u64).min(10_000).max(unit * run.ticket.turn.weight())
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

fn grant_file(admitted: Admitted<'_>, access: &Access, left: &BTreeSet<String>) -> GrantFile {
    let Admitted { id, build, run, grant } = admitted;
    let mut devices: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
    for node in &access.nodes {
        devices.entry(node.feature.clone()).or_default().push(node.path.clone());
    }
    GrantFile {
        version: FORMAT,
        id,
        name: build.origin.name.clone(),
        needs: grant.ticket.asked_for().words(),
        held: grant.held.clone().of_features(),
        groups: grant.holding.groups.difference(left).cloned().collect(),
        devices,
        environment: access.environment.clone(),
        observed: run.is_only_observed(),
    }
}
