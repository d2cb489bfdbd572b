//! The limits around all builds, and around those that declare no memory.

use std::io;

use tracing::warn;

use super::Agent;
use crate::cgroup::Limits;
use crate::feature::{CPU, MEM};

/// What each limit was last set to. A write is skipped where it would change nothing.
#[derive(Debug, Default)]
pub(super) struct Written {
    all_memory: Setting,
    all_cpu: Setting,
    pool_memory: Setting,
    pool_weight: Setting,
}

#[derive(Debug, Default)]
struct Setting {
    value: Option<Option<u64>>,
    is_failing: bool,
}

impl Setting {
    fn set(
        &mut self,
        what: &str,
        value: Option<u64>,
        write: impl FnOnce(Option<u64>) -> io::Result<()>,
    ) {
        if self.value == Some(value) {
            return;
        }
        let outcome = write(value);
        if let (Err(error), false) = (&outcome, self.is_failing) {
            warn!("cannot set {what} yet: {error}");
        }
        *self = Self { value: outcome.is_ok().then_some(value), is_failing: outcome.is_err() };
    }
}

impl Agent {
    /// The pool gets what the guarantees leave, so an undeclared build can take from none of them.
    pub(super) fn limit_pool(&mut self) {
        let offer = &self.scheduler.offered().offer;
        let mut memory = offer.amount(MEM);
        let (mut guaranteed, mut estimated, mut weight): (u64, u64, u64) = (0, 0, 0);
        for (id, grant) in self.scheduler.grants() {
            let record = self.builds.get(&id).map(|build| &build.record);
            memory = memory.map(|bytes| {
                bytes.max(record.and_then(|record| record.memory_offered).unwrap_or(0))
            });
            if let Some(cap) = grant.cap(MEM) {
                guaranteed = guaranteed.saturating_add(cap);
            } else if record.is_some_and(|record| record.process.is_some()) {
                estimated += grant.held.get(MEM);
                weight +=
                    Limits { cores: grant.holding.cores.clone(), ..Limits::default() }.cpu_weight();
            }
        }
        let pool_memory = memory.map(|bytes| bytes.saturating_sub(guaranteed).max(estimated));
        let all_cpu =
            offer.amount(CPU).filter(|offered| *offered < self.resources.cores.len() as u64);
        let (tree, written) = (&self.site.tree, &mut self.pool_limits);
        let all_memory = pool_memory.map(|bytes| bytes.saturating_add(guaranteed));
        written
            .all_memory
            .set("the builds' memory limit", all_memory, |bytes| tree.builds().limit_memory(bytes));
        written
            .all_cpu
            .set("the builds' CPU quota", all_cpu, |cores| tree.builds().limit_cpu(cores));
        // An empty pool keeps its old limit, which spares a declared build the wait for reclaim.
        if weight > 0 {
            written.pool_memory.set("the pool's memory limit", pool_memory, |bytes| {
                tree.pool().limit_memory(bytes)
            });
            written
                .pool_weight
                .set("the pool's CPU weight", Some(weight), |_| tree.pool().set_cpu_weight(weight));
        }
    }

    pub(super) fn pool_memory(&self) -> Option<u64> {
        self.pool_limits.pool_memory.value.flatten()
    }
}
