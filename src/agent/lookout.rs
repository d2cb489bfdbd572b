//! Telling the scheduler what the builds and the rest of the host really use.

use std::time::Duration;

use governor::feature::{CPU, DISK, MIB};
use governor::scheduler::{Event, LATEST_LOOK, Observation, SOONEST_LOOK, Usage};

use super::Agent;
use crate::cgroup::Place;
use crate::host::{self, Headroom};

const LOAD_WINDOW: Duration = Duration::from_secs(1);
/// An average over longer than this says little of the present.
const LONGEST_LOAD_WINDOW: Duration = Duration::from_secs(5);
/// So that not every write to the disk signals a change.
const DISK_STEP: u64 = 64 * MIB;

#[derive(Default)]
pub(super) struct Lookout {
    /// Only while builds of the pool run.
    pub next_glance: Option<Duration>,
    last_look: Duration,
    pool_charge: Option<u64>,
    /// A build has joined the pool since the last look, so the plan does not allow for it.
    has_newcomer: bool,
    /// When the CPU time that was not ours was last read, and that time.
    foreign_time: (Duration, Duration),
    foreign_cores: f64,
}

impl Lookout {
    pub fn expect_growth(&mut self) {
        let soon = host::now() + SOONEST_LOOK;
        self.next_glance = Some(self.next_glance.map_or(soon, |planned| planned.min(soon)));
        self.has_newcomer = true;
    }
}

impl Agent {
    /// Looks, unless it just has.
    pub(super) fn observe(&mut self) {
        if host::now() >= self.lookout.last_look + SOONEST_LOOK {
            self.look();
        }
    }

    /// One small file tells whether the pool has changed enough to be worth a look.
    pub(super) fn glance(&mut self) {
        let (plan, now) = (self.scheduler.plan(), host::now());
        let is_calm = |(before, charge): (u64, u64)| {
            // In a full pool, growth only displaces page cache.
            before.abs_diff(charge) < plan.pool_bytes / 64
                && charge < plan.pool_bytes - plan.pool_bytes / 8
        };
        let charges = self.lookout.pool_charge.zip(self.site.tree.pool().memory_charged());
        if now < self.lookout.last_look + LATEST_LOOK
            && !plan.is_squeezed
            && charges.is_some_and(is_calm)
        {
            let pause = if self.lookout.has_newcomer { SOONEST_LOOK } else { plan.look_again };
            self.lookout.next_glance = Some(now + pause);
        } else {
            self.look();
        }
    }

    pub(super) fn look(&mut self) {
        self.lookout.last_look = host::now();
        if self.scheduler.offered().offer.names(DISK) {
            let free = host::disk_space(crate::config_file::build_directory(&self.settings.config))
                .map_or(0, |(_, free)| free);
            self.feed(Event::DiskFree(free - free % DISK_STEP));
        }
        (self.lookout.next_glance, self.lookout.has_newcomer) = (None, false);
        if self.scheduler.grants().next().is_none() {
            return;
        }
        let seen = self.observation();
        let has_pool = seen
            .builds
            .keys()
            .any(|id| self.scheduler.grant(*id).is_some_and(|grant| grant.request.is_elastic()));
        self.feed(Event::Observed(seen));
        self.carry_out_plan();
        // However long a look takes, it leaves the agent most of its time.
        let (now, pause) = (host::now(), self.scheduler.plan().look_again);
        let planned = has_pool.then(|| now + pause.max((now - self.lookout.last_look) * 2));
        self.lookout.next_glance = self.lookout.next_glance.into_iter().chain(planned).min();
    }

    fn observation(&mut self) -> Observation {
        let (pool, headroom, now) = (self.site.tree.pool(), Headroom::read(), host::now());
        let mut seen = Observation {
            pool_bytes: self.pool_memory().unwrap_or(self.resources.memory_bytes),
            host_room: headroom.map(|headroom| headroom.memory_bytes),
            has_swap: headroom.is_some_and(|headroom| headroom.has_swap),
            ..Observation::default()
        };
        self.lookout.pool_charge = pool.memory_charged();
        let mut tmpfs_in_pool: Option<u64> = None;
        for (id, grant) in self.scheduler.grants() {
            let Some(build) =
                self.builds.get_mut(&id).filter(|build| build.has_confined_processes())
            else {
                continue;
            };
            let cgroup = build.cgroup(&self.site.tree).unwrap_or_default();
            let age = now.saturating_sub(grant.holding.since);
            let usage =
                build.meter.read(&cgroup, age, headroom.is_some_and(|headroom| headroom.uses_swap));
            seen.builds.insert(id, Usage { paused: build.record.paused_by.is_some(), ..usage });
            if build.record.place == Some(Place::Pool) {
                *tmpfs_in_pool.get_or_insert(0) += build.meter.tmpfs;
            }
        }
        if let Some(of_running_builds) = tmpfs_in_pool {
            seen.left_behind =
                pool.memory().map_or(0, |memory| memory.tmpfs.saturating_sub(of_running_builds));
            seen.stalled = pool.memory_stall().unwrap_or(0.0);
            seen.foreign_cores = self.foreign_cores(now);
        }
        seen
    }

    /// Those that other work takes from the offer, once it has filled the cores that are not offered.
    fn foreign_cores(&mut self, now: Duration) -> f64 {
        let (then, before) = self.lookout.foreign_time;
        let times = || host::busy_time().zip(self.site.tree.builds().cpu_time());
        if let Some(((busy, cores), ours)) = (now >= then + LOAD_WINDOW).then(times).flatten() {
            let foreign = busy.saturating_sub(ours);
            let offered = self.scheduler.capacity().stated(CPU).unwrap_or(self.resources.cpu);
            let not_offered = (cores as u64).saturating_sub(offered) as f64;
            let taken = foreign.saturating_sub(before).div_duration_f64(now - then) - not_offered;
            self.lookout.foreign_cores =
                if now - then > LONGEST_LOAD_WINDOW { 0.0 } else { taken.max(0.0) };
            self.lookout.foreign_time = (now, foreign);
        }
        self.lookout.foreign_cores
    }
}
