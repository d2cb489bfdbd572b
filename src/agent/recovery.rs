//! Taking over from an earlier agent, and replacing a gate that has died.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use governor::scheduler::{Id, Scheduler};
use tracing::{info, warn};

use super::site::Site;
use super::{Agent, Source};
use crate::gate::Report;
use crate::host::Process;
use crate::sandbox::Log;

impl Agent {
    pub(super) fn join_gate(&mut self) -> Result<()> {
        self.site.gate.configure(&self.site.tree, self.settings.config.when_stopped);
        let (handle, speaker) = (self.handle.clone(), self.site.gate.pid());
        let relay = move |report| {
            handle.post(move |agent| match report {
                // The numbers in an earlier gate's reports mean something else to this one.
                _ if agent.site.gate.pid() != speaker => {}
                Some(report) => agent.hear(report),
                None => agent.gate_lost = true,
            });
        };
        self.site.gate.listen(relay).context("cannot listen to the gate")
    }

    pub(super) async fn replace_gate(&mut self) -> Result<()> {
        warn!("the gate has died; starting another");
        self.site.gate.stop();
        self.site = Site::establish(&self.settings, &mut self.store).await?;
        self.pool_limits = Default::default();
        self.join_gate()?;
        for id in self.ids_where(|agent, id| agent.scheduler.grant(id).is_some()) {
            self.forget_dead_gate(id);
            self.confine_or_kill(id);
            // Whoever waited to enter a group has been told that the gate is gone.
            let wishes = self.scheduler.waits_for_groups(id).map(|(group, _)| group.to_owned());
            for group in wishes.collect::<Vec<String>>() {
                self.hear(Report::Left { id, group });
            }
        }
        self.store.update_host(|host| host.remounting = false);
        self.refresh_offer();
        Ok(())
    }

    fn forget_dead_gate(&mut self, id: Id) {
        self.builds.entry(id).and_modify(|build| {
            build.proxy_handles.clear();
            build.jobs = None;
        });
        self.unmount_dead_gate(id);
    }

    /// Everything that was granted is booked before anything that waits is looked at.
    pub(super) fn recover(&mut self) {
        self.probe_devices();
        self.scheduler = Scheduler::new(self.capacity());
        for record in self.store.records() {
            if let (Some(request), Some(holding)) = (&record.request, &record.holding) {
                self.scheduler.restore(record.id, request.clone(), holding.clone());
            }
            let process = record.process.and_then(Process::find);
            let log = process
                .as_ref()
                .zip(record.log)
                .and_then(|(process, identity)| Log::find(process, identity));
            self.track(record, process).log = log;
        }
        self.site.tree.lift_relief();
        self.remove_strays();
        self.site.tree.remove_empty_copies();
        self.store.remove_orphans();
        if !self.builds.is_empty() {
            info!("taking over {} builds from the last agent", self.builds.len());
        }
        self.ids_where(|agent, id| agent.scheduler.grant(id).is_some())
            .into_iter()
            .for_each(|id| self.resume_granted(id));
        self.store.update_host(|host| host.remounting = false);
        self.reread_daemon_limits();
        // In the order of the line, since each may be admitted as it joins.
        let waiting = self.builds.values().filter(|build| !build.is_granted()).map(|build| {
            (build.record.request.as_ref().map_or(i64::MAX, |it| it.turn.rank), build.record.id)
        });
        waiting
            .collect::<BTreeSet<(i64, Id)>>()
            .into_iter()
            .for_each(|(_, id)| self.resume_waiting(id));
        self.refresh_offer();
    }

    fn resume_granted(&mut self, id: Id) {
        let Some(record) = self.builds.get(&id).map(|build| &build.record) else { return };
        if record.source == Source::Client && record.process.is_none() && !self.resume_lease(id) {
            return self.end(id);
        }
        self.check(id);
        if self.store.host().remounting {
            self.unmount_dead_gate(id);
        }
        self.confine_or_kill(id);
        self.subscribers.touch(id);
    }

    fn resume_waiting(&mut self, id: Id) {
        self.check(id);
        let Some(build) = self.builds.get(&id) else { return };
        let (cgroup, has_request) =
            (build.cgroup(&self.site.tree).unwrap_or_default(), build.record.request.is_some());
        if build.record.source == Source::Client && !self.resume_lease(id) {
            return self.end(id);
        }
        let sandbox = self.builds.get(&id).and_then(|build| build.process.clone());
        let sandbox = sandbox.filter(|process| cgroup.is_usable() && process.is_alive());
        // After a long absence, the caretaker may have let it run in its daemon's cgroup.
        let outcome: Result<()> = if has_request {
            cgroup
                .freeze()
                .and_then(|()| sandbox.map_or(Ok(()), |it| cgroup.attach_family(&it)))
                .and_then(|()| cgroup.freeze())
                .and_then(|()| self.watch(id, &cgroup))
                .map(|()| self.submit(id, None))
                .map_err(Into::into)
        } else {
            self.trace(id)
        };
        if let Err(error) = outcome {
            self.condemn(
                id,
                format!("killed, because it could not be taken over after a restart: {error:#}"),
            );
        }
    }

    /// Cgroups whose record is lost. What still runs in one is left to finish.
    fn remove_strays(&mut self) {
        let strays = self
            .site
            .tree
            .build_cgroups()
            .into_iter()
            .filter(|(id, _)| !self.builds.contains_key(id));
        for (id, cgroup) in strays.filter(|(_, cgroup)| cgroup.remove().is_err()) {
            warn!("build {id} has no record; it runs on uncounted");
            let _ = cgroup.thaw();
            self.leftovers.push(cgroup);
        }
    }

    fn ids_where(&self, wanted: impl Fn(&Agent, Id) -> bool) -> Vec<Id> {
        self.builds.keys().copied().filter(|id| wanted(self, *id)).collect()
    }
}
