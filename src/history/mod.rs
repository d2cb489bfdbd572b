//! The store of finished builds.
//!
//! A thread of its own does all that touches the file, and the governor sizes builds from a copy in
//! memory. So a store that is slow, locked, full or damaged costs at most some history, and never a
//! build.

mod database;
mod keeper;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use governor::history::{Entry, Key};
use governor::{Id, Input};
use tokio::sync::oneshot;

use crate::host::{ask, unix_milliseconds};
use keeper::{Keeper, Order};

pub const MAX_PAGE: u32 = 1000;
/// How many entries may wait for the file.
const BACKLOG: usize = 1000;
/// How long the agent's start and stop may wait for it.
const PATIENCE: Duration = Duration::from_secs(2);
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);

pub type Awaited<T> = oneshot::Receiver<Result<T, String>>;

/// A part of an export, and the ids after which the next begins and the last ends.
#[derive(Debug, Default)]
pub struct Batch {
    pub entries: Vec<Entry>,
    pub next: u64,
    pub newest: u64,
}

pub struct History {
    orders: SyncSender<Order>,
}

impl History {
    /// With no path, it lasts as long as this value. `tell` gets what is loaded, and any problem.
    pub fn open(path: Option<PathBuf>, tell: impl Fn(Input) + Send + 'static) -> io::Result<Self> {
        let (orders, received) = mpsc::sync_channel::<Order>(BACKLOG);
        let keeper = Keeper::new(path, Box::new(tell));
        let thread = std::thread::Builder::new().name("history".to_owned());
        thread.spawn(move || keeper.serve(received))?;
        let history = Self { orders };
        history.settle();
        Ok(history)
    }

    pub fn record(&self, entry: Entry) {
        self.send(Order::Add(Box::new(entry)));
    }

    /// The governor hears of them as news of the build `id`.
    pub fn recall_jobs(&self, id: Id, key: Key) {
        self.send(Order::RecallJobs(id, key));
    }

    /// Up to `count` entries whose ids are below `before`, newest first.
    pub fn page(&self, before: u64, count: u32) -> Awaited<Vec<Entry>> {
        ask(|reply| self.send(Order::Page { before, count: count.min(MAX_PAGE), reply }))
    }

    pub fn export(&self, after: u64) -> Awaited<Batch> {
        ask(|reply| self.send(Order::Export(after, reply)))
    }

    /// For builds of other hosts, whatever those say. The answer is how many were new.
    pub fn import(&self, entries: Vec<Entry>) -> Awaited<u32> {
        let now_ms = unix_milliseconds();
        let entries = entries.into_iter().filter_map(|entry| entry.made_safe(now_ms)).collect();
        ask(|reply| self.send(Order::Import(entries, reply)))
    }

    /// Gives the thread a moment to catch up.
    pub fn settle(&self) {
        let (done, settled) = mpsc::channel::<()>();
        self.send(Order::Settle(done));
        let _ = settled.recv_timeout(PATIENCE);
    }

    fn send(&self, order: Order) {
        let _ = self.orders.try_send(order);
    }
}

/// The answer, or why there is none.
pub async fn answer_of<T>(awaited: Awaited<T>) -> Result<T, String> {
    let answer = tokio::time::timeout(ANSWER_PATIENCE, awaited).await.ok().and_then(Result::ok);
    answer.unwrap_or_else(|| Err("the history store does not answer".to_owned()))
}
