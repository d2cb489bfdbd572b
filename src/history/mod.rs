//! What finished builds used.
//!
//! The agent reads only the copy in memory, and a thread of its own does all that touches the file.
//! So a store that is slow, locked, full or damaged costs at most some history, and never a build.

mod database;
mod entry;
mod keeper;
mod package;
mod recent;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use governor::scheduler::Sample;
use tokio::sync::oneshot;

pub use entry::{Entry, Key, Page, Point};
pub use package::{package_of, pattern_for};

use crate::host::lock;
use keeper::{Keeper, Order};
use recent::Recent;

pub const MAX_PAGE: u32 = 1000;
const MAX_ENTRIES: usize = 50_000;
/// How many entries may wait for the file.
const BACKLOG: usize = 1000;
/// How long the agent's start and stop may wait for it.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct History {
    shared: Arc<Shared>,
    orders: SyncSender<Order>,
}

#[derive(Default)]
struct Shared {
    recent: Mutex<Recent>,
    problem: Mutex<Option<String>>,
}

impl History {
    /// With no path, it lasts as long as this value.
    pub fn open(path: Option<PathBuf>) -> Self {
        let (orders, received) = mpsc::sync_channel::<Order>(BACKLOG);
        let history = Self { shared: Arc::default(), orders };
        let keeper = Keeper::new(path, history.shared.clone());
        if let Err(error) = std::thread::Builder::new()
            .name("history".to_owned())
            .spawn(move || keeper.serve(received))
        {
            *lock(&history.shared.problem) = Some(format!("history is not stored: {error}"));
        }
        history.settle();
        history
    }

    /// Newest first.
    pub fn samples(&self, key: &Key) -> Vec<Sample> {
        lock(&self.shared.recent).samples(key)
    }

    pub fn record(&self, entry: Entry) {
        lock(&self.shared.recent).add(&entry);
        let _ = self.orders.try_send(Order::Add(Box::new(entry)));
    }

    /// Up to `count` entries whose ids are below `before`, newest first.
    pub fn page(&self, before: u64, count: u32) -> oneshot::Receiver<Result<Page, String>> {
        let (reply, page) = oneshot::channel();
        let _ = self.orders.try_send(Order::Page { before, count: count.min(MAX_PAGE), reply });
        page
    }

    /// Why nothing is being stored.
    pub fn problem(&self) -> Option<String> {
        lock(&self.shared.problem).clone()
    }

    /// Gives the thread a moment to catch up.
    fn settle(&self) {
        let (done, settled) = mpsc::channel::<()>();
        let _ = self.orders.try_send(Order::Settle(done));
        let _ = settled.recv_timeout(PATIENCE);
    }
}

impl Drop for History {
    fn drop(&mut self) {
        self.settle();
    }
}
