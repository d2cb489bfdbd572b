//! Starting an agent's parts, and stopping them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use governor::Governor;
use governor::device::Inventory;
use tokio::sync::mpsc::unbounded_channel as channel;
use tracing::info;

use super::handle::Shared;
use super::reload::{Reloader, open_history};
use super::{Agent, Handle};
use crate::config_file::ConfigWatch;
use crate::enforcer::site::Site;
use crate::enforcer::{Enforcer, Order};
use crate::holder::Holder;
use crate::host;
use crate::message::{Message, Threads, Worker};
use crate::sampler::Sampler;
use crate::sampler::survey::survey;
use crate::state::{Mode, Settings};

/// The enforcer may be waiting for a gate that hangs.
const STOP_PATIENCE: Duration = Duration::from_secs(30);

impl Agent {
    /// Takes over whatever an earlier agent left running.
    pub async fn start(settings: Settings, watch: ConfigWatch) -> Result<Self> {
        let host = survey(settings.config(), &Inventory::default());
        let host = host.context("cannot tell what this host has")?;
        let site = Site::establish(settings.paths.clone(), settings.mode, &host.config).await?;
        settings.keep_copy();
        let (ids, stored) = (site.store.ids.clone(), site.store.records());
        let records = stored.iter().map(|(record, _)| record.clone()).collect();
        let steering = site.store.host().steering.clone();
        let governor = Governor::new(Arc::new(host.clone()), steering, records, host::clocks());

        let ((agent, inbox), (sampler, tasks), (enforcer, orders), (holder, goals)) =
            (channel(), channel(), channel(), channel());
        let threads = Threads { agent, sampler, enforcer, holder };
        threads.to_enforcer(Order::TakeOver(Box::new(host.clone()), stored));
        let history = open_history(&settings, threads.clone())?;
        let shared = Arc::new(Shared { governor, subscribers: Default::default(), history }.into());
        let handle = Handle { ids, shared, paths: settings.paths.clone().into(), threads };
        let enforcer = Enforcer::new(site, handle.threads.clone());
        let (of_holder, threads) = (handle.threads.clone(), handle.threads.clone());
        let mut agent = Self {
            holder: Worker::start("holder", goals, async |it| Holder::run(of_holder, it).await)?,
            sampler: Worker::start("sampler", tasks, async |it| Sampler::run(threads, it).await)?,
            enforcer: Worker::start("enforcer", orders, async |it| enforcer.run(it).await)?,
            handle: handle.clone(),
            inbox,
            has_watchdog: settings.mode == Mode::Standing,
            last_tick: Duration::ZERO,
            last_vitals: Duration::ZERO,
        };
        agent.take_first_step().await?;
        info!("offering {}", host.offer());
        tokio::spawn(Reloader::new(settings, host, handle.clone()).follow(watch));
        // Clients are served only after this, so they find the running builds granted again.
        agent.run_until(handle.settle()).await??;
        Ok(agent)
    }

    pub async fn stop(mut self) -> Result<()> {
        self.handle.threads.to_enforcer(Order::Stop);
        self.handle.lock().history.settle();
        tokio::time::timeout(STOP_PATIENCE, self.enforcer.ended()).await?
    }

    /// Nothing is admitted before the governor knows which builds have ended, and what the rest use.
    async fn take_first_step(&mut self) -> Result<()> {
        let mut messages: Vec<Message> = Vec::new();
        while !matches!(messages.last(), Some(Message::Marker(_))) {
            tokio::select! {
                Some(message) = self.inbox.recv() => messages.push(message),
                ended = self.sampler.ended() => ended?,
                ended = self.enforcer.ended() => ended?,
            }
        }
        messages.push(self.tick());
        self.step(messages);
        Ok(())
    }
}
