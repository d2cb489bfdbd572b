//! The limits around the builds that declare no memory.

use std::io;

use governor::feature::MEM;
use tracing::warn;

use super::Agent;
use crate::cgroup::{Cgroup, Place, cpu_weight};

/// What each limit was last set to. A write is skipped where it would change nothing.
#[derive(Debug, Default)]
pub(super) struct Written {
    memory: Setting,
    weight: Setting,
    /// Whether or not the kernel has taken it.
    wanted_memory: Option<u64>,
}

#[derive(Debug, Default)]
struct Setting {
    value: Option<Option<u64>>,
    is_failing: bool,
}

impl Setting {
    fn set(&mut self, what: &str, value: Option<u64>, write: impl FnOnce() -> io::Result<()>) {
        if self.value == Some(value) {
            return;
        }
        let outcome = write();
        if let (Err(error), false) = (&outcome, self.is_failing) {
            warn!("cannot set the pool's {what} yet: {error}");
        }
        *self = Self { value: outcome.is_ok().then_some(value), is_failing: outcome.is_err() };
    }
}

impl Agent {
    /// The pool gets what the guarantees leave, so an undeclared build can take from none of them.
    pub(super) fn limit_pool(&mut self) {
        self.limit_copies();
        let tree = &self.site.tree;
        let mut offered = self.scheduler.capacity().stated(MEM);
        let (mut guaranteed, mut estimated, mut weight): (u64, u64, u64) = (0, 0, 0);
        let mut outside_pool: Vec<Cgroup> = Vec::new();
        for (id, grant) in self.scheduler.grants() {
            let Some(build) = self.builds.get(&id) else { continue };
            offered = offered
                .filter(|_| !build.is_only_observed())
                .map(|bytes| bytes.max(build.record.memory_offered.unwrap_or(0)));
            if let Some(cap) = grant.cap(MEM) {
                guaranteed = guaranteed.saturating_add(cap);
            } else if build.record.process.is_some() {
                estimated += grant.held.get(MEM);
                weight += cpu_weight(grant.holding.cores.len());
                let is_outside = build.record.place == Some(Place::Own);
                outside_pool.extend(is_outside.then(|| build.cgroup(tree)).flatten());
            }
        }
        // An empty pool keeps its old limit, which spares a declared build the wait for reclaim.
        if weight > 0 {
            let memory = offered.map(|bytes| bytes.saturating_sub(guaranteed).max(estimated));
            self.pool_limits.wanted_memory = memory;
            self.pool_limits
                .memory
                .set("memory limit", memory, || tree.pool().limit_memory(memory));
            self.pool_limits
                .weight
                .set("CPU weight", Some(weight), || tree.pool().set_cpu_weight(weight));
            // A `uid-range` build cannot move into the pool, and is held to its size instead.
            outside_pool.iter().for_each(|cgroup| drop(cgroup.limit_memory(memory)));
        }
    }

    /// Running builds may grow into a larger offer, which must then last as long as they do.
    pub(super) fn promise_memory_offer(&mut self) {
        let offered = self.scheduler.capacity().stated(MEM);
        for build in self
            .builds
            .values_mut()
            .filter(|build| build.is_granted() && build.record.memory_offered < offered)
        {
            build.record.memory_offered = offered;
            self.store.save(&build.record);
        }
    }

    pub(super) fn pool_memory(&self) -> Option<u64> {
        self.pool_limits.wanted_memory.into_iter().chain(self.copies.pool_memory).min()
    }
}
