//! Holding a daemon's builds to the limits that the operator set on that daemon.
//!
//! The builds of the pool and those outside it have a copy of the limits each, and the two divide
//! them. A build whose daemon has a limit that cannot be copied goes back to the daemon's cgroup.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use governor::feature::{Amounts, CPU, MEM, spell_rounded};
use governor::scheduler::{Event, Id, Request};
use governor::text::label;
use serde::{Deserialize, Serialize};

use super::Agent;
use crate::cgroup::{Cgroup, Imposed, Place, Remainder, Tree, cpu_weight};
use crate::host::{self, Process};

/// The operator may change a limit while builds run.
const REREAD: Duration = Duration::from_secs(5);
const FIREWALL_OBSTACLE: &str = "the firewall may have rules for its daemon's cgroup";

/// What binds a build's daemon.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct DaemonLimits {
    /// The cgroups around it that have limits, outermost first.
    pub cgroups: Vec<PathBuf>,
    /// Empty if it may run on all of ours.
    pub cores: Vec<u32>,
    /// Whether anything binds it but what systemd gives to every service.
    pub is_restricted: bool,
    /// Why the build must stay in the daemon's cgroup.
    pub obstacle: Option<String>,
}

/// Where a copy is, and the cgroups that it and those around it are copies of.
type CopyName = (Place, Vec<PathBuf>);

/// What the builds in a copy have together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Tenants {
    count: usize,
    memory: u64,
    weight: u64,
}

#[derive(Debug, Default)]
pub(super) struct Copies {
    tenants: BTreeMap<CopyName, Tenants>,
    builds_in_pool: usize,
    next_reading: Duration,
    failures: BTreeMap<CopyName, String>,
    /// What the limits leave to the pool, while all of its builds are under them.
    pub pool_memory: Option<u64>,
}

impl DaemonLimits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn of_sandbox(sandbox: &Process, tree: &Tree) -> io::Result<Self> {
        let worker = sandbox.parent()?;
        let has_network = sandbox.shares_network_with(&worker);
        Self::around(&worker, &Cgroup::of_process(worker.pid())?, tree, has_network)
    }

    /// Those of a service such as distccd, as far as they can be copied. A session's limits give way
    /// to the offer, which is what a user is let acquire for.
    pub fn of_command(command: &Process, tree: &Tree) -> io::Result<Self> {
        let cgroup = Cgroup::of_process(command.pid())?;
        if !host::is_root() || cgroup.is_a_users() {
            return Ok(Self::default());
        }
        Ok(Self { obstacle: None, ..Self::around(command, &cgroup, tree, true)? })
    }

    fn around(
        process: &Process,
        cgroup: &Cgroup,
        tree: &Tree,
        has_network: bool,
    ) -> io::Result<Self> {
        let (destination, own_cores) = (tree.root(), host::cores()?);
        let imposed = cgroup.limits_lost_in(destination);
        let mut cores: Vec<u32> = process.cores()?;
        cores.retain(|core| own_cores.contains(core));
        let is_pinned = cores.len() < own_cores.len();
        let cannot_pin = is_pinned && (cores.is_empty() || !destination.has("cpuset"));
        let is_filtered = has_network && host::firewall_knows_cgroups();
        let obstacle = (imposed.iter().find_map(Imposed::obstacle))
            .or(cannot_pin.then(|| "its daemon's CPU set cannot be carried over".to_owned()))
            .or(is_filtered.then(|| FIREWALL_OBSTACLE.to_owned()));
        let cgroups: Vec<PathBuf> = imposed.iter().map(|it| it.name.clone()).collect();
        let is_restricted =
            is_pinned || obstacle.is_some() || imposed.iter().any(|it| it.restricts(has_network));
        Ok(Self {
            cgroups,
            cores: if is_pinned { cores } else { Vec::new() },
            is_restricted,
            obstacle,
        })
    }

    /// What its `cgroups` have now.
    pub fn imposed<'a>(&'a self, tree: &'a Tree) -> impl Iterator<Item = Imposed> {
        self.cgroups.iter().map(|name| tree.root().imposed_on(name))
    }

    /// Tells the scheduler, unless the build is only observed.
    pub fn add_to(&self, request: &mut Request, tree: &Tree) {
        if request.waived.is_none() {
            (request.shared_limits, request.cores) = (self.to_share(tree), self.cores.clone());
        }
    }

    fn to_share(&self, tree: &Tree) -> BTreeMap<String, Amounts> {
        let of_cgroup = |imposed: Imposed| {
            let stated = [(MEM, imposed.unthrottled_memory()), (CPU, imposed.cores())];
            let amounts = stated.into_iter().filter_map(|(name, most)| Some((name, most?)));
            (name_of(&imposed), amounts.collect::<Amounts>())
        };
        let mut limits: BTreeMap<String, Amounts> = self.imposed(tree).map(of_cgroup).collect();
        if !self.cores.is_empty() {
            let name = format!("cores {}", governor::text::join(&self.cores, ","));
            limits.insert(name, Amounts::from_iter([(CPU, self.cores.len() as u64)]));
        }
        // Nothing tells what such a build uses, so they run one at a time. Downloads are small.
        if self.obstacle.as_ref().is_some_and(|obstacle| obstacle != FIREWALL_OBSTACLE) {
            limits.insert("its daemon's cgroup".to_owned(), Amounts::from_iter([(CPU, 0)]));
        }
        limits
    }
}

