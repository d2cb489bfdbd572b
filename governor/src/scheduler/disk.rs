//! One file system, and who gives way when it is about to fill.
//!
//! Nothing slows a writer down at the end of a disk, so there is a margin, which grows with the speed
//! at which the disk fills. Inside it one build, the *keeper*, goes on. The others that have files
//! there are restarted, or else frozen while they write. A build that declares `disk` is left alone.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{FASTEST_GROWTH_PER_SECOND, Id, LATEST_LOOK, SOONEST_LOOK};
use crate::feature::MIB;

/// More than a writer adds between two looks.
const LEAST_MARGIN: u64 = 64 * MIB;
/// About what it takes to measure a build, stop it and wipe it.
const TIME_TO_REACT: Duration = Duration::from_millis(500);
/// A daemon removes a build directory at once, unless it is to keep it.
const LONGEST_REMOVAL: Duration = Duration::from_secs(10);
/// No more builds than this are assumed to write at full speed at once.
const MOST_FAST_WRITERS: u64 = 4;
/// With less room than this many margins, builds' files are measured as often as possible.
const NEARLY_FULL_MARGINS: u64 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Space {
    pub size: u64,
    pub free: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Disk {
    pub space: Space,
    read_at: Duration,
    /// How far its free space has fallen over about the last `TIME_TO_REACT`.
    fall: f64,
    /// The files of ended builds that are still there, and when to stop waiting for them.
    leaving: (u64, Duration),
}

/// A running sandbox that works on it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Writer {
    pub id: Id,
    pub bytes: u64,
    /// What it was admitted for.
    pub expected: u64,
    pub is_declared: bool,
    pub is_writing: bool,
    pub can_restart: bool,
    pub can_freeze: bool,
    pub is_restarting: bool,
    /// It waits for something else, which another writer may have.
    pub is_stopped: bool,
    pub was_frozen: bool,
    /// What a restart would lose.
    pub work: Duration,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct DiskPlan {
    pub restart: Option<Id>,
    pub frozen: BTreeSet<Id>,
    /// Absent while it could not fill before an ordinary look.
    pub look_again: Option<Duration>,
    pub is_nearly_full: bool,
}

impl Disk {
    /// Sizes are rounded down to a multiple of this, so that not every write is a change.
    pub fn step(&self) -> u64 {
        MIB << (self.space.free / 128 / MIB).clamp(1, 64).ilog2()
    }

    pub fn in_steps(&self, bytes: u64) -> u64 {
        bytes - bytes % self.step()
    }

    pub fn leaving(&self) -> u64 {
        self.in_steps(self.leaving.0)
    }

    pub fn observe(&mut self, space: Space, now: Duration) {
        let (before, then) = (std::mem::replace(&mut self.space, space), self.read_at);
        let elapsed = now.saturating_sub(then).div_duration_f64(TIME_TO_REACT);
        self.fall = (self.fall + before.free.saturating_sub(space.free) as f64) / (1.0 + elapsed);
        let (bytes, deadline) = self.leaving;
        let freed = space.free.saturating_sub(before.free);
        self.leaving.0 = if now < deadline { bytes.saturating_sub(freed) } else { 0 };
        self.read_at = now;
    }

    pub fn await_removal(&mut self, bytes: u64, now: Duration) {
        if bytes >= self.step() {
            self.leaving = (self.leaving.0 + bytes, now + LONGEST_REMOVAL);
        }
    }

    pub fn next_look_for_removal(&self) -> Option<Duration> {
        (self.leaving() > 0).then_some(LATEST_LOOK / 4)
    }

    pub fn plan(&self, writers: &[Writer]) -> DiskPlan {
        let (declared, mut large): (Vec<&Writer>, Vec<&Writer>) =
            writers.iter().partition(|it| it.is_declared);
        let promised: u64 = declared.iter().map(|it| it.expected.saturating_sub(it.bytes)).sum();
        let room = self.space.free.saturating_sub(promised);
        let all = room + large.iter().map(|it| it.bytes).sum::<u64>();
        let least_margin = LEAST_MARGIN.min(all / 8).max(self.step());
        let margin = least_margin.max((self.fall as u64).min(all / 2));
        large.retain(|it| it.bytes >= self.step());
        let restarting = large.iter().filter(|it| it.is_restarting).map(|it| it.bytes);
        let returning = self.leaving() + restarting.sum::<u64>();
        large.retain(|it| !it.is_restarting);

        // There is no keeper while a declared build runs, since that will return what it has.
        let keeper =
            large.iter().filter(|it| !it.is_stopped && declared.iter().all(|it| it.is_stopped));
        let keeper = keeper.max_by_key(|it| match it.can_restart {
            true => (false, it.expected >= all, 0, it.work),
            false => (true, false, it.bytes, it.work),
        });
        let is_follower = |it: &Writer| keeper.is_none_or(|keeper| keeper.id != it.id);
        let is_short = room + returning < margin && writers.iter().any(|it| it.is_writing);
        let yielding = large.iter().filter(|it| is_short && it.can_restart && is_follower(it));
        let restart = yielding.min_by_key(|it| it.work).map(|it| it.id);

        let must_stop = |it: &Writer| {
            let is_unforeseen = it.bytes > it.expected;
            let for_keeper = keeper.filter(|_| is_unforeseen).map_or(0, |keeper| keeper.bytes);
            let mark = match is_follower(it) && !it.can_restart {
                true => margin.max(for_keeper),
                // A wipe takes time, and the next look may come late.
                false if returning > 0 || restart.is_some() => margin,
                false => 0,
            };
            // It is thawed only well clear of the mark, or it would flutter there.
            if it.was_frozen { room < 2 * mark } else { it.is_writing && room < mark }
        };
        let frozen = large.iter().filter(|it| it.can_freeze && Some(it.id) != restart);
        let speed = FASTEST_GROWTH_PER_SECOND * (writers.len() as u64).clamp(1, MOST_FAST_WRITERS);
        let time = Duration::from_secs_f64(room.saturating_sub(least_margin) as f64 / speed as f64);
        let for_writers = (writers.len() > 1 && time < LATEST_LOOK).then(|| time.max(SOONEST_LOOK));
        DiskPlan {
            restart,
            frozen: frozen.filter(|it| must_stop(it)).map(|it| it.id).collect(),
            look_again: for_writers.into_iter().chain(self.next_look_for_removal()).min(),
            is_nearly_full: writers.len() > 1 && room < NEARLY_FULL_MARGINS * margin,
        }
    }
}
