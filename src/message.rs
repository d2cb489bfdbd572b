//! The agent's threads, and how they reach each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use governor::{Caller, Command, Id, Input, News};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::enforcer::Order;
use crate::holder::Goals;
use crate::host::{self, AlarmClock};
use crate::sampler::Task;

pub type Reply = oneshot::Sender<governor::Reply>;

/// For the loop.
pub enum Message {
    /// They go into one step together.
    Inputs(Vec<Input>),
    Call(Caller, Box<Command>, Reply),
    /// Answered once everything before it has taken effect in the governor, and been announced.
    Marker(oneshot::Sender<()>),
}

/// What is sent to a thread that has stopped is dropped, since the agent stops with it.
#[derive(Clone)]
pub struct Threads {
    pub agent: UnboundedSender<Message>,
    pub sampler: UnboundedSender<Task>,
    pub enforcer: UnboundedSender<Order>,
    pub holder: UnboundedSender<Goals>,
}

/// One of the other threads, as the loop sees it.
pub struct Worker {
    /// When it began its present work, in milliseconds, or 0 while it waits. From this the loop can
    /// tell that it is stuck, without waking it.
    busy_since: Arc<AtomicU64>,
    outcome: oneshot::Receiver<Result<()>>,
}

pub struct Inbox<T> {
    messages: UnboundedReceiver<T>,
    clock: AlarmClock,
    busy_since: Arc<AtomicU64>,
}

impl Threads {
    pub fn to_loop(&self, message: Message) {
        let _ = self.agent.send(message);
    }

    pub fn to_sampler(&self, task: Task) {
        let _ = self.sampler.send(task);
    }

    pub fn to_enforcer(&self, order: Order) {
        let _ = self.enforcer.send(order);
    }

    pub fn to_holder(&self, goals: Goals) {
        let _ = self.holder.send(goals);
    }

    /// Gives the sampler `task` after `event`, unless what this returns is dropped first.
    pub fn upon(&self, event: impl Future + Send + 'static, task: Task) -> JoinSet<()> {
        let threads = self.clone();
        JoinSet::from_iter([event.map(move |_| threads.to_sampler(task))])
    }

    pub fn tell(&self, input: Input) {
        self.to_loop(Message::Inputs(vec![input]));
    }

    pub fn report(&self, id: Id, news: News) {
        self.tell(Input::Build(id, news));
    }

    /// For an input that could admit a build: the sampler sends a fresh sample ahead of it. Such
    /// inputs keep their order among themselves.
    pub fn tell_after_sample(&self, input: Input) {
        self.to_sampler(Task::AfterSample(Message::Inputs(vec![input])));
    }
}

impl Worker {
    /// Runs `work` on a thread with a runtime of its own, where it may block.
    pub fn start<T: Send + 'static>(
        name: &str,
        messages: UnboundedReceiver<T>,
        work: impl AsyncFnOnce(Inbox<T>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (report, outcome) = oneshot::channel();
        let worker = Self { busy_since: Arc::default(), outcome };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let busy_since = worker.busy_since.clone();
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let run =
                async { work(Inbox { messages, clock: AlarmClock::new()?, busy_since }).await };
            let _ = report.send(runtime.block_on(run));
            runtime.shutdown_background();
        })?;
        Ok(worker)
    }

    pub fn is_stuck_for(&self, patience: Duration) -> bool {
        let since = Duration::from_millis(self.busy_since.load(Ordering::Relaxed));
        !since.is_zero() && host::now() > since + patience
    }

    /// Waits for the thread to end. Only the first call gets its error.
    pub async fn ended(&mut self) -> Result<()> {
        if self.outcome.is_terminated() {
            return Ok(());
        }
        (&mut self.outcome).await.map_err(|_| anyhow!("a thread of the agent has failed"))?
    }
}

impl<T> Inbox<T> {
    /// The next message, or `None` if `wake_at` comes first.
    pub async fn next(&mut self, wake_at: Option<Duration>) -> Result<Option<T>> {
        self.busy_since.store(0, Ordering::Relaxed);
        let message = tokio::select! {
            Some(message) = self.messages.recv() => Some(message),
            rang = self.clock.sleep_until(wake_at) => rang.map(|()| None)?,
        };
        self.busy_since.store(host::now().as_millis() as u64, Ordering::Relaxed);
        Ok(message)
    }
}
