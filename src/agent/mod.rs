//! The one loop: it feeds the scheduler, and carries out its actions.
//!
//! All state belongs to `Agent`, on one thread. Whatever else runs, be it a D-Bus connection or a
//! watch on a file, sends it a closure through a `Handle`. The files beside this one each add the
//! methods for one concern.

mod admission;
mod awaited;
mod build;
mod build_hook;
mod caretaker;
mod clients;
mod confine;
mod daemon_limits;
mod enforcement;
mod explain;
mod furnish;
mod groups;
mod guix_daemons;
mod handle;
mod health;
mod hints;
mod jobs;
mod learning;
mod lease;
mod lookout;
mod meter;
mod nesting;
mod nix_settings;
mod offer;
mod paths;
mod pool;
mod recovery;
mod relief;
mod reservations;
mod sandboxes;
mod settings;
mod site;
mod steering;
mod store;
mod subscribers;
mod tasks;
mod view;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result};
use governor::scheduler::{Capacity, Event, Id, Scheduler};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;
use tracing::{info, warn};

pub use build::Source;
pub use build_hook::BUILD_HOOK;
pub use caretaker::take_care;
pub use clients::{Acquisition, Caller, Denial, Verdict};
pub use enforcement::unenforced_without_agent;
pub use handle::Handle;
pub use nesting::Holdings;
pub use nix_settings::job_slots;
pub use offer::Resources;
pub use paths::{Paths, SOCKET_VARIABLE};
pub use reservations::Booking;
pub use settings::{ExtraUsers, Settings};
pub use site::{Mode, PrivateGate, retire};
pub use subscribers::{Change, SubscriberId};
pub use view::{GrantFile, GrantView, HostView, State, Status, Story};

use crate::cgroup::{Cgroup, Watcher};
use crate::device::Inventory;
use crate::history::History;
use crate::host::{self, KernelLog};
use build::Build;
use handle::Job;
use site::Site;
use store::Store;

/// The load check, which also feeds the watchdog. Nothing else wakes an idle agent.
const IDLE_TICK: Duration = Duration::from_secs(5);
/// While there are builds, they may free memory or lose job tokens, and tell nobody.
const BUSY_TICK: Duration = Duration::from_secs(1);
/// While builds share job slots, or one still uses something of a group that it has left.
const NUDGE: Duration = Duration::from_millis(200);

/// Chores look into builds, which can make that slow. They get one part of the time in this many.
const PARTS_OF_TIME: u32 = 4;
/// An agent whose loop stands still for this long dies, so that any init can start another.
const HANG_SECONDS: u32 = 25;

pub struct Agent {
    settings: Settings,
    resources: Resources,
    inventory: Inventory,
    scheduler: Scheduler,
    builds: BTreeMap<Id, Build>,
    /// What was said about builds that have ended, for `why`.
    ended: VecDeque<Story>,
    site: Site,
    store: Store,
    history: History,
    lookout: lookout::Lookout,
    pool_limits: pool::Written,
    copies: daemon_limits::Copies,
    next_reading_of_daemons: Duration,
    /// Cgroups that were still busy when their builds ended.
    leftovers: Vec<Cgroup>,
    watcher: Watcher,
    device_watch: JoinSet<()>,
    job_control: jobs::JobControl,
    kernel_log: KernelLog,
    subscribers: subscribers::Subscribers,
    load: f64,
    gate_lost: bool,
    reading: health::Reading,
    exporter: Option<offer::Exporter>,
    handle: Handle,
    jobs: UnboundedReceiver<Job>,
}

