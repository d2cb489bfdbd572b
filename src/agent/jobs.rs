//! Giving each running build its job slots, through its jobserver, its `jobs` file and its
//! build-control connections.

use std::io;
use std::sync::Weak;
use std::time::Duration;

use governor::feature::CPU;
use governor::scheduler::{Appetite, Grant, Id, share_slots};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use super::Agent;
use super::build::Build;
use crate::gate::JOBSERVER;
use crate::host;
use crate::jobserver::{Collector, Followers, Jobserver, Listener, Tokens, serve_build_control};

const AUDIT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Jobs {
    pub slots: u64,
    tokens: Jobserver,
    followers: Followers,
}

#[derive(Default)]
pub(super) struct JobControl {
    collector: Collector,
    last_audit: Duration,
    /// The task that listens on TCP, if one is configured.
    tcp: JoinSet<()>,
}

impl Build {
    /// The cores that are its own: what it declares, or what that has been set to.
    pub fn cores(&self, grant: &Grant) -> Option<u64> {
        grant.cap(CPU).map(|declared| self.core_limit().unwrap_or(declared))
    }

    /// What it has been set to, or else what its memory allows.
    pub fn core_limit(&self) -> Option<u64> {
        let for_memory = || self.record.request.as_ref()?.job_limit();
        self.record.overrides.in_force().stated(CPU).or_else(for_memory)
    }

    fn appetite(&mut self) -> Option<Appetite> {
        let limit = self.core_limit();
        let jobs = self.jobs.as_mut()?;
        let appetite =
            if jobs.followers.count() > 0 { Appetite::Hungry } else { jobs.tokens.appetite() };
        Some(
            limit
                .filter(|limit| appetite == Appetite::Hungry && jobs.slots >= *limit)
                .map_or(appetite, Appetite::Uses),
        )
    }
}

impl Agent {
    /// For a build whose directory has just been published.
    pub(super) fn open_jobserver(&mut self, id: Id) -> io::Result<()> {
        let Some(build) = self.builds.get_mut(&id).filter(|build| build.jobs.is_none()) else {
            return Ok(());
        };
        let (record, cgroup) = (&build.record, build.cgroup(&self.site.tree).unwrap_or_default());
        let path = self.site.gate.path_of(id).join(JOBSERVER);
        let issued = if record.fifos.is_empty() { record.tokens_issued } else { 0 };
        let tokens = Jobserver::open(&path, issued, &record.fifos, || cgroup.members())?;
        build.jobs = Some(Jobs { slots: 0, tokens, followers: Followers::default() });
        self.audit_tokens(id);
        // Its FIFO is empty, which would look like hunger before it has run at all.
        if let Some(jobs) = self
            .builds
            .get(&id)
            .and_then(|build| build.jobs.as_ref())
            .filter(|jobs| jobs.tokens.records().iter().all(|fifo| fifo.issued == 0))
        {
            jobs.tokens.set_slots(2);
        }
        Ok(())
    }

    pub(super) fn steer_jobs(&mut self) {
        let mut cores = self.scheduler.capacity().stated(CPU).unwrap_or(self.resources.cpu);
        let mut slots: Vec<(Id, u64)> = Vec::new();
        let mut elastic: Vec<(Id, Appetite)> = Vec::new();
        for (id, grant) in self.scheduler.grants() {
            let Some(build) = self.builds.get_mut(&id).filter(|build| !build.is_frozen()) else {
                continue;
            };
            match build.cores(grant) {
                Some(declared) => {
                    cores = cores.saturating_sub(declared);
                    slots.push((id, declared));
                }
                None if build.is_only_observed() => slots.push((id, self.resources.cpu)),
                None => elastic.extend(build.appetite().map(|appetite| (id, appetite))),
            }
        }
        cores -= (cores as f64 * self.scheduler.plan().withheld).round().min(cores as f64) as u64;
        let appetites: Vec<Appetite> = elastic.iter().map(|(_, appetite)| *appetite).collect();
        slots.extend(elastic.iter().map(|(id, _)| *id).zip(share_slots(cores, &appetites)));
        let owing = slots
            .into_iter()
            .filter_map(|(id, slots)| self.give_slots(id, slots))
            .flatten()
            .collect();
        self.job_control.collector.collect_from(owing, &self.resources.cores);
    }

