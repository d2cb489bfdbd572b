//! Giving each running build its job slots, through its jobserver, its `jobs` file and its
//! build-control connections.

use std::io;
use std::net::SocketAddr;

use governor::News;
use governor::scheduler::Appetite;
use governor::text::is_same_secret;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

use super::{Build, Enforcer, Order, Site};
use crate::gate::{Gate, JOBSERVER};
use crate::host::{self, ask, sockets};
use crate::jobserver::{Followers, Jobserver, Listener, serve_build_control};
use crate::message::Threads;

pub(super) struct Jobs {
    slots: u64,
    /// What the governor was last told.
    appetite: Option<Appetite>,
    tokens: Jobserver,
    collecting: JoinSet<io::Result<()>>,
    followers: Followers,
}

impl Jobs {
    /// Makes the tokens and the followers' counts match `slots`.
    fn hand_out(&mut self) {
        self.tokens.set_slots(self.slots);
        self.collecting = self.tokens.collect();
        self.followers.divide(self.slots);
    }
}

impl Build {
    /// For a build whose directory has just been published.
    pub(super) fn open_jobserver(&mut self, site: &Site) -> io::Result<()> {
        if self.jobs.is_none() {
            let (path, cgroup) = (site.gate.path_of(self.id()).join(JOBSERVER), self.cgroup(site));
            let tokens = Jobserver::open(&path, &self.fittings.fifos, || cgroup.members())?;
            let (slots, appetite, collecting, followers) = Default::default();
            self.jobs = Some(Jobs { slots, appetite, tokens, collecting, followers });
            self.audit_tokens(site);
        }
        Ok(())
    }

    /// A count of 0 changes nothing.
    pub(super) fn give_job_slots(&mut self, gate: &mut Gate, slots: u64) {
        let changed = self.jobs.as_mut().filter(|jobs| slots > 0 && jobs.slots != slots);
        let Some(jobs) = changed else { return };
        jobs.slots = slots;
        jobs.hand_out();
        self.fittings.fifos = jobs.tokens.records();
        gate.show_jobs(self.record.origin.id, slots);
    }

    pub(super) fn audit_tokens(&self, site: &Site) {
        let (Some(jobs), Some(first)) = (&self.jobs, self.record.origin.process) else { return };
        let members = || Some(self.cgroup(site)).filter(|it| it.is_usable()).map(|it| it.members());
        jobs.tokens.audit(members, first.pid);
    }

    fn tend_jobserver(&mut self) {
        let Some(jobs) = self.jobs.as_mut().filter(|jobs| jobs.slots > 0) else { return };
        let appetite =
            if jobs.followers.count() > 0 { Appetite::Hungry } else { jobs.tokens.appetite() };
        jobs.hand_out();
        self.fittings.fifos = jobs.tokens.records();
        if jobs.appetite.replace(appetite) != Some(appetite) {
            self.report(News::Appetite(appetite));
        }
    }
}

impl Enforcer {
    /// Tells the governor how many slots each build would use, and takes back what it can.
    pub(super) fn tend_jobservers(&mut self) {
        for build in self.builds.values_mut().filter(|build| build.jobs.is_some()) {
            build.tend_jobserver();
            build.save(&mut self.site.store);
        }
    }

    pub(super) fn listen_for_build_control(&self) -> io::Result<()> {
        host::make_directory(&self.site.paths.control_directory(), 0o755)?;
        let listener = Listener::Unix(sockets::listen(&self.site.paths.build_control(), 0o666)?);
        tokio::spawn(build_control(listener, self.threads.clone()));
        Ok(())
    }

    pub(super) fn listen_for_build_control_on(&mut self, address: Option<SocketAddr>) {
        let (mut earlier, own) =
            (std::mem::take(&mut self.build_control_listener), self.threads.clone());
        let Some(address) = address else { return };
        self.build_control_listener.spawn(async move {
            earlier.shutdown().await;
            match tokio::net::TcpListener::bind(address).await {
                Ok(listener) => build_control(Listener::Tcp(listener), own).await,
                Err(error) => warn!("cannot listen for build control on {address}; correct `build_control_listen`: {error}"),
            }
        });
    }

    pub(super) fn join_build_control(&mut self, token: &str) -> Option<watch::Receiver<u64>> {
        let has_token = |build: &&mut Build| {
            build.fittings.control_token.as_ref().is_some_and(|own| is_same_secret(own, token))
        };
        let jobs = self.builds.values_mut().find(has_token)?.jobs.as_mut()?;
        let counts = jobs.followers.add();
        jobs.followers.divide(jobs.slots);
        self.tend_jobservers();
        counts
    }
}

async fn build_control(listener: Listener, threads: Threads) {
    let joining = threads.clone();
    let join = move |token: String| {
        let counts = ask(|reply| joining.to_enforcer(Order::JoinControl(token, reply)));
        async move { counts.await.ok()? }
    };
    serve_build_control(listener, join, move || threads.to_enforcer(Order::LeftControl)).await
}
