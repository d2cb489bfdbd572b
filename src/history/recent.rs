//! The latest samples of each package, in memory.

use std::collections::BTreeMap;

use governor::scheduler::{SAMPLES_USED, Sample};

use super::{Entry, Key, MAX_ENTRIES};

#[derive(Default)]
pub(super) struct Recent {
    /// With the end of the newest, which is first.
    packages: BTreeMap<Key, (u64, Vec<Sample>)>,
    count: usize,
}

impl Recent {
    pub fn samples(&self, key: &Key) -> Vec<Sample> {
        self.packages.get(key).map(|(_, samples)| samples.clone()).unwrap_or_default()
    }

    pub fn add(&mut self, entry: &Entry) {
        let Some(key) = entry.key().filter(|_| entry.sample.is_telling()) else { return };
        let (ended_ms, samples) = self.packages.entry(key).or_default();
        self.count -= samples.len();
        samples.truncate(SAMPLES_USED - 1);
        samples.reserve_exact(1);
        samples.insert(0, entry.sample);
        (*ended_ms, self.count) = (entry.ended_ms, self.count + samples.len());
        if self.count > MAX_ENTRIES {
            self.forget_oldest_tenth();
        }
    }

    fn forget_oldest_tenth(&mut self) {
        let mut ends: Vec<u64> = self.packages.values().map(|(ended_ms, _)| *ended_ms).collect();
        ends.sort_unstable();
        let cut = ends.get(ends.len() / 10).copied().unwrap_or(u64::MAX);
        self.packages.retain(|_, (ended_ms, _)| *ended_ms > cut);
        self.count = self.packages.values().map(|(_, samples)| samples.len()).sum();
    }
}
