//! What finished builds used, and what that says of the next.

mod entry;
mod estimate;
mod foreign;
mod jobs;
mod pace;
mod package;
mod recent;
mod role;
mod sample;
mod shortage;
mod verdict;

pub use entry::{Entry, Key, Point};
pub use estimate::{
    DEFAULT_ESTIMATE, SAMPLES_USED, add_sample, estimate_disk, estimate_memory, estimate_vms,
    had_all, is_outgrown, since_last_success, with_margin,
};
pub use jobs::{JOBS_KEPT, JobSample, Shape};
pub(crate) use jobs::{JobHistory, Usual};
pub(crate) use pace::{Pace, Progress};
pub use package::{package_of, pattern_for};
pub use recent::Recent;
pub use role::Role;
pub use sample::{Outcome, Sample};
pub(crate) use shortage::note_shortage;
pub use shortage::{Shortages, Spell};
pub use verdict::{Episode, Findings};

/// The most builds that are remembered.
pub const MAX_ENTRIES: usize = 50_000;
