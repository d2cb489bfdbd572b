//! Reading an agent's history, and adding to it.

use anyhow::Result;
use governor::history::Entry;

use super::Client;
use crate::format::{Stores, history as format};
use crate::history::{Batch, MAX_PAGE};

/// A call's arguments have at most 64 KiB.
const MOST_IMPORT_BYTES: usize = 60 << 10;

impl Client {
    /// The builds that ended since then, oldest first.
    pub async fn history(&self, since_ms: u64) -> Result<Vec<Entry>> {
        let (mut entries, mut before) = (Vec::<Entry>::new(), 0);
        loop {
            let json = self.call(|agent| agent.history(before, MAX_PAGE)).await?;
            let builds = serde_json::from_str::<format::Page>(&json)?.builds.live();
            // Only the host's own builds are stored in the order in which they ended, so an
            // imported one does not show how far back we are.
            let is_far_enough =
                builds.iter().any(|it| it.learned_from.is_empty() && it.ended_ms < since_ms);
            before = builds.last().filter(|_| !is_far_enough).map_or(0, |it| it.id);
            entries.extend(builds.into_iter().filter(|entry| entry.ended_ms >= since_ms));
            if before == 0 {
                entries.sort_by_key(|entry| (entry.ended_ms, entry.id));
                return Ok(entries);
            }
        }
    }

    pub async fn export_history(&self, after: u64) -> Result<Batch> {
        let json = self.call(|agent| agent.export_history(after)).await?;
        let format::Batch { page, next, newest } = serde_json::from_str(&json)?;
        Ok(Batch { entries: page.builds.live(), next, newest })
    }

    /// Returns how many were new to it.
    pub async fn import_history(&self, entries: &[Entry]) -> Result<u64> {
        let (mut rest, mut added) = (entries, 0);
        while let Some((json, count)) = first_call_for(rest) {
            added += u64::from(self.call(|agent| agent.import_history(&json)).await?);
            rest = &rest[count..];
        }
        Ok(added)
    }
}

/// The JSON for as many entries as fit in one call, and their number. An entry that is too large by
/// itself loses its least important jobs.
fn first_call_for(entries: &[Entry]) -> Option<(String, usize)> {
    let json =
        |part: Vec<Entry>| serde_json::to_string(&format::Page::of(part)).unwrap_or_default();
    let (mut part, mut bytes) = (Vec::<Entry>::new(), 0);
    for entry in entries {
        let mut entry = Entry { profile: Vec::new(), ..entry.clone() };
        let size = loop {
            match json(vec![entry.clone()]).len() {
                size if size <= MOST_IMPORT_BYTES || entry.jobs.is_empty() => break size,
                _ => entry.jobs.truncate(entry.jobs.len() / 2),
            }
        };
        bytes += size;
        if bytes > MOST_IMPORT_BYTES && !part.is_empty() {
            break;
        }
        part.push(entry);
    }
    let count = part.len();
    (count > 0).then(|| (json(part), count))
}
