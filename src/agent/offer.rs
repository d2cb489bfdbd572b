//! Working out the offer from the configuration, the host and its devices, as each of them changes.

use std::io;
use std::path::{Path, PathBuf};

use governor::config::Config;
use governor::feature::{DISK, GIB, Offer};
use governor::scheduler::{Capacity, Event, Id};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{error, info, warn};

use super::Agent;
use crate::cgroup::Cgroup;
use crate::config_file::{ConfigWatch, Loaded};
use crate::device::{Discovery, Inventory};
use crate::host::{self, PathWatch};

/// What the host has, or the cgroup around the agent.
#[derive(Clone, Debug)]
pub struct Resources {
    pub cores: Vec<u32>,
    pub cpu: u64,
    pub memory_bytes: u64,
    pub tasks: u64,
}

impl Resources {
    pub fn read() -> io::Result<Self> {
        let around = Cgroup::of_process(std::process::id()).unwrap_or_default();
        let cores = host::cores()?;
        let cpu = around.cpu_bound().unwrap_or(u64::MAX).min(cores.len() as u64);
        Ok(Self {
            cores,
            cpu,
            tasks: host::task_limit(),
            memory_bytes: around.memory_bound().unwrap_or(u64::MAX).min(host::memory_bytes()?),
        })
    }

    /// The totals, with the units that are out of service.
    pub fn offer(&self, config: &Config, inventory: &Inventory) -> Offer {
        let mut offer = config.offer(self.cpu, self.memory_bytes);
        if offer.names(DISK) && offer.amount(DISK).is_none() {
            let size = host::disk_space(crate::config_file::build_directory(config))
                .map_or(0, |(size, _)| size);
            offer.set(DISK, Some(if size > GIB { size - size % GIB } else { size }));
        }
        for (name, device) in &inventory.devices {
            device.units.as_ref().inspect(|units| offer.set(name, Some(units.len() as u64)));
        }
        offer
    }
}

pub(super) type Exporter = (std::net::SocketAddr, watch::Sender<super::Status>, JoinSet<()>);

impl Agent {
    /// Builds matter more than their metrics, so a failure is only a warning.
    pub(super) fn export_metrics(&mut self) {
        let wanted = self.settings.config.metrics_listen;
        self.exporter.take_if(|it| Some(it.0) != wanted || it.1.is_closed());
        let (Some(address), None) = (wanted, &self.exporter) else { return };
        let ((sender, status), mut task) = (watch::channel(self.status()), JoinSet::new());
        task.spawn(async move {
            let Err(error) = crate::metrics::serve(address, move || status.borrow().clone()).await;
            warn!("cannot serve metrics on {address}; change `metrics_listen`: {error}");
        });
        self.exporter = Some((address, sender, task));
    }

    /// A configuration that is refused leaves the old one in force.
    fn reload(&mut self, loaded: Loaded) {
        let (earlier, before) =
            (self.settings.config.clone(), self.scheduler.offered().offer.clone());
        if let Err(refusal) = self.settings.take_config(loaded) {
            self.settings.refusal = Some(refusal);
            self.settings.problem().inspect(|problem| error!("{problem}"));
            return;
        }
        self.settings.keep_copy();
        if earlier.cgroup != self.settings.config.cgroup {
            warn!("a new `cgroup` takes effect at the next boot");
        }
        if earlier.build_control_listen != self.settings.config.build_control_listen {
            self.listen_for_build_control_on_tcp();
        }
        if earlier.history != self.settings.config.history {
            self.history = super::learning::open_history(&self.settings);
        }
        self.export_metrics();
        self.site.gate.configure(&self.site.tree, self.settings.config.when_stopped);
        self.refresh_offer();
        let offer = &self.scheduler.offered().offer;
        let hint =
            if *offer == before { "" } else { "; restart nix-daemon for it to accept new amounts" };
        info!("reloaded the configuration: offering {offer}{hint}");
    }

