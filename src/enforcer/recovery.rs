//! Taking over from an earlier agent, replacing a gate that has died, and leaving it all to the next.

use std::sync::Arc;

use anyhow::{Context, Result};
use governor::{Goal, Host, Id, Input, Origin, Record, Source};
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::site::nix_settings::withdraw_job_slots;
use super::{Build, Enforcer};
use crate::cgroup::Cgroup;
use crate::freezer;
use crate::host::Process;
use crate::message::Message;
use crate::sampler::Task;
use crate::sandbox::{Log, derivation_of, is_first_of_its_namespace, origin_of};
use crate::state::{Fittings, Mode};

impl Enforcer {
    /// Finds the stored builds again, and repairs none. The governor then sends a target for each,
    /// as for any other build.
    pub(super) fn take_over(&mut self, host: Host, records: Vec<(Record, Fittings)>) -> Result<()> {
        let site = &mut self.site;
        self.threads.to_sampler(Task::Use(site.tree.clone(), host.clone().into()));
        freezer::lift_relief(&site.tree);
        site.store.remove_orphans();
        if !records.is_empty() {
            info!("taking over {} builds from the last agent", records.len());
        }
        for (record, fittings) in records {
            let mut build = Build::new(record.clone(), None, self.threads.clone());
            // The first process may have redirected its output, so the others are searched for the
            // log too.
            let others = build.cgroup(site).members().into_iter().flat_map(Process::open);
            let mut processes = build.process.iter().cloned().chain(others.map(Arc::new));
            let log = fittings.log.and_then(|log| processes.find_map(|it| Log::find(&it, log)));
            build.log = record.ticket.is_some().then_some(log);
            build.find_beginning(&site.store);
            build.done.denied.take_if(|_| record.holding.is_some());
            (build.fittings, build.saved) = (fittings.clone(), Some((record, fittings)));
            if build.record.origin.source == Source::Client {
                build.resume_lease(&site.store.lease_path(build.id()));
            }
            if site.store.host().remounting {
                build.unmount_dead_gate(site);
                build.save(&mut site.store);
            }
            // An agent may have died between recording an admission and making its cgroup.
            let cgroup = build.cgroup(site);
            let _ = cgroup.create();
            // After a long absence, the caretaker may have let it run in its daemon's cgroup.
            let waits = build.record.ticket.is_some() && build.record.holding.is_none();
            if let Some(sandbox) = build.live_process().filter(|_| waits && cgroup.is_usable()) {
                let taken = freezer::take_back(&sandbox, &cgroup, &cgroup);
                let failure = "it could not be taken over after a restart";
                build.report_failure(site, taken.context(failure));
            }
            build.have_followed();
            self.builds.insert(build.id(), build);
        }
        site.store.update_host(|host| host.remounting = false);
        self.configure(host);
        for (id, cgroup) in self.site.tree.build_cgroups() {
            if !self.builds.contains_key(&id) && cgroup.remove().is_err() {
                self.take_over_stray(id, cgroup);
            }
        }
        self.site.tree.remove_empty_copies();
        self.listen_to_gate()?;
        self.listen_for_build_control().context("cannot listen for build control")?;
        self.threads.to_sampler(Task::AfterSample(Message::Marker(oneshot::channel().0)));
        Ok(())
    }

    /// For a build's cgroup that has no record. A sandbox that could not be recorded has not been
    /// started, so it is caught again.
    fn take_over_stray(&mut self, id: Id, cgroup: Cgroup) {
        self.site.store.ids.skip_past(id);
        let mut in_lobby = self.site.tree.lobby_of(id).members().into_iter();
        let sandbox = in_lobby.find(|pid| is_first_of_its_namespace(*pid));
        let mut catch_again = |process: Process| {
            let name = derivation_of(&process)?.unwrap_or_else(|| "unnamed".to_owned());
            let daemon_limits = self.daemon_limits.of_sandbox(&process, &self.site.tree)?;
            self.welcome(Origin { id, daemon_limits, ..origin_of(&process, name)? }, process)
        };
        if sandbox.is_none_or(|pid| Process::open(pid).and_then(&mut catch_again).is_err()) {
            warn!("build {id} has no record; it runs on uncounted");
            let _ = freezer::let_go(&cgroup);
            self.chores.forget(id, vec![cgroup]);
        }
    }

    pub(super) async fn replace_gate(&mut self) -> Result<()> {
        warn!("the gate has died; starting another");
        self.site.replace_gate(&self.host.config).await?;
        self.threads.tell_after_sample(Input::GateReplaced);
        self.configure(Host::clone(&self.host));
        self.listen_to_gate()?;
        self.rewrite_pool();
        let mut running: Vec<Id> = Vec::new();
        for (id, build) in &mut self.builds {
            let Goal::Run(wanted) = &mut build.goal else { continue };
            wanted.entrances.clear();
            (build.shown, build.jobs) = (Default::default(), None);
            build.unmount_dead_gate(&mut self.site);
            running.push(*id);
        }
        running.into_iter().for_each(|id| self.repair(id));
        self.site.store.update_host(|host| host.remounting = false);
        Ok(())
    }

    /// A standing agent leaves its builds to the next one. A private agent takes them with it.
    pub(super) async fn stop(mut self) -> Result<()> {
        if self.site.mode == Mode::Standing {
            let arriving = self.builds.values().filter(|build| build.goal == Goal::Catch);
            arriving.for_each(|build| freezer::freeze_for_next_agent(&build.cgroup(&self.site)));
            withdraw_job_slots(&self.site.paths);
            return Ok(());
        }
        std::mem::take(&mut self.builds).values().for_each(|build| build.kill(&self.site));
        self.site.dismantle().await
    }
}
