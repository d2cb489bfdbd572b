//! Passing on what each builder learns to all the others, through a history of the dispatcher's own.
//!
//! A builder may say anything. That can make estimates wrong, which costs time: an estimate is never
//! a cap, and never rules out every builder.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Error, Result};
use governor::Input;
use governor::dispatch::Size;
use governor::feature::{Feature, MEM};
use governor::history::{Entry, Recent};
use governor::text::label;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tracing::warn;

use crate::dbus::Client;
use crate::history::{History, MAX_PAGE, answer_of};
use crate::host::lock;

const LEAST_INTERVAL: Duration = Duration::from_millis(100);
/// Bounds what a builder that invents builds without end can cost.
const PAUSE_FOR_EACH_BUILD: Duration = Duration::from_millis(5);
const RETRY: Duration = Duration::from_secs(60);

/// The last id that has been taken from a builder's history, and the last of ours that it was given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Cursor {
    taken: u64,
    given: u64,
}

/// By URI.
pub(super) type Cursors = Arc<Mutex<BTreeMap<String, Cursor>>>;

pub(super) struct Sharing {
    history: History,
    recent: watch::Sender<Recent>,
    cursors: Cursors,
}

impl Sharing {
    pub fn open(path: PathBuf, cursors: Cursors) -> io::Result<Self> {
        let recent = watch::Sender::<Recent>::default();
        let learner = recent.clone();
        let history = History::open(Some(path), move |input| match input {
            Input::HistoryLoaded(loaded) => drop(learner.send_replace(loaded)),
            Input::Learned(entries) => {
                learner.send_modify(|recent| entries.iter().for_each(|entry| recent.add(entry)))
            }
            _ => {}
        })?;
        Ok(Self { history, recent, cursors })
    }

    pub fn size_of(&self, name: &str, features: &[String]) -> Size {
        let size = Size::of(name, &self.recent.borrow());
        let is_memory = |it: Feature| it.name == MEM && it.amount.is_some();
        let is_declared =
            features.iter().any(|word| Feature::parse(word, &[]).is_ok_and(is_memory));
        Size { least_bytes: if is_declared { 0 } else { size.least_bytes }, ..size }
    }

    /// `changed` tells that a build may have ended there. Builds matter more than their history, so
    /// a failure is only a warning.
    pub async fn keep_up(&self, agent: &Client, uri: &str, changed: &Notify) -> Infallible {
        let (mut learned, mut has_warned) = (self.recent.subscribe(), false);
        loop {
            match self.exchange(agent, uri).await {
                Ok(true) => {}
                Ok(false) => tokio::select! {
                    () = changed.notified() => {}
                    _ = learned.changed() => {}
                },
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        warn!("history is not shared with {uri}: {}", label(&format!("{error:#}")));
                    }
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// One batch each way. True if there may be more.
    async fn exchange(&self, agent: &Client, uri: &str) -> Result<bool> {
        let before = lock(&self.cursors).get(uri).copied().unwrap_or_default();
        let theirs = agent.export_history(before.taken).await?;
        let pause = PAUSE_FOR_EACH_BUILD * theirs.entries.len() as u32;
        let news =
            theirs.entries.into_iter().take(MAX_PAGE as usize).filter(Entry::is_worth_sharing);
        let news =
            Vec::from_iter(news.map(|it| Entry { learned_from: uri.to_owned(), user: 0, ..it }));
        if !news.is_empty() {
            answer_of(self.history.import(news)).await.map_err(Error::msg)?;
        }
        let mut ours = answer_of(self.history.export(before.given)).await.map_err(Error::msg)?;
        ours.entries.retain(|entry| entry.learned_from != uri);
        agent.import_history(&ours.entries).await?;
        // Ids begin again in a history that was removed.
        let has_restarted = theirs.newest < before.taken || ours.newest < before.given;
        let after = if has_restarted {
            Cursor::default()
        } else {
            Cursor { taken: theirs.next, given: ours.next }
        };
        lock(&self.cursors).insert(uri.to_owned(), after);
        sleep(pause.max(LEAST_INTERVAL)).await;
        Ok(after != before)
    }
}
