//! The limits around builds: the pool's, and the copies of their daemons' limits.
//!
//! A daemon's limits have one copy for its builds in the pool, and one for those outside it. The
//! two copies divide the limits between them.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use governor::{HostTarget, Input, Location, Record};
use tracing::warn;

use super::Enforcer;
use crate::cgroup::Remainder;
use crate::host;

/// The operator may change a daemon's limit while builds run.
const REREAD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Pool {
    target: HostTarget,
    /// What the pool's cgroup was last set to. The kernel may refuse that for a while.
    written: Option<governor::Pool>,
    is_failing: bool,
    /// The host's swap, when the pool was last given its share.
    swap_bytes: Option<u64>,
    /// When the copies are to be written again. Absent while there are none.
    copies_due: Option<Duration>,
    cap: Option<u64>,
}

impl Enforcer {
    pub(super) fn set_host_target(&mut self, target: HostTarget) {
        if target.steering != self.site.store.host().steering {
            self.site.store.update_host(|host| host.steering = target.steering.clone());
        }
        if target.copies != self.pool.target.copies {
            self.pool.copies_due = Some(Duration::ZERO);
        }
        self.pool.target = target;
        self.limit_pool_itself();
    }

    pub(super) fn limit_pool(&mut self) {
        self.limit_pool_itself();
        if self.pool.copies_due.is_some_and(|due| host::now() >= due) {
            self.site.tree.remove_empty_copies();
            self.limit_copies();
        }
    }

    /// Gives the pool its share of the swap. With no swap it has no limit, since some may be added
    /// at any time.
    pub(super) fn limit_swap(&mut self) {
        let all = host::swap_bytes();
        let most = if all == 0 { u64::MAX } else { host::pools_share_of_swap(all) };
        if self.pool.swap_bytes != Some(all) && self.site.tree.pool().limit_swap(most).is_ok() {
            self.pool.swap_bytes = Some(all);
        }
    }

    /// For a subtree that may be new.
    pub(super) fn rewrite_pool(&mut self) {
        (self.pool.written, self.pool.swap_bytes) = (None, None);
        self.limit_pool();
    }

    /// For a build that is about to go to its location.
    pub(super) fn copy_daemon_limits(&mut self, record: &Record) -> io::Result<()> {
        let cgroups = &record.origin.daemon_limits.cgroups;
        let location =
            record.location().filter(|it| *it != Location::Daemon && !cgroups.is_empty());
        let Some(location) = location else { return Ok(()) };
        self.site.tree.make_copies(location, cgroups)?;
        let mut failures = self.limit_copies().into_iter();
        let own = failures.find(|((at, copied), _)| *at == location && cgroups.starts_with(copied));
        own.map_or(Ok(()), |(_, error)| Err(error))
    }

    fn limit_pool_itself(&mut self) {
        let (pool, cgroup) = (&mut self.pool, self.site.tree.pool());
        let Some(wanted) = pool.target.pool.filter(|it| Some(*it) != pool.written) else { return };
        let before = pool.written.take();
        let mut outcome = cgroup.set_cpu_weight(wanted.cpu_weight);
        if before.is_none_or(|before| before.memory_bytes != wanted.memory_bytes) {
            outcome = outcome.and(cgroup.limit_memory(wanted.memory_bytes));
        }
        if before.is_none_or(|before| before.tripwire_bytes != wanted.tripwire_bytes) {
            outcome = outcome.and(cgroup.set_tripwire(wanted.tripwire_bytes));
        }
        if let (Err(error), false) = (&outcome, pool.is_failing) {
            warn!("cannot set the pool's limits yet: {error}");
        }
        (pool.written, pool.is_failing) = (outcome.is_ok().then_some(wanted), outcome.is_err());
    }

    /// Returns the failures.
    fn limit_copies(&mut self) -> BTreeMap<(Location, Vec<PathBuf>), io::Error> {
        let (tree, copies) = (&self.site.tree, &self.pool.target.copies);
        let (mut failures, mut cap) = (BTreeMap::new(), None::<u64>);
        for (name @ (location, copied), own) in copies {
            let Some(original) = copied.last() else { continue };
            let is_pool = *location == Location::Pool;
            let other = if is_pool { Location::Own } else { Location::Pool };
            let others = copies.get(&(other, copied.clone()));
            let remainder = others.map_or_else(Remainder::default, |others| Remainder {
                // As with the offer, the pool gets what the guarantees leave.
                memory_taken: if is_pool { others.memory_bytes } else { 0 },
                tasks_taken: tree.copy(other, copied).tasks_running(),
                has_half_the_rates: true,
            });
            let copy = tree.copy(*location, copied);
            let written = copy.copy_limits_of(original, remainder);
            if let Err(error) = written.and_then(|()| copy.set_cpu_weight(own.cpu_weight)) {
                failures.insert(name.clone(), error);
            }
            if own.are_whole_pool {
                let memory = tree.root.imposed_on(original).memory();
                let left = memory.map(|bytes| bytes.saturating_sub(remainder.memory_taken));
                cap = cap.into_iter().chain(left).min();
            }
        }
        self.pool.copies_due = (!copies.is_empty()).then(|| host::now() + REREAD);
        if std::mem::replace(&mut self.pool.cap, cap) != cap {
            self.threads.tell(Input::PoolCapped(cap));
        }
        failures
    }
}