    /// Returns those of its FIFOs whose tokens are still to come back.
    fn give_slots(&mut self, id: Id, slots: u64) -> Option<Vec<Weak<Tokens>>> {
        let build = self.builds.get_mut(&id)?;
        let slots = slots.min(build.core_limit().unwrap_or(slots));
        let jobs = build.jobs.as_mut()?;
        jobs.tokens.set_slots(slots);
        jobs.followers.divide(slots);
        if std::mem::replace(&mut jobs.slots, slots) != slots {
            self.site.gate.show_jobs(id, slots);
            self.subscribers.touch(id);
        }
        let fifos = jobs.tokens.records();
        if fifos != build.record.fifos {
            build.record.tokens_issued = fifos.last().map_or(0, |current| current.issued);
            build.record.fifos = fifos;
            self.store.save(&build.record);
        }
        Some(jobs.tokens.debtors().collect())
    }

    pub(super) fn audit_jobservers(&mut self) {
        if host::now() >= self.job_control.last_audit + AUDIT_INTERVAL {
            self.job_control.last_audit = host::now();
            self.scheduler.grants().for_each(|(id, _)| self.audit_tokens(id));
        }
    }

    fn audit_tokens(&self, id: Id) {
        let Some(build) = self.builds.get(&id) else { return };
        let (Some(jobs), Some(first)) = (&build.jobs, build.record.process) else { return };
        let members = || build.cgroup(&self.site.tree).map(|cgroup| cgroup.members());
        jobs.tokens.audit(members, first.pid);
    }

    pub(super) fn listen_for_build_control(&mut self) -> io::Result<()> {
        let socket = self.settings.paths.build_control();
        host::make_directory(&self.settings.paths.control_directory(), 0o755)?;
        tokio::spawn(self.build_control(Listener::Unix(host::listen_for_anyone(&socket)?)));
        self.listen_for_build_control_on_tcp();
        Ok(())
    }

    pub(super) fn listen_for_build_control_on_tcp(&mut self) {
        let mut earlier = std::mem::take(&mut self.job_control.tcp);
        let Some(address) = self.settings.config.build_control_listen else { return };
        let handle = self.handle.clone();
        self.job_control.tcp.spawn(async move {
            earlier.shutdown().await;
            match tokio::net::TcpListener::bind(address).await {
                Ok(listener) => {
                    let Some(serving) = handle.ask(|agent| agent.build_control(Listener::Tcp(listener))).await else { return };
                    serving.await;
                }
                Err(error) => warn!("cannot listen for build control on {address}; correct `build_control_listen`: {error}"),
            }
        });
    }

    fn build_control(&self, listener: Listener) -> impl Future<Output = ()> + use<> {
        let (joining, leaving) = (self.handle.clone(), self.handle.clone());
        let join = move |token: String| {
            let handle = joining.clone();
            async move { handle.ask(move |agent| agent.join_build_control(&token)).await? }
        };
        serve_build_control(listener, join, move || leaving.post(Agent::steer_jobs))
    }

    fn join_build_control(&mut self, token: &str) -> Option<watch::Receiver<u64>> {
        let build = self.builds.values_mut().find(|build| build.record.has_token(token))?;
        let is_frozen = build.is_frozen();
        let jobs = build.jobs.as_mut()?;
        let counts = jobs.followers.add()?;
        if is_frozen {
            jobs.followers.divide(jobs.slots);
        }
        self.steer_jobs();
        Some(counts)
    }
}