fn name_of(imposed: &Imposed) -> String {
    label(imposed.name.to_string_lossy().trim_start_matches('/'))
}

/// Lets a sandbox that is frozen in `lobby` run where its daemon does.
pub(super) fn return_to_daemon(sandbox: &Process, lobby: &Cgroup) -> io::Result<()> {
    if !lobby.is_populated() {
        return Ok(());
    }
    match sandbox.parent()?.pid() {
        1 => Err(io::Error::other("its daemon has gone")),
        worker => lobby.release_into(&Cgroup::of_process(worker)?),
    }
}

impl Agent {
    /// So that a build which has waited is admitted by the limits that will bind it.
    pub(super) fn follow_daemon_limits(&mut self) {
        if host::now() < self.next_reading_of_daemons {
            return;
        }
        for id in self.reread_daemon_limits() {
            let waiting = self.builds.get(&id).filter(|it| !it.is_granted() && it.fate.is_none());
            if let Some(request) = waiting.and_then(|build| build.record.request.clone()) {
                self.feed(Event::Submitted { id, request });
            }
        }
    }

    /// For the sandboxes in the lobby. Returns those whose requests have changed.
    pub(super) fn reread_daemon_limits(&mut self) -> Vec<Id> {
        self.next_reading_of_daemons = host::now() + REREAD;
        let (tree, mut changed) = (&self.site.tree, Vec::<Id>::new());
        // By worker, and by whether the sandbox has the network.
        let mut read: BTreeMap<(u32, bool), Option<DaemonLimits>> = BTreeMap::new();
        for build in self.builds.values_mut().filter(|it| it.record.place == Some(Place::Lobby)) {
            let (Some(sandbox), Some(request)) = (&build.process, &mut build.record.request) else {
                continue;
            };
            let Ok(worker) = sandbox.parent() else { continue };
            let known = read.entry((worker.pid(), sandbox.shares_network_with(&worker)));
            if let Some(limits) =
                known.or_insert_with(|| DaemonLimits::of_sandbox(sandbox, tree).ok())
            {
                let before = request.clone();
                limits.add_to(request, tree);
                changed.extend((*request != before).then_some(build.record.id));
                build.record.daemon_limits = limits.clone();
            }
        }
        changed
    }

