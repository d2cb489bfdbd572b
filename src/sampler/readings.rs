//! Taking samples of what the builds and the rest of the host use.

use std::time::Duration;

use governor::scheduler::{JobReading, LATEST_LOOK, SOONEST_LOOK};
use governor::{Input, Location, Readings};

use super::Sampler;
use crate::host::{self, Headroom};
use crate::message::Message;

const LOAD_WINDOW: Duration = Duration::from_secs(1);
/// An average over longer than this says little of the present.
const LONGEST_LOAD_WINDOW: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Schedule {
    pub next_round: Duration,
    pub next_slow_round: Duration,
    last_sample: Duration,
    /// When the pool's total was last read, and how long to rest after that at least.
    last_check: (Duration, Duration),
    /// The pool's total at the last sample.
    pool_charge: Option<u64>,
    /// A build has joined the pool since the last sample, so the plan does not allow for it.
    has_newcomer: bool,
    /// When the CPU time that was not ours was last read, and that time.
    foreign_time: (Duration, Duration),
    foreign_cores: (f64, u64),
}

impl Schedule {
    pub fn expect_growth(&mut self, is_in_pool: bool) {
        if is_in_pool && !std::mem::replace(&mut self.has_newcomer, true) {
            self.last_check.0 = host::now();
        }
    }
}

impl Sampler {
    pub(super) fn send_after_sample(&mut self, message: Message) {
        if host::now() >= self.schedule.last_sample + SOONEST_LOOK {
            let sample = self.sample();
            self.threads.tell(sample);
        }
        self.threads.to_loop(message);
    }

    /// One small file tells whether the pool has changed enough to be worth a sample. Returns when
    /// to read it next.
    pub(super) fn watch_pool(&mut self) -> Option<Duration> {
        if host::now() < self.next_check()? {
            return self.next_check();
        }
        let charges = self.schedule.pool_charge.zip(self.tree.pool().memory_charged());
        // A nearly full pool is never calm: growth there displaces page cache, and leaves the total
        // as it is.
        let is_calm = self.plan.pool_bytes.zip(charges).is_some_and(|(pool, (before, charge))| {
            before.abs_diff(charge) < pool / 64 && charge < pool - pool / 8
        });
        if is_calm
            && self.plan.sample_pause.is_none()
            && host::now() < self.schedule.last_sample + LATEST_LOOK
        {
            self.schedule.last_check = (host::now(), Duration::ZERO);
        } else {
            let sample = self.sample();
            self.threads.tell(sample);
        }
        self.next_check()
    }

    fn next_check(&self) -> Option<Duration> {
        let (last, rest) = self.schedule.last_check;
        let planned = self.plan.pause.into_iter().chain(self.plan.sample_pause).min()?;
        Some(last + rest.max(if self.schedule.has_newcomer { SOONEST_LOOK } else { planned }))
    }

    pub(super) fn sample(&mut self) -> Input {
        let (now, pool) = (host::now(), self.tree.pool());
        let headroom = (!self.running.is_empty()).then(Headroom::read).flatten();
        let disks = self.disks.iter().map(|(mount_point, directory)| {
            (mount_point.clone(), host::disk_space(directory).unwrap_or_default())
        });
        let mut readings = Readings {
            host_room: headroom.map(|headroom| headroom.memory_bytes),
            has_swap: headroom.is_some_and(|headroom| headroom.has_swap),
            disks: disks.collect(),
            ..Readings::default()
        };
        let mut tmpfs_in_pool: Option<u64> = None;
        for (id, build) in &mut self.running {
            let may_be_swapped = headroom.is_some_and(|headroom| headroom.uses_swap);
            let jobs = build.jobs.iter_mut().map(|(pid, job)| (*pid, job.usage.read(*pid, now)));
            let jobs: Vec<(u32, JobReading)> = jobs.collect();
            let is_urgent = self.plan.could_fill_disk;
            build.meter.read_files(|files| files.read(&readings.disks, is_urgent));
            let reading = build.meter.read(&build.cgroup, build.age(), may_be_swapped, &jobs);
            readings.jobs.extend(jobs);
            readings.builds.insert(*id, reading);
            if build.record.location() == Some(Location::Pool) {
                *tmpfs_in_pool.get_or_insert(0) += build.meter.tmpfs;
            }
        }
        self.schedule.pool_charge = tmpfs_in_pool.and_then(|_| pool.memory_charged());
        if let Some(of_running_builds) = tmpfs_in_pool {
            let tmpfs = pool.memory().unwrap_or_default().tmpfs;
            readings.left_behind = tmpfs.saturating_sub(of_running_builds);
            readings.stalled = pool.memory_stall().unwrap_or(0.0);
            (readings.foreign_cores, readings.all_cores) = self.foreign_cores(now);
        }
        // However long a sample takes, it leaves the thread most of its time.
        self.schedule.last_check = (host::now(), (host::now() - now) * 2);
        (self.schedule.last_sample, self.schedule.has_newcomer) = (now, false);
        Input::Sampled(readings)
    }

    fn foreign_cores(&mut self, now: Duration) -> (f64, u64) {
        let (then, before) = self.schedule.foreign_time;
        let times = || host::busy_time().zip(self.tree.builds().cpu_time());
        if let Some(((busy, cores), ours)) = (now >= then + LOAD_WINDOW).then(times).flatten() {
            let foreign = busy.saturating_sub(ours);
            let taken = foreign.saturating_sub(before).div_duration_f64(now - then);
            let is_recent = now - then <= LONGEST_LOAD_WINDOW;
            self.schedule.foreign_cores = (if is_recent { taken } else { 0.0 }, cores as u64);
            self.schedule.foreign_time = (now, foreign);
        }
        self.schedule.foreign_cores
    }
}
