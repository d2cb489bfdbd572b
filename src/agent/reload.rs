//! Following the configuration file and the devices that it names.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use governor::{Host, Input, Topic};
use tokio::task::{JoinSet, spawn_blocking};
use tracing::{error, info, warn};

use super::Handle;
use crate::config_file::{ConfigWatch, Loaded};
use crate::device::Discovery;
use crate::enforcer::Order;
use crate::history::History;
use crate::host::{PathWatch, identify};
use crate::message::Threads;
use crate::sampler::survey::survey;
use crate::state::{Mode, Settings, usual_history};

/// A store cannot list a device's closure until its daemon runs, and that starts after the agent.
const ASK_STORE_AGAIN: Duration = Duration::from_secs(10);

pub(super) struct Reloader {
    settings: Settings,
    host: Host,
    agent: Handle,
    metrics: (Option<SocketAddr>, JoinSet<()>),
}

pub(super) fn open_history(settings: &Settings, threads: Threads) -> io::Result<History> {
    let usual = || (settings.mode == Mode::Standing).then(usual_history).flatten();
    History::open(settings.config().history.or_else(usual), move |input| threads.tell(input))
}

impl Reloader {
    pub fn new(settings: Settings, host: Host, agent: Handle) -> Self {
        let reloader = Self { settings, host, agent, metrics: (None, JoinSet::new()) };
        reloader.report_refusal();
        reloader
    }

    pub async fn follow(mut self, mut file: ConfigWatch) {
        loop {
            self.serve_metrics();
            self.look_up_users();
            let mut devices = self.watch_devices();
            // A node may have come between the survey and the watch.
            if devices.is_some() && self.survey(false).await {
                continue;
            }
            let lacks_closure =
                self.host.inventory.devices.values().any(|it| it.closure_error.is_some());
            tokio::select! {
                () = tokio::time::sleep(ASK_STORE_AGAIN), if lacks_closure => {}
                loaded = file.next() => self.reload(loaded).await,
                Some(Ok(())) = async { Some(devices.as_mut()?.changed().await) } => {}
            }
        }
    }

    /// A configuration that is refused leaves the old one in force.
    async fn reload(&mut self, loaded: Loaded) {
        let (earlier, is_taken) = (self.host.clone(), self.settings.take_config(loaded).is_ok());
        self.report_refusal();
        if !is_taken {
            return;
        }
        let (settings, config) = (self.settings.clone(), self.settings.config());
        if config.cgroup != earlier.config.cgroup {
            warn!("a new `cgroup` takes effect at the next boot");
        }
        let (is_moved, agent) = (config.history != earlier.config.history, self.agent.clone());
        let write = spawn_blocking(move || {
            settings.keep_copy();
            match is_moved.then(|| open_history(&settings, agent.threads.clone())) {
                Some(Ok(history)) => agent.lock().history = history,
                Some(Err(error)) => warn!("cannot open the new history: {error}"),
                None => {}
            }
        });
        let _ = write.await;
        self.survey(true).await;
        let offer = self.host.offer();
        let is_same = offer == earlier.offer();
        let hint = if is_same { "" } else { "; restart nix-daemon for it to accept new amounts" };
        info!("reloaded the configuration: offering {offer}{hint}");
    }

    /// Returns whether the host has changed. The enforcer is told if so, or if `is_asked_for`.
    async fn survey(&mut self, is_asked_for: bool) -> bool {
        let (config, earlier) = (self.settings.config(), self.host.inventory.clone());
        let surveyed = spawn_blocking(move || survey(config, &earlier)).await;
        let warn = |error: &io::Error| warn!("cannot tell what this host has: {error}");
        let Some(host) = surveyed.ok().and_then(|it| it.inspect_err(warn).ok()) else {
            return false;
        };
        let has_changed = std::mem::replace(&mut self.host, host) != self.host;
        if has_changed || is_asked_for {
            self.agent.threads.to_enforcer(Order::Configure(Box::new(self.host.clone())));
        }
        has_changed
    }

    /// Those of the present builds, which may have come before there were any allowances.
    fn look_up_users(&self) {
        let users: BTreeSet<u32> = self.agent.look(|governor| governor.users().collect());
        let (config, threads) = (self.host.config.clone(), self.agent.threads.clone());
        spawn_blocking(move || {
            users
                .into_iter()
                .filter_map(|uid| identify(uid, &config))
                .for_each(|it| threads.tell(it))
        });
    }

    fn report_refusal(&self) {
        let problem = self.settings.problem().inspect(|problem| error!("{problem}"));
        self.agent.threads.tell(Input::Problems(Topic::Configuration, Vec::from_iter(problem)));
    }

    fn watch_devices(&self) -> Option<PathWatch> {
        let mut paths = self.host.inventory.watched_paths();
        paths.extend(self.host.config.devices.values().flat_map(|device| device.paths.clone()));
        if self.host.config.devices.values().any(|device| !device.discover.is_empty()) {
            paths.extend(Discovery::watched_paths());
        }
        let warn =
            |error: &io::Error| warn!("cannot watch devices, so a change needs a SIGHUP: {error}");
        (!paths.is_empty()).then(|| PathWatch::new(paths))?.inspect_err(warn).ok()
    }

    /// Builds matter more than their metrics, so a failure is only a warning.
    fn serve_metrics(&mut self) {
        let wanted = self.host.config.metrics_listen;
        let has_failed = self.metrics.1.try_join_next().is_some();
        if wanted == self.metrics.0 && !has_failed {
            return;
        }
        self.metrics = (wanted, JoinSet::new());
        let (Some(address), agent) = (wanted, self.agent.clone()) else { return };
        self.metrics.1.spawn(async move {
            let look = move || (agent.status(), agent.look(|governor| governor.totals().clone()));
            let Err(error) = crate::metrics::serve(address, look).await;
            warn!("cannot serve metrics on {address}; change `metrics_listen`: {error}");
        });
    }
}