    /// For a build that is about to go to its place.
    pub(super) fn carry_limits_over(&mut self, id: Id) -> io::Result<()> {
        let Some(record) = self.builds.get(&id).map(|build| &build.record) else { return Ok(()) };
        let (Some(place), cgroups) = (record.place, record.daemon_limits.cgroups.clone()) else {
            return Ok(());
        };
        if cgroups.is_empty() || place == Place::Daemon {
            return Ok(());
        }
        self.site.tree.make_copies(place, &cgroups)?;
        self.copies.next_reading = Duration::ZERO;
        self.limit_copies();
        let mut failures = self.copies.failures.iter();
        let own = failures.find(|((at, copied), _)| *at == place && cgroups.starts_with(copied));
        own.map_or(Ok(()), |(_, failure)| Err(io::Error::other(failure.clone())))
    }

    pub(super) fn limit_copies(&mut self) {
        let (tenants, builds_in_pool) = self.tenants();
        let is_same =
            tenants == self.copies.tenants && builds_in_pool == self.copies.builds_in_pool;
        if is_same && host::now() < self.copies.next_reading {
            return;
        }
        let mut copies = Copies { next_reading: host::now() + REREAD, ..Copies::default() };
        let tree = &self.site.tree;
        for (name @ (place, copied), own) in &tenants {
            let Some(original) = copied.last() else { continue };
            let is_pool = *place == Place::Pool;
            let other_place = if is_pool { Place::Own } else { Place::Pool };
            let others = tenants.get(&(other_place, copied.clone()));
            let remainder = others.map_or_else(Remainder::default, |others| Remainder {
                // As with the offer, the pool gets what the guarantees leave.
                memory_taken: if is_pool { others.memory } else { 0 },
                tasks_taken: tree.copy(other_place, copied).tasks_running(),
                has_half_the_rates: true,
            });
            let copy = tree.copy(*place, copied);
            let written = copy.copy_limits_of(original, remainder);
            if let Err(error) = written.and_then(|()| copy.set_cpu_weight(own.weight)) {
                copies.failures.insert(name.clone(), error.to_string());
            }
            if is_pool && own.count == builds_in_pool {
                let left = tree.root().imposed_on(original).memory();
                let left = left.map(|bytes| bytes.saturating_sub(remainder.memory_taken));
                copies.pool_memory = copies.pool_memory.into_iter().chain(left).min();
            }
        }
        self.copies = Copies { tenants, builds_in_pool, ..copies };
    }

    /// With the number of builds in the whole pool.
    fn tenants(&self) -> (BTreeMap<CopyName, Tenants>, usize) {
        let (mut tenants, mut builds_in_pool) = (BTreeMap::<CopyName, Tenants>::new(), 0usize);
        for (id, grant) in self.scheduler.grants() {
            let Some(record) = self.builds.get(&id).map(|build| &build.record) else { continue };
            let Some(place @ (Place::Own | Place::Pool)) = record.place else { continue };
            builds_in_pool += usize::from(place == Place::Pool);
            let cgroups = &record.daemon_limits.cgroups;
            for depth in 1..=cgroups.len() {
                let all = tenants.entry((place, cgroups[..depth].to_vec())).or_default();
                all.count += 1;
                all.memory = all.memory.saturating_add(grant.held.get(MEM));
                all.weight += cpu_weight(grant.holding.cores.len());
            }
        }
        (tenants, builds_in_pool)
    }

    /// Says which of its daemon's limits on memory a build has run into, if any.
    pub(super) fn daemon_limit_reached(&self, id: Id) -> Option<String> {
        let (record, tree) = (&self.builds.get(&id)?.record, &self.site.tree);
        let cgroups = &record.daemon_limits.cgroups;
        record.daemon_limits.imposed(tree).enumerate().find_map(|(depth, imposed)| {
            let (limit, copy) = (imposed.memory()?, tree.copy(record.place?, &cgroups[..=depth]));
            copy.came_near_its_memory_limit().then(|| {
                format!("the limit of mem:{} on {}", spell_rounded(MEM, limit), name_of(&imposed))
            })
        })
    }

    pub(super) fn unconfined_builds(&self) -> Option<String> {
        let mut records = self.builds.values().map(|build| &build.record);
        let record = records.find(|record| record.place == Some(Place::Daemon))?;
        let obstacle = record.daemon_limits.obstacle.as_ref()?;
        Some(format!("build {} is counted, not confined: {obstacle}", record.id))
    }
}
