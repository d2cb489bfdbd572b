//! The samples that each package is sized by.

use std::collections::BTreeMap;

use super::{Entry, Key, MAX_ENTRIES, SAMPLES_USED, Sample, add_sample};

#[derive(Clone, Debug, Default)]
pub struct Recent {
    /// When the newest build ended, and the samples, newest first.
    packages: BTreeMap<Key, (u64, Vec<Sample>)>,
    count: usize,
}

impl Recent {
    /// Newest first.
    pub fn samples(&self, key: &Key) -> &[Sample] {
        let successes = |all: &[Sample]| all.iter().filter(|it| it.is_complete()).count();
        // Anyone can make a variant, so one that has been built twice counts for more.
        let last_built = || {
            let [first, last] = [0, u32::MAX].map(|variant| Key { variant, ..key.clone() });
            let variants = self.packages.range(first..=last).map(|(_, it)| it);
            variants.max_by_key(|(ended_ms, samples)| (successes(samples).min(2), *ended_ms))
        };
        self.packages.get(key).or_else(last_built).map_or(&[], |(_, samples)| samples)
    }

    pub fn add(&mut self, entry: &Entry) {
        let Some(key) = entry.key().filter(|_| entry.sample.is_telling()) else { return };
        // News of another host can come late, and must not pass for the last word.
        let later = self.packages.get_mut(&key).filter(|(ended_ms, _)| *ended_ms > entry.ended_ms);
        if let Some((_, samples)) = later.filter(|_| !entry.learned_from.is_empty()) {
            if entry.sample.is_complete() && samples.len() < SAMPLES_USED {
                samples.push(entry.sample);
                self.count += 1;
            }
            return;
        }
        // One that was cut short can only raise the estimate that its variant began with.
        if !entry.sample.is_complete() && !self.packages.contains_key(&key) {
            let inherited = self.samples(&key).to_vec();
            self.count += inherited.len();
            self.packages.insert(key.clone(), (0, inherited));
        }
        let (ended_ms, samples) = self.packages.entry(key).or_default();
        self.count -= samples.len();
        add_sample(samples, entry.sample);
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
