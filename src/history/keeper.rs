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
                let reader = self.reader();
                let entries = match self.database.as_ref().or(reader.as_ref()) {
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
        if !self.has_loaded {
            self.has_loaded = self.reader().is_some_and(|reader| self.load(&reader).is_ok());
        }
        let problem = outcome.err().map(|trouble| self.describe(&trouble));
        match (std::mem::replace(&mut *lock(&self.shared.problem), problem.clone()), problem) {
            (None, Some(problem)) => warn!("{problem}"),
            (Some(_), None) => info!("history is stored again"),
            _ => {}
        }
    }

    fn try_to_save(&mut self) -> Result<(), Trouble> {
        if self.database.is_none() {
            self.database = Some(Database::open(self.path.as_deref())?);
        }
        if let Some(database) =
            self.database.as_ref().filter(|_| !self.has_loaded && self.path.is_some())
        {
            self.load(database)?;
            self.has_loaded = true;
        }
        self.database.iter_mut().try_for_each(|database| database.add(&self.unsaved))?;
        self.unsaved.clear();
        Ok(())
    }

    fn load(&self, database: &Database) -> Result<(), Trouble> {
        let mut recent = Recent::default();
        database.for_each(|entry| recent.add(&entry))?;
        self.unsaved.iter().for_each(|entry| recent.add(entry));
        *lock(&self.shared.recent) = recent;
        Ok(())
    }

    /// For a file that cannot be opened in the usual way.
    fn reader(&self) -> Option<Database> {
        Database::open_to_read(self.path.as_deref().filter(|_| self.database.is_none())?)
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
