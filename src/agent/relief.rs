//! Carrying out the pressure ladder's plan. None of this is stored: a new agent undoes it all, and
//! its first look does again what is still needed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use governor::feature::{MEM, spell_rounded};
use governor::scheduler::{Hold, Id, Plan, thin};

use super::build::Build;
use super::{Agent, meter};
use crate::cgroup::{Cgroup, OutOfMemory, Place, Tree};
use crate::host;

/// The processes that run may be spinning until a frozen one answers.
const LONGEST_BENCHING: Duration = Duration::from_secs(600);

/// What has been done to one build.
#[derive(Default)]
pub(super) struct Relief {
    /// And since when.
    pub hold: Option<(Hold, Duration)>,
    is_swapped_out: bool,
    fence: Option<u64>,
    /// When each was frozen. One stays here while it is let run for having waited too long.
    benched: BTreeMap<u32, Duration>,
}

impl Build {
    pub fn is_frozen(&self) -> bool {
        self.record.paused_by.is_some() || self.relief.hold.is_some()
    }

    pub fn settle_freezer(&self, tree: &Tree) -> io::Result<()> {
        let cgroup = self.cgroup(tree).unwrap_or_default();
        if self.is_frozen() { cgroup.freeze() } else { cgroup.thaw() }
    }

    /// Ends the hold, if there is one, and books its time.
    pub fn end_hold(&mut self) {
        if let Some((_, since)) = self.relief.hold.take() {
            self.meter.sample.frozen_ms += host::now().saturating_sub(since).as_millis() as u64;
        }
    }
}

impl Relief {
    /// Returns how many are frozen.
    fn bench(&mut self, cgroup: &Cgroup, room: u64) -> usize {
        let (frozen, now): (BTreeSet<u32>, Duration) =
            (cgroup.benched().into_iter().collect(), host::now());
        let mut busy = meter::processes(cgroup);
        busy.retain(|(pid, _)| frozen.contains(pid) || host::is_busy(*pid));
        let mut wanted = thin(busy, room);
        self.benched.retain(|pid, _| wanted.contains(pid));
        wanted.retain(|pid| now < *self.benched.entry(*pid).or_insert(now) + LONGEST_BENCHING);
        // A process that has just ended is the usual failure, and any other leaves the next rung.
        wanted.retain(|pid| frozen.contains(pid) || cgroup.bench(*pid).is_ok());
        frozen.difference(&wanted).for_each(|pid| cgroup.unbench(*pid));
        wanted.len()
    }
}

impl Agent {
    pub(super) fn carry_out_plan(&mut self) {
        let plan = self.scheduler.plan().clone();
        let elastic = self.scheduler.grants().filter(|(_, grant)| grant.request.is_elastic());
        for id in elastic.map(|(id, _)| id).collect::<Vec<Id>>() {
            self.hold(id, plan.held.get(&id).copied());
            self.relieve(id, &plan);
        }
        plan.kill.into_iter().for_each(|id| self.condemn_for_memory(id, OutOfMemory::Above, "it"));
    }

    fn hold(&mut self, id: Id, wanted: Option<Hold>) {
        let Some(build) = self.builds.get_mut(&id).filter(|build| build.fate.is_none()) else {
            return;
        };
        match (&mut build.relief.hold, wanted) {
            (None, None) => return,
            (Some((hold, _)), Some(wanted)) => return *hold = wanted,
            (None, Some(wanted)) => build.relief.hold = Some((wanted, host::now())),
            (Some(_), None) => build.end_hold(),
        }
        let _ = build.settle_freezer(&self.site.tree);
        if build.is_frozen() {
            self.explain_wait(id)
        } else {
            self.explain_end_of_wait(id, "thawed")
        }
        self.steer_jobs();
    }

    /// A `uid-range` build is not in the pool, and its cgroups are its own to arrange.
    fn relieve(&mut self, id: Id, plan: &Plan) {
        let Some(build) =
            self.builds.get_mut(&id).filter(|build| build.record.place == Some(Place::Pool))
        else {
            return;
        };
        let (cgroup, relief) =
            (build.cgroup(&self.site.tree).unwrap_or_default(), &mut build.relief);
        let fence = plan.fence.filter(|(fenced, _)| *fenced == id).map(|(_, bytes)| bytes);
        let is_close = |(old, new): (u64, u64)| old.abs_diff(new) < plan.pool_bytes / 512;
        if fence != relief.fence
            && !relief.fence.zip(fence).is_some_and(is_close)
            && cgroup.limit_memory(fence).is_ok()
        {
            relief.fence = fence;
        }
        if plan.swap_out.contains(&id) && !relief.is_swapped_out {
            let (cgroup, bytes) = (cgroup.clone(), build.meter.resident);
            tokio::task::spawn_blocking(move || cgroup.swap_out(bytes));
        }
        relief.is_swapped_out =
            relief.hold.is_some() && (relief.is_swapped_out || plan.swap_out.contains(&id));
        if plan.thinned != Some(id) {
            if !std::mem::take(&mut relief.benched).is_empty() {
                cgroup.unbench_all();
            }
        } else if relief.bench(&cgroup, plan.room) > 0
            && !std::mem::replace(&mut build.meter.sample.was_thinned, true)
        {
            let (used, pool) =
                (spell_rounded(MEM, build.meter.resident), spell_rounded(MEM, plan.pool_bytes));
            self.say(id, format!("its largest processes now take turns, since it has mem:{used} of a pool of mem:{pool}; lower its -j, or declare mem"));
        }
    }
}
