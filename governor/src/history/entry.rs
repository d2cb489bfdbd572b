//! One finished build.

use super::{JobSample, Outcome, Sample, Shortages};
use crate::Source;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    /// Rises with the time of the end.
    pub id: u64,
    pub name: String,
    /// Empty for a build that nothing is learnt from.
    pub package: String,
    pub variant: u32,
    pub source: String,
    pub user: u32,
    /// Empty for a build of this host.
    pub learned_from: String,
    /// Since 1970.
    pub ended_ms: u64,
    /// In line. This alone is what a build has "waited"; time that it is frozen is in its sample.
    pub wait_ms: u64,
    /// What was set aside for it, and whether that was a declaration or an estimate.
    /// A build that is only observed has what it declared here.
    pub granted_bytes: u64,
    pub was_declared: bool,
    pub offered_bytes: u64,
    pub offered_cores: u64,
    pub sample: Sample,
    pub profile: Vec<Point>,
    /// The largest and the longest by turns.
    pub jobs: Vec<JobSample>,
    /// Present for a build that was only observed.
    pub observed: Option<Shortages>,
}

/// Milliseconds since admission, MiB in use then, and milliseconds of CPU time so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point(pub u64, pub u64, pub u64);

/// Builds with the same key are sized from each other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub package: String,
    pub source: String,
    /// A daemon's packages are the same for everybody. A client's names are its own.
    pub owner: Option<u32>,
    /// A digest of what it is built for and with. A new variant begins as the last one that was built.
    pub variant: u32,
}

impl Key {
    pub fn new(source: &str, user: u32, package: &str) -> Self {
        Self {
            package: package.to_owned(),
            source: source.to_owned(),
            owner: (source == Source::Client.name()).then_some(user),
            variant: 0,
        }
    }
}

impl Entry {
    pub fn key(&self) -> Option<Key> {
        let key = Key { variant: self.variant, ..Key::new(&self.source, self.user, &self.package) };
        (!self.package.is_empty()).then_some(key)
    }

    /// Its package, if it has one.
    pub fn known_as(&self) -> &str {
        if self.package.is_empty() { &self.name } else { &self.package }
    }

    pub fn has_run(&self) -> bool {
        self.sample.outcome != Outcome::NeverStarted
    }

    /// A try that was restarted goes on in a later entry, and the two are one build.
    pub fn is_last_try(&self) -> bool {
        self.sample.outcome != Outcome::Restarted
    }

    /// Only a build that was not held to its `mem` can have.
    pub fn has_passed_its_cap(&self) -> bool {
        self.observed.is_some() && self.was_declared && self.sample.peak_bytes > self.granted_bytes
    }

    pub fn started_ms(&self) -> u64 {
        self.ended_ms.saturating_sub(self.sample.duration_ms)
    }

    pub fn arrived_ms(&self) -> u64 {
        self.started_ms().saturating_sub(self.wait_ms)
    }
}
