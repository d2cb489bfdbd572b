//! The thread that has the file. What it cannot store now, it tries again later.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use governor::history::{Entry, JobSample, Key, Recent};
use governor::{Id, Input, News, Topic};
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::database::{Database, Trouble, set_aside};
use super::{BACKLOG, Batch};

const RETRY: Duration = Duration::from_secs(5);

type Reply<T> = oneshot::Sender<Result<T, String>>;

pub(super) enum Order {
    Add(Box<Entry>),
    Page { before: u64, count: u32, reply: Reply<Vec<Entry>> },
    Export(u64, Reply<Batch>),
    Import(Vec<Entry>, Reply<u32>),
    RecallJobs(Id, Key),
    Settle(Sender<()>),
}

pub(super) struct Keeper {
    path: Option<PathBuf>,
    report: Box<dyn Fn(Input) + Send>,
    /// Why nothing is being stored.
    problem: Option<String>,
    database: Option<Database>,
    has_loaded: bool,
    unsaved: Vec<Entry>,
}

impl Keeper {
    pub fn new(path: Option<PathBuf>, report: Box<dyn Fn(Input) + Send>) -> Self {
        // Nothing of another store counts any more.
        report(Input::HistoryLoaded(Recent::default()));
        report(Input::Problems(Topic::History, Vec::new()));
        Self { path, report, problem: None, database: None, has_loaded: false, unsaved: Vec::new() }
    }

    pub fn serve(mut self, orders: Receiver<Order>) {
        loop {
            let patience = if self.problem.is_some() { RETRY } else { Duration::MAX };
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
            let imports = questions.iter().any(|it| matches!(it, Order::Import(..)));
            if self.path.is_some() || !self.unsaved.is_empty() || imports {
                self.save();
            }
            questions.into_iter().for_each(|question| self.answer(question));
        }
    }

    fn answer(&mut self, question: Order) {
        match question {
            Order::Page { before, count, reply } => {
                drop(reply.send(self.read(|it| it.page(before, count))))
            }
            Order::Export(after, reply) => drop(reply.send(self.read(|it| it.export(after)))),
            Order::Import(entries, reply) => drop(reply.send(self.import(entries))),
            Order::RecallJobs(id, key) => {
                (self.report)(Input::Build(id, News::JobsRecalled(self.jobs_of(&key))))
            }
            Order::Settle(done) => drop(done),
            Order::Add(_) => {}
        }
    }

    fn import(&mut self, entries: Vec<Entry>) -> Result<u32, String> {
        let merged =
            self.database.as_mut().filter(|_| self.problem.is_none()).map(|it| it.merge(entries));
        let fresh = merged.ok_or_else(|| self.problem.clone().unwrap_or_default())?;
        let fresh = fresh.map_err(|trouble| self.describe(&trouble))?;
        let count = fresh.len() as u32;
        if count > 0 {
            (self.report)(Input::Learned(fresh));
        }
        Ok(count)
    }

    fn jobs_of(&self, key: &Key) -> Vec<JobSample> {
        let unsaved =
            self.unsaved.iter().rfind(|it| it.has_run() && it.key().as_ref() == Some(key));
        let stored = || Some(self.database.as_ref().or(self.reader().as_ref())?.jobs_of(key));
        unsaved.map(|entry| entry.jobs.clone()).or_else(stored).unwrap_or_default()
    }

    fn read<T: Default>(
        &self,
        question: impl FnOnce(&Database) -> Result<T, Trouble>,
    ) -> Result<T, String> {
        match self.database.as_ref().or(self.reader().as_ref()) {
            Some(database) => question(database).map_err(|it| self.describe(&it)),
            None => self.problem.clone().map_or(Ok(T::default()), Err),
        }
    }

    fn save(&mut self) {
        let outcome = self.try_to_save().or_else(|trouble| self.start_afresh(trouble));
        if !self.has_loaded {
            self.has_loaded = self.reader().is_some_and(|reader| self.load(&reader).is_ok());
        }
        let problem = outcome.err().map(|trouble| self.describe(&trouble));
        match (std::mem::replace(&mut self.problem, problem.clone()), &problem) {
            (before, now) if before == *now => return,
            (None, Some(problem)) => warn!("{problem}"),
            (Some(_), None) => info!("history is stored again"),
            _ => {}
        }
        (self.report)(Input::Problems(Topic::History, Vec::from_iter(problem)));
    }

    fn try_to_save(&mut self) -> Result<(), Trouble> {
        if self.database.is_none() {
            self.database = Some(Database::open(self.path.as_deref())?);
        }
        let must_load = !self.has_loaded && self.path.is_some();
        if let Some(database) = self.database.as_ref().filter(|_| must_load) {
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
        (self.report)(Input::HistoryLoaded(recent));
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
        let path = self.path.as_deref().map_or("memory".into(), |path| path.to_string_lossy());
        format!("history is not being stored in {path}: {trouble}")
    }
}