impl Agent {
    /// Takes over whatever an earlier agent left running.
    pub async fn start(settings: Settings) -> Result<Self> {
        let resources = Resources::read().context("cannot tell what this host has")?;
        let mut store = caretaker::take_store_from_caretaker(&settings.paths).await?;
        settings.keep_copy();
        let site = Site::establish(&settings, &mut store).await?;
        let (handle, jobs) = Handle::channel();
        let notified = handle.clone();
        let mut agent = Self {
            load: host::load(resources.cores.len()),
            history: learning::open_history(&settings),
            lookout: lookout::Lookout::default(),
            settings,
            resources,
            inventory: Inventory::default(),
            scheduler: Scheduler::new(Capacity::default()),
            builds: BTreeMap::new(),
            ended: VecDeque::new(),
            site,
            store,
            pool_limits: pool::Written::default(),
            copies: daemon_limits::Copies::default(),
            next_reading_of_daemons: Duration::ZERO,
            leftovers: Vec::new(),
            watcher: Watcher::new(move |id, alert| {
                notified.post(move |agent| agent.heed(id, alert))
            })
            .context("cannot watch cgroups")?,
            device_watch: JoinSet::new(),
            job_control: jobs::JobControl::default(),
            kernel_log: KernelLog::open(),
            subscribers: subscribers::Subscribers::default(),
            gate_lost: false,
            reading: health::Reading::take(),
            exporter: None,
            handle,
            jobs,
        };
        agent.join_gate()?;
        agent.listen_for_build_control().context("cannot listen for build control")?;
        agent.recover();
        agent.export_metrics();
        info!("offering {}", agent.scheduler.offered().offer);
        agent.unenforced().iter().for_each(|sentence| warn!("{sentence}"));
        Ok(agent)
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Fails if the gate dies and cannot be replaced.
    pub async fn run_until<T>(&mut self, stop: impl Future<Output = T>) -> Result<T> {
        let (mut stop, mut clock) = (std::pin::pin!(stop), host::AlarmClock::new()?);
        let (mut last_tick, mut last_nudge) = (host::now(), host::now());
        loop {
            self.announce_changes();
            if let Some(status) = self.exporter.as_ref().map(|exporter| exporter.1.clone()) {
                status.send_replace(self.status());
            }
            let interval = if self.builds.is_empty() { IDLE_TICK } else { BUSY_TICK };
            let overrides_left = (self.store.host().overrides.next_expiry())
                .map(|end| end.saturating_sub(host::uptime()));
            let expiries = [
                self.scheduler.next_expiry(),
                overrides_left.map(|left| host::now().saturating_add(left)),
            ];
            let next_tick =
                expiries.into_iter().flatten().fold(last_tick + interval, Duration::min);
            let next_nudge = if self.needs_nudging() { last_nudge + NUDGE } else { next_tick };
            let (next_glance, now) = (self.lookout.next_glance.unwrap_or(next_tick), host::now());
            if now >= next_tick {
                self.tick();
                let rested = now + (host::now() - now) * PARTS_OF_TIME;
                (last_tick, last_nudge) = (rested.min(now + IDLE_TICK), rested);
            } else if now >= next_nudge {
                self.return_left_groups();
                self.steer_jobs();
                last_nudge = now + (host::now() - now) * PARTS_OF_TIME;
            } else if now >= next_glance {
                self.glance();
            } else {
                tokio::select! {
                    Some(job) = self.jobs.recv() => job(self),
                    rang = clock.sleep_until(next_tick.min(next_nudge).min(next_glance)) => rang?,
                    outcome = &mut stop => return Ok(outcome),
                }
            }
            while std::mem::take(&mut self.gate_lost) {
                self.replace_gate().await?;
            }
        }
    }

    /// A standing agent leaves its builds to the next one. A private agent takes them with it.
    pub async fn stop(mut self) -> Result<()> {
        let tree = self.site.tree.clone();
        if self.settings.mode == Mode::Standing {
            self.freeze_arrivals();
            nix_settings::withdraw_job_slots(&self.settings.paths);
            return Ok(());
        }
        self.builds.values().for_each(|build| build.kill(&tree));
        self.builds.clear();
        self.site.dismantle(&self.settings.paths).await
    }

    fn needs_nudging(&self) -> bool {
        let running = || {
            self.scheduler.grants().filter_map(|(id, grant)| Some((self.builds.get(&id)?, grant)))
        };
        let sharing = running()
            .filter(|(build, grant)| build.jobs.is_some() && build.cores(grant).is_none())
            .count();
        sharing > 1 || running().any(|(build, _)| !build.leaving.is_empty())
    }

    fn tick(&mut self) {
        self.load = host::load(self.resources.cores.len());
        if !self.leftovers.is_empty() {
            self.leftovers.retain(|cgroup| cgroup.remove().is_err());
            self.site.tree.remove_empty_copies();
        }
        self.return_left_groups();
        self.expire_overrides();
        self.read_vitals();
        self.audit_jobservers();
        if self.lookout.next_glance.is_none() {
            self.observe();
        }
        self.feed(Event::TimePassed);
        self.follow_daemon_limits();
        self.find_awaited_sandboxes();
        self.remind_waiters();
        let running: Vec<Id> = self.scheduler.grants().map(|(id, _)| id).collect();
        running.into_iter().for_each(|id| self.explain_refused_forks(id));
        if self.settings.mode == Mode::Standing {
            let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
            nix::unistd::alarm::set(HANG_SECONDS);
        }
    }
}
