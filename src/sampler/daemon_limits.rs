//! Reading the limits that an operator has set on a build's daemon.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use governor::feature::{CPU, MEM};
use governor::text::label;
use governor::{DaemonLimits, ProcessIdentity, Record};

use crate::cgroup::{Cgroup, Imposed, Tree};
use crate::host::{self, Process};

/// How long one reading serves a worker's other sandboxes. The worker is blocked while it is taken.
const FRESH: Duration = Duration::from_secs(1);

/// The latest readings and their times, by worker and by whether the sandbox has the network. Each
/// client has a worker of its own, so a command that follows a change of limits always sees it.
#[derive(Default)]
pub struct Reader(BTreeMap<(ProcessIdentity, bool), (Duration, DaemonLimits)>);

impl Reader {
    pub fn of_sandbox(&mut self, sandbox: &Process, tree: &Tree) -> io::Result<DaemonLimits> {
        let (worker, now) = (sandbox.parent()?, host::now());
        let key @ (_, is_online) = (worker.identity()?, sandbox.shares_network_with(&worker));
        self.0.retain(|_, (read_at, _)| now < *read_at + FRESH);
        if let Some((_, limits)) = self.0.get(&key) {
            return Ok(limits.clone());
        }
        let limits = around(&worker, &Cgroup::of_process(worker.pid())?, tree, is_online)?;
        self.0.insert(key, (now, limits.clone()));
        Ok(limits)
    }
}

/// The limits of the service that a command comes from, such as distccd, as far as they can be
/// copied. Those of a login session are not copied: a user who may acquire may use the whole offer.
pub fn of_command(command: &Process, tree: &Tree) -> io::Result<DaemonLimits> {
    let cgroup = Cgroup::of_process(command.pid())?;
    if !host::is_root() || cgroup.is_a_users() {
        return Ok(DaemonLimits::default());
    }
    Ok(DaemonLimits { obstacle: None, ..around(command, &cgroup, tree, true)? })
}

/// The name and size of a limit on memory that the build has run into.
pub fn reached_by(record: &Record, tree: &Tree) -> Option<(String, u64)> {
    let (cgroups, location) = (&record.origin.daemon_limits.cgroups, record.location()?);
    cgroups.iter().enumerate().find_map(|(depth, name)| {
        let limit = tree.root.imposed_on(name).memory()?;
        let is_reached = tree.copy(location, &cgroups[..=depth]).came_near_its_memory_limit();
        is_reached.then(|| (name_of(name), limit))
    })
}

fn around(
    process: &Process,
    at: &Cgroup,
    tree: &Tree,
    is_online: bool,
) -> io::Result<DaemonLimits> {
    let (imposed, own_cores) = (at.limits_lost_in(&tree.root), host::cores()?);
    let mut cores: Vec<u32> = process.cores()?;
    cores.retain(|core| own_cores.contains(core));
    let is_pinned = cores.len() < own_cores.len();
    let cannot_pin = is_pinned && (cores.is_empty() || !tree.root.has("cpuset"));
    let is_filtered = is_online && host::firewall_knows_cgroups();
    let obstacle = (imposed.iter().find_map(Imposed::obstacle))
        .or(cannot_pin.then(|| "its daemon's CPU set cannot be carried over".to_owned()))
        .or(is_filtered.then(|| DaemonLimits::FIREWALL.to_owned()));
    let restricts = imposed.iter().any(|it| it.restricts(is_online));
    let amounts = imposed.iter().map(|imposed| {
        let stated = [(MEM, imposed.unthrottled_memory()), (CPU, imposed.cores())];
        let amounts = stated.into_iter().filter_map(|(name, most)| Some((name, most?)));
        (name_of(&imposed.name), amounts.collect())
    });
    Ok(DaemonLimits {
        cgroups: imposed.iter().map(|it| it.name.clone()).collect(),
        cores: if is_pinned { cores } else { Vec::new() },
        is_restricted: is_pinned || obstacle.is_some() || restricts,
        obstacle,
        amounts: amounts.collect(),
        most_tasks: imposed.iter().filter_map(Imposed::tasks).min(),
    })
}

fn name_of(cgroup: &Path) -> String {
    label(cgroup.to_string_lossy().trim_start_matches('/'))
}
