//! When to measure a build's files.
//!
//! That takes as long as `du`, so it is done on another thread, and only after the free space of its
//! disks has moved. It then rests in proportion, so a large tree costs no more than a small one.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use governor::Workplace;
use governor::feature::MIB;
use governor::scheduler::Space;

use crate::host::{self, Process, lock};
use crate::sandbox::Written;

/// The rest after a measurement, as a multiple of the time that it took. `HURRIED_REST` applies
/// while a disk could fill.
const REST: u32 = 50;
const HURRIED_REST: u32 = 2;
const SHORTEST_REST: Duration = Duration::from_millis(400);
/// Files are measured this often even if the free space has not moved, since one build may remove
/// as much as another writes.
const LONGEST_TRUST: Duration = Duration::from_secs(30);
/// The last measurement holds up the sampler and the build's daemon.
const MOST_FILES_AT_THE_END: usize = 5000;

pub(super) struct Files {
    written: Arc<Written>,
    disks: [String; 2],
    /// The free space on each disk when the last measurement began.
    free: [u64; 2],
    last: Arc<Mutex<Measurement>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Measurement {
    bytes: [u64; 2],
    took: Duration,
    /// Absent while another is under way.
    ended: Option<Duration>,
}

impl Measurement {
    fn is_due(&self, has_moved: bool, is_urgent: bool, now: Duration) -> bool {
        let usual = SHORTEST_REST.max(self.took * REST);
        let rest = match is_urgent {
            _ if !has_moved => usual.max(LONGEST_TRUST),
            true => self.took * HURRIED_REST,
            false => usual,
        };
        self.ended.is_some_and(|ended| now >= ended + rest)
    }
}

impl Files {
    /// The build is taken to have had no files when it was `admitted`.
    pub fn new(sandbox: &Process, workplace: &Workplace, admitted: Duration) -> Option<Self> {
        let written = Arc::new(Written::pin(sandbox, workplace).ok()?);
        let last =
            Arc::new(Mutex::new(Measurement { ended: Some(admitted), ..Default::default() }));
        let free = workplace.disks.each_ref().map(|disk| free_on(disk));
        Some(Self { written, disks: workplace.disks.clone(), free, last })
    }

    /// As last measured.
    pub fn read(&mut self, disks: &BTreeMap<String, Space>, is_urgent: bool) -> [u64; 2] {
        let free = self.disks.each_ref().map(|disk| disks.get(disk).map_or(0, |it| it.free));
        let mut last = lock(&self.last);
        if last.is_due(self.has_moved(free), is_urgent, host::now()) {
            (self.free, last.ended) = (free, None);
            let (written, result) = (self.written.clone(), self.last.clone());
            tokio::task::spawn_blocking(move || {
                let (began, bytes) = (host::now(), written.measure(usize::MAX));
                let ended = host::now();
                *lock(&result) = Measurement { bytes, took: ended - began, ended: Some(ended) };
            });
        }
        last.bytes
    }

    /// For a build that has ended.
    pub fn finish(&mut self) -> [u64; 2] {
        let free = self.disks.each_ref().map(|disk| free_on(disk));
        let earlier = *lock(&self.last);
        let is_stale = self.has_moved(free) || earlier.ended.is_none();
        let found = if is_stale { self.written.measure(MOST_FILES_AT_THE_END) } else { [0; 2] };
        let bytes = [0, 1].map(|part| found[part].max(earlier.bytes[part]));
        self.last = Arc::new(Mutex::new(Measurement { bytes, ended: None, ..earlier }));
        bytes
    }

    fn has_moved(&self, free: [u64; 2]) -> bool {
        free.into_iter().zip(self.free).any(|(now, before)| now.abs_diff(before) >= MIB)
    }
}

fn free_on(mount_point: &str) -> u64 {
    host::disk_space(mount_point.as_ref()).unwrap_or_default().free
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_tree_takes_a_fiftieth_of_the_time_at_most() {
        let seconds = Duration::from_secs;
        let last = Measurement { bytes: [0; 2], took: seconds(3), ended: Some(seconds(0)) };
        let due_at = |has_moved, is_urgent| {
            (0..).find(|now| last.is_due(has_moved, is_urgent, seconds(*now))).unwrap()
        };
        assert_eq!([due_at(true, false), due_at(false, true), due_at(true, true)], [150, 150, 6]);
        assert!(!Measurement { ended: None, ..last }.is_due(true, true, seconds(999)));
    }
}
