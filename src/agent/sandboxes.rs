//! Catching a sandbox: from its ring of the doorbell to its place in line.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use governor::config::WhenStopped;
use governor::feature::{FeatureError, Needs};
use governor::scheduler::Id;
use tracing::warn;

use super::build::Record;
use super::daemon_limits::DaemonLimits;
use super::learning::Petition;
use super::{Agent, Source};
use crate::cgroup::{Cgroup, Place, Tree};
use crate::history::{Key, package_of};
use crate::host::{self, Process};
use crate::sandbox::{self, Arrival, Daemon, Declaration, Log, Move, Requester};

/// The part of a `uid-range` build's cgroup that is its own. The limits are on the level above.
const DELEGATED: &str = "delegated";

/// Nothing for a sandbox that has to be left as it is.
pub(super) fn record_of(
    id: Id,
    arrival: Arrival,
    process: &Process,
    tree: &Tree,
) -> io::Result<Option<Record>> {
    let cgroup_owner = arrival.cgroup_owner.filter(|_| tree.root().has_unified());
    let daemon_limits = DaemonLimits::of_sandbox(process, tree)?;
    // A `uid-range` build cannot move later: its cgroup becomes the root of its cgroup namespace.
    let place = if cgroup_owner.is_some() { Place::Own } else { Place::Lobby };
    if place == Place::Own {
        if let Some(obstacle) = &daemon_limits.obstacle {
            warn!("{} is not governed: it is a `uid-range` build, and {obstacle}", arrival.name);
            return Ok(None);
        }
        tree.make_copies(place, &daemon_limits.cgroups)?;
    }
    Ok(Some(Record {
        process: Some(process.identity()?),
        place: Some(place),
        daemon_limits,
        cgroup_owner,
        ..Record::new(id, arrival.name, Source::Nix, arrival.daemon_uid)
    }))
}

/// Returns the cgroup in which the sandbox will be frozen when `done` is called.
pub(super) fn hold_at_exec(
    record: &Record,
    process: Arc<Process>,
    tree: &Tree,
    done: impl FnOnce(io::Result<()>) + Send + 'static,
) -> Result<Cgroup> {
    let cgroup = record.cgroup(tree).context("there is no cgroup to hold it in")?;
    cgroup.create()?;
    let (home, when) = match record.cgroup_owner {
        Some((uid, gid)) => {
            let home = cgroup.child(DELEGATED);
            home.create()?;
            cgroup.limit_nesting()?;
            home.delegate_to(uid, gid)?;
            (home, Move::BeforeSetUp)
        }
        None if record.daemon_limits.is_restricted => (cgroup.clone(), Move::AtExec),
        None => (cgroup.clone(), Move::DuringSetUp),
    };
    sandbox::freeze_at_exec(process, home, cgroup.clone(), when, done)
        .context("cannot trace it")?;
    Ok(cgroup)
}

impl Agent {
    pub(super) fn answer_doorbell(&mut self, ring: u64, pid: u32) {
        let outcome = self.catch(pid);
        if let Err(error) = &outcome {
            warn!("cannot catch the sandbox with process {pid}: {error:#}");
        }
        self.site.gate.answer(
            ring,
            outcome.is_ok() || self.settings.config.when_stopped == WhenStopped::Open,
        );
    }

    fn catch(&mut self, pid: u32) -> Result<()> {
        let is_new = !self.is_tracked(pid) && self.site.tree.build_of(pid).is_none();
        let Some(process) = Process::open(pid).ok().filter(|_| is_new) else { return Ok(()) };
        let Some(arrival) = sandbox::examine(&process, || self.daemon_uids())? else {
            return Ok(());
        };

        let id = self.store.next_id();
        let Some(record) = record_of(id, arrival, &process, &self.site.tree)? else {
            return Ok(());
        };
        self.store.save(&record);
        self.track(record, Some(process));
        self.trace(id).inspect_err(|_| self.end(id))
    }

    /// The users besides root whose sandboxes are believed.
    pub(super) fn daemon_uids(&self) -> Vec<u32> {
        host::uids_of(self.settings.config.daemon_users.iter().chain(&self.settings.users.daemons))
    }

    /// Also for a sandbox that an earlier agent had begun to trace.
    pub(super) fn trace(&mut self, id: Id) -> Result<()> {
        let Some(build) = self.builds.get(&id) else { return Ok(()) };
        let process = build.process.clone().context("its process is gone")?;
        let handle = self.handle.clone();
        let done = move |outcome: io::Result<()>| {
            handle.post(move |agent| agent.builder_stopped(id, outcome))
        };
        let cgroup = hold_at_exec(&build.record, process, &self.site.tree, done)?;
        Ok(self.watch(id, &cgroup)?)
    }

    /// What the tracers hold would run on unchecked when they end with the agent.
    pub(super) fn freeze_arrivals(&self) {
        let arrivals = self.builds.values().filter(|build| build.record.request.is_none());
        arrivals
            .filter_map(|build| build.cgroup(&self.site.tree))
            .for_each(|cgroup| drop(cgroup.freeze()));
    }

    fn builder_stopped(&mut self, id: Id, outcome: io::Result<()>) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        let Some(process) = build.process.clone().filter(|process| process.is_alive()) else {
            return;
        };
        build.log = Log::open(&process)
            .inspect_err(|error| warn!("cannot write to the log of {}: {error}", build.record.name))
            .ok();
        build.record.log = build.log.as_ref().map(|log| log.identity);
        let placed = outcome.context("it could not be held").and_then(|()| {
            let requester = Requester::of(&process);
            self.read_request(id, &process, requester.uid)?;
            self.place_sandbox(id, &requester);
            Ok(())
        });
        match placed {
            Ok(()) => {}
            Err(_) if !process.is_alive() => {}
            Err(error) => self.condemn(id, format!("can never run here: {error:#}")),
        }
    }

    fn read_request(&mut self, id: Id, process: &Process, user: Option<u32>) -> Result<()> {
        let Some(build) = self.builds.get(&id) else { return Ok(()) };
        let declaration = Declaration::read(process)?;
        let source = if declaration.daemon == Daemon::Guix { Source::Guix } else { Source::Nix };
        let (name, package) = (&build.record.name, package_of(&build.record.name));
        let user = user.unwrap_or(build.record.uid);
        let (petition, needs) =
            self.petition_of_derivation(source, name, &declaration.lists, user)?;
        let request =
            self.obstacle_to(&needs).map_or_else(|| Ok(self.request_for(&petition, needs)), Err);
        let Some(build) = self.builds.get_mut(&id) else { return Ok(()) };
        (build.record.source, build.record.package) = (source, Some(package));
        let request = build.record.request.insert(request.map_err(anyhow::Error::msg)?);
        build.record.daemon_limits.add_to(request, &self.site.tree);
        Ok(())
    }

    /// With its needs after rules. A bare word that we do not know is the daemon's business.
    pub(super) fn petition_of_derivation(
        &self,
        source: Source,
        name: &str,
        lists: &[String],
        user: u32,
    ) -> Result<(Petition, Needs), FeatureError> {
        let (config, offer) = (&self.settings.config, &self.scheduler.offered().offer);
        let declared = Needs::parse_declared(lists, &config.groups, offer)?;
        let needs: Needs = (config.apply_rules(name, &declared).features())
            .filter(|feature| feature.amount.is_some() || offer.names(&feature.name))
            .collect();
        let key = Some(Key::new(source.name(), user, &package_of(name)));
        Ok((
            Petition { name: name.to_owned(), needs: declared, user, key, only_counts: false },
            needs,
        ))
    }
}
