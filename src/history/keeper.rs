//! The thread that has the file. What it cannot store now, it tries again later.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use tokio::sync::oneshot;
use tracing::{info, warn};

use super::database::{Database, Trouble, set_aside};
use super::recent::Recent;
use super::{BACKLOG, Entry, Page, Shared, lock};

const RETRY: Duration = Duration::from_secs(5);

pub(super) enum Order {
    Add(Box<Entry>),
    Page { before: u64, count: u32, reply: oneshot::Sender<Result<Page, String>> },
    Settle(Sender<()>),
}

pub(super) struct Keeper {
    path: Option<PathBuf>,
    shared: Arc<Shared>,
    database: Option<Database>,
    has_loaded: bool,
    unsaved: Vec<Entry>,
}

impl Keeper {
    pub fn new(path: Option<PathBuf>, shared: Arc<Shared>) -> Self {
        Self { path, shared, database: None, has_loaded: false, unsaved: Vec::new() }
    }

    pub fn serve(mut self, orders: Receiver<Order>) {
        loop {
            let patience = if lock(&self.shared.problem).is_some() { RETRY } else { Duration::MAX };
            let first = match orders.recv_timeout(patience) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let mut questions: Vec<Order> = Vec::new();
            for order in first.into_iter().chain(orders.try_iter().take(BACKLOG)) {
                match order {
                    Order::Add(entry) => self.unsaved.push(*entry),
                    question => questions.push(question),
                }
            }
            self.unsaved.drain(..self.unsaved.len().saturating_sub(BACKLOG));
            // A private agent seldom stores anything, and need not start SQLite to find that out.
            if self.path.is_some() || !self.unsaved.is_empty() {
                self.save();
            }
            questions.into_iter().for_each(|question| self.answer(question));
        }
    }

    fn answer(&self, question: Order) {
        match question {
            Order::Page { before, count, reply } => {
                let entries = match &self.database {
                    Some(database) => {
                        database.page(before, count).map_err(|trouble| self.describe(&trouble))
                    }
                    None => lock(&self.shared.problem).clone().map_or(Ok(Vec::new()), Err),
                };
                let _ = reply.send(entries.map(Page::of));
            }
            Order::Settle(done) => drop(done),
            Order::Add(_) => {}
        }
    }

    fn save(&mut self) {
        let outcome = self.try_to_save().or_else(|trouble| self.start_afresh(trouble));
        let problem = outcome.err().map(|trouble| self.describe(&trouble));
        match (std::mem::replace(&mut *lock(&self.shared.problem), problem.clone()), problem) {
            (None, Some(problem)) => warn!("{problem}"),
            (Some(_), None) => info!("history is stored again"),
            _ => {}
        }
    }

    fn try_to_save(&mut self) -> Result<(), Trouble> {
        let database = match &mut self.database {
            Some(database) => database,
            None => self.database.insert(Database::open(self.path.as_deref())?),
        };
        if !self.has_loaded && self.path.is_some() {
            let mut recent = Recent::default();
            database.for_each(|entry| recent.add(&entry))?;
            self.unsaved.iter().for_each(|entry| recent.add(entry));
            *lock(&self.shared.recent) = recent;
            self.has_loaded = true;
        }
        database.add(&self.unsaved).map(|()| self.unsaved.clear())
    }

    fn start_afresh(&mut self, trouble: Trouble) -> Result<(), Trouble> {
        let (Trouble::Damaged(_), Some(path)) = (&trouble, &self.path) else { return Err(trouble) };
        self.database = None;
        let aside = set_aside(path, crate::host::unix_milliseconds())?;
        warn!("cannot use {}: {trouble}; moved it to {}", path.display(), aside.display());
        self.try_to_save()
    }

    fn describe(&self, trouble: &Trouble) -> String {
        let place = self.path.as_deref().map_or("memory".into(), |path| path.to_string_lossy());
        format!("history is not being stored in {place}: {trouble}")
    }
}