    pub fn watch_configuration(&self, mut watch: ConfigWatch) {
        let handle = self.handle();
        tokio::spawn(async move {
            loop {
                let loaded = watch.next().await;
                handle.post(|agent| agent.reload(loaded));
            }
        });
    }

    pub(super) fn refresh_offer(&mut self) {
        let earlier_problems = self.offer_problems();
        let earlier_cores = self.scheduler.offered_cores().len();
        let devices_changed = self.probe_devices();
        let capacity = self.capacity();
        self.advertise_to_nix(&self.resources.offer(&self.settings.config, &self.inventory));
        self.limit_tasks_of_all_builds();
        // The first look is for those that the new offer admits, and the second for its limits.
        self.observe();
        self.feed(Event::Offered(capacity));
        self.look();
        self.promise_memory_offer();
        if devices_changed || earlier_cores != self.scheduler.offered_cores().len() {
            let running: Vec<Id> = self.scheduler.grants().map(|(id, _)| id).collect();
            running.into_iter().for_each(|id| self.enforce_or_kill(id));
        }
        self.offer_problems()
            .iter()
            .filter(|problem| !earlier_problems.contains(problem))
            .for_each(|problem| warn!("{problem}"));
    }

    /// True if anything is different.
    pub(super) fn probe_devices(&mut self) -> bool {
        let config = &self.settings.config;
        let discovery = if config.devices.is_empty() {
            Discovery::default()
        } else {
            Discovery::scan(Path::new("/"))
        };
        let inventory = Inventory::probe(&config.devices, &discovery, &self.inventory);
        let earlier = std::mem::replace(&mut self.inventory, inventory);
        if earlier != self.inventory {
            self.watch_devices();
            // A node may have come between the probe and the watch.
            self.handle.post(Agent::refresh_offer);
        }
        earlier != self.inventory
    }

    pub(super) fn capacity(&self) -> Capacity {
        let mut capacity = Capacity {
            offer: self.resources.offer(&self.settings.config, &self.inventory),
            cores: self.resources.cores.clone(),
            ..Capacity::default()
        };
        let host = self.store.host();
        (capacity.ceilings, capacity.drained) = (host.overrides.in_force(), host.drained);
        for (name, set) in capacity.ceilings.iter().chain(host.overrides.lasting.iter()) {
            let total = capacity.offer.amount(name).map(|configured| configured.max(set));
            total.inspect(|total| capacity.offer.set(name, Some(*total)));
        }
        // A counted device that is out of order goes in as one whose every unit is away.
        let in_units = self.inventory.devices.iter().filter(|(name, device)| {
            device.units.is_some() || self.inventory.is_out_of_order(name)
        });
        for (name, _) in in_units.filter(|(name, _)| capacity.offer.amount(name).is_some()) {
            let keys = self.inventory.working_units(name).map(|unit| unit.key.clone());
            capacity.units.insert(
                name.clone(),
                keys.filter(|key| !self.store.host().drained_units.contains(key)).collect(),
            );
        }
        capacity
    }

    fn watch_devices(&mut self) {
        self.device_watch = JoinSet::new();
        let mut paths = self.inventory.node_paths();
        if self.settings.config.devices.values().any(|device| !device.discover.is_empty()) {
            paths.extend(Discovery::watched_paths());
        }
        if !paths.is_empty() {
            self.device_watch.spawn(self.on_change(paths, Agent::refresh_offer));
        }
    }

    fn on_change<F>(&self, paths: Vec<PathBuf>, react: F) -> impl Future<Output = ()> + use<F>
    where
        F: Fn(&mut Agent) + Clone + Send + 'static,
    {
        let (watch, handle) = (PathWatch::new(paths), self.handle.clone());
        async move {
            let relay = async {
                let mut watch = watch?;
                loop {
                    watch.changed().await?;
                    handle.post(react.clone());
                }
            };
            let Err(error): io::Result<std::convert::Infallible> = relay.await;
            warn!("cannot watch for changes, so they need a SIGHUP: {error}");
        }
    }
}
