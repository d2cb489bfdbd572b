//! What the enforcer repeats while builds run, since nothing tells it when that is needed.

use std::collections::BTreeSet;
use std::time::Duration;

use governor::{Goal, Id};

use super::{Build, Enforcer};
use crate::cgroup::Cgroup;
use crate::host;

/// How often lost job tokens are replaced, and what the kernel or a full disk refused is tried
/// again.
const SLOW: Duration = Duration::from_secs(1);
/// The interval while builds share job slots, or one still uses something of a group that it has
/// left.
const QUICK: Duration = Duration::from_millis(200);
/// A build can make the chores slow, so the next wait is longer by this many times what they took.
const PARTS_OF_TIME: u32 = 4;

#[derive(Default)]
pub(super) struct Chores {
    /// `active` builds run, or are not stored yet. `sharing` ones have no cores of their own, and
    /// `leaving` ones have left a group that is not returned yet.
    active: BTreeSet<Id>,
    sharing: BTreeSet<Id>,
    leaving: BTreeSet<Id>,
    /// Cgroups that were still busy when their builds ended.
    leftovers: Vec<Cgroup>,
    last_quick: Duration,
    last_slow: Duration,
}

impl Chores {
    /// For a build that has just been repaired.
    pub fn note(&mut self, build: &Build) {
        if self.active.is_empty() && self.leftovers.is_empty() {
            (self.last_quick, self.last_slow) = (host::now(), host::now());
        }
        let run = if let Goal::Run(wanted) = &build.goal { Some(wanted) } else { None };
        for (set, belongs) in [
            (&mut self.active, run.is_some() || !build.is_saved()),
            (&mut self.sharing, run.is_some_and(|run| !run.limits.owns_cores)),
            (&mut self.leaving, run.is_some_and(|run| !run.left_groups.is_empty())),
        ] {
            let _ = if belongs { set.insert(build.id()) } else { set.remove(&build.id()) };
        }
    }

    pub fn forget(&mut self, id: Id, busy: Vec<Cgroup>) {
        for set in [&mut self.active, &mut self.sharing, &mut self.leaving] {
            set.remove(&id);
        }
        self.leftovers.extend(busy);
    }

    fn next(&self) -> Option<Duration> {
        let is_quick = self.sharing.len() > 1 || !self.leaving.is_empty();
        let is_idle = self.active.is_empty() && self.leftovers.is_empty();
        (!is_idle).then(|| self.last_quick + if is_quick { QUICK } else { SLOW })
    }
}

impl Enforcer {
    /// Does those that are due, and returns when the next will be.
    pub(super) fn do_chores(&mut self) -> Option<Duration> {
        let now = host::now();
        if now < self.chores.next()? {
            return self.chores.next();
        }
        let is_slow_due = now >= self.chores.last_slow + SLOW;
        if is_slow_due {
            self.chores.leftovers.retain(|cgroup| cgroup.remove().is_err());
            self.limit_pool();
            self.limit_swap();
        }
        for id in if is_slow_due { self.chores.active.clone() } else { self.chores.leaving.clone() }
        {
            if let Some(build) = self.builds.get_mut(&id).filter(|_| is_slow_due) {
                build.end_if_abandoned();
                build.audit_tokens(&self.site);
                build.save(&mut self.site.store);
            }
            self.repair(id);
        }
        self.tend_jobservers();
        self.chores.last_quick = now + (host::now() - now) * PARTS_OF_TIME;
        if is_slow_due {
            self.chores.last_slow = self.chores.last_quick;
        }
        self.chores.next()
    }
}
