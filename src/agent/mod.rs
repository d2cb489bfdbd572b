//! The loop: it waits for messages, lets the governor take a step, and hands over what comes of it.
//!
//! It shares its thread with the D-Bus and metrics servers, and never blocks. The sampler, the
//! enforcer and the holder have threads of their own, since the kernel and the gate can keep those
//! waiting.

mod handle;
mod reload;
mod start;
mod subscribers;

use std::time::Duration;

use anyhow::Result;
use governor::{Effects, Input, Orders};
use tokio::sync::mpsc::UnboundedReceiver;
use tracing::info;

pub use handle::Handle;
pub use subscribers::{Signal, SubscriberId};

use crate::daemon::{GUIX, NIX};
use crate::enforcer::Order;
use crate::host::{self, AlarmClock};
use crate::message::{Message, Worker};
use crate::sampler::Task;
use crate::state::Paths;

/// How often an idle agent reads the load and feeds the watchdog. Nothing else wakes it.
const IDLE_TICK: Duration = Duration::from_secs(5);
const BUSY_TICK: Duration = Duration::from_secs(1);
/// An agent that stands still for this long dies, so that any init can start another.
const HANG_SECONDS: u32 = 25;
/// A flood of messages must not keep the D-Bus and metrics servers from running.
const MESSAGES_PER_STEP: usize = 256;

pub struct Agent {
    pub handle: Handle,
    inbox: UnboundedReceiver<Message>,
    sampler: Worker,
    enforcer: Worker,
    holder: Worker,
    has_watchdog: bool,
    last_tick: Duration,
    last_vitals: Duration,
}

impl Agent {
    /// Fails if the gate dies and cannot be replaced.
    pub async fn run_until<T>(&mut self, stop: impl Future<Output = T>) -> Result<T> {
        let (mut stop, mut clock) = (std::pin::pin!(stop), AlarmClock::new()?);
        loop {
            let (mut messages, next_tick) = (Vec::<Message>::new(), self.next_tick());
            let deadline = self.handle.look(|governor| governor.next_deadline());
            tokio::select! {
                _ = self.inbox.recv_many(&mut messages, MESSAGES_PER_STEP) => {}
                rang = clock.sleep_until(deadline.into_iter().chain([next_tick]).min()) => rang?,
                ended = self.sampler.ended() => ended?,
                ended = self.enforcer.ended() => ended?,
                ended = self.holder.ended() => ended?,
                outcome = &mut stop => return Ok(outcome),
            }
            messages.extend((host::now() >= next_tick).then(|| self.tick()));
            self.step(messages);
            tokio::task::yield_now().await;
        }
    }

    fn step(&mut self, messages: Vec<Message>) {
        let (mut inputs, mut callers, mut markers) = (Vec::new(), Vec::new(), Vec::new());
        for message in messages {
            match message {
                Message::Inputs(more) => inputs.extend(more),
                Message::Call(caller, command, reply) => {
                    inputs.push(Input::Called(caller, command));
                    callers.push(reply);
                }
                Message::Marker(done) => markers.push(done),
            }
        }
        let shared = &mut *self.handle.lock();
        let Effects { orders, sampling, job_goals, finished, wanted_jobs, changes, log, replies } =
            shared.governor.step(inputs, host::clocks());
        if !job_goals.is_empty() {
            self.handle.threads.to_holder(job_goals);
        }
        sampling.into_iter().for_each(|plan| self.handle.threads.to_sampler(Task::Plan(plan)));
        if orders != Orders::default() {
            self.handle.threads.to_enforcer(Order::Enforce(Box::new(orders)));
        }
        finished.into_iter().for_each(|entry| shared.history.record(entry));
        wanted_jobs.into_iter().for_each(|(id, key)| shared.history.recall_jobs(id, key));
        log.into_iter().for_each(|line| info!("{line}"));
        shared.subscribers.announce(changes, shared.governor.host_view());
        callers.into_iter().zip(replies).for_each(|(caller, reply)| drop(caller.send(reply)));
        markers.into_iter().for_each(|done| _ = done.send(()));
    }

    fn next_tick(&self) -> Duration {
        let has_builds = self.handle.look(|governor| governor.has_builds());
        self.last_tick + if has_builds { BUSY_TICK } else { IDLE_TICK }
    }

    fn tick(&mut self) -> Message {
        self.last_tick = host::now();
        let is_stuck = |worker: &Worker| worker.is_stuck_for(IDLE_TICK);
        // The holder lets every job go once this heartbeat stops.
        if !is_stuck(&self.sampler) && self.handle.look(|governor| governor.has_jobs()) {
            self.handle.threads.to_holder(Vec::new());
        }
        if self.has_watchdog
            && ![&self.sampler, &self.enforcer, &self.holder].into_iter().any(is_stuck)
        {
            let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
            nix::unistd::alarm::set(HANG_SECONDS);
        }
        let mut inputs: Vec<Input> = vec![Input::Tick];
        // These are a few small files, so they are read here. Waking another thread for them would
        // double an idle agent's wake-ups.
        if self.last_tick >= self.last_vitals + IDLE_TICK {
            let cores = self.handle.look(|governor| governor.host().resources.cores.len());
            self.last_vitals = self.last_tick;
            let mut vitals = host::read_vitals(cores);
            if *self.handle.paths == Paths::system() {
                vitals
                    .daemons
                    .extend([NIX, GUIX].iter().filter_map(|it| Some((it.name, it.listens()?))));
            }
            inputs.push(Input::VitalsRead(vitals));
        }
        Message::Inputs(inputs)
    }
}
