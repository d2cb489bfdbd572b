//! Requests that come from inside a build, which then waits for them.
//!
//! A command shares its parent's grant, and so does a recursive Nix build that fits in it. Any other
//! sandbox asks for a grant of its own, and shares only if the scheduler finds it stranded.

use std::fs::File;
use std::iter::successors;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use governor::feature::{Amounts, CPU, Feature, MEM, Needs};
use governor::scheduler::{Grant, Id, Request};

use super::build::{Build, Record, Sharer};
use super::daemon_limits::return_to_daemon;
use super::{Agent, Denial};
use crate::host::Process;
use crate::sandbox::{Requester, is_first_of_its_namespace, lower_build_cores};

/// What a parent has to share.
pub struct Holdings<'a> {
    pub id: Id,
    pub needs: &'a Needs,
    pub held: &'a Amounts,
    /// Those that it is inside now.
    pub groups: Vec<&'a String>,
}

impl<'a> Holdings<'a> {
    fn of(id: Id, grant: &'a Grant) -> Self {
        let groups = grant.holding.groups.iter().collect();
        Self { id, needs: &grant.request.needs, held: &grant.held, groups }
    }

    /// The error says why `wanted` cannot run in this grant.
    pub fn cover(&self, wanted: &Needs) -> Result<(), String> {
        let Self { id, needs, .. } = self;
        wanted.features().find(|wanted| !self.has(wanted)).map_or(Ok(()), |wanted| {
            Err(format!(
                "it needs {wanted}, and runs inside grant {id}, which has only [{needs}]; add it to the outer request"
            ))
        })
    }

    fn has(&self, Feature { group, name, amount }: &Feature) -> bool {
        if group.is_some() {
            return self.needs.has(group.as_deref(), name);
        }
        let is_named = self.needs.base.names(name)
            || self.groups.iter().any(|group| self.needs.has(Some(group), name));
        self.is_elastic_in(name) || (is_named && amount.unwrap_or(0) <= self.held.get(name))
    }

    fn is_elastic_in(&self, name: &str) -> bool {
        [CPU, MEM].contains(&name) && self.needs.base.amount(name).is_none()
    }
}

impl Agent {
    /// For a process that is part of a build. A grant of its own would let it out of its limits.
    pub(super) fn draw_on(&mut self, parent: Id, needs: &Needs) -> Result<(Id, OwnedFd), Denial> {
        if !self.builds.get(&parent).is_some_and(Build::is_only_observed) {
            let offer = &self.scheduler.offered().offer;
            offer.check(needs).map_err(|misfit| Denial::Never(misfit.to_string()))?;
            let grant = self.scheduler.grant(parent).ok_or(Denial::NoSuchGrant(parent))?;
            Holdings::of(parent, grant).cover(needs).map_err(Denial::Never)?;
            if needs.features().any(|feature| feature.amount.is_some()) {
                self.say(parent, format!("a command inside this build asked for {needs}; it shares this grant, and has no limits of its own"));
            }
        }
        Ok((parent, File::open("/dev/null")?.into()))
    }

    /// For a sandbox whose record has its request.
    pub(super) fn place_sandbox(&mut self, id: Id, requester: &Requester) {
        let parent = requester.client.as_ref().and_then(|client| {
            let outside = || requester.is_recursive.then(|| self.build_above(client)).flatten();
            self.site.tree.build_of(client.pid()).or_else(outside).filter(|_| client.is_alive())
        });
        let request = self.builds.get_mut(&id).and_then(|build| build.record.request.as_mut());
        if let Some(request) = request.filter(|it| it.waived.is_none()) {
            request.parent = parent;
        }
        let is_guaranteed = |(holdings, wanted): (Holdings, Needs)| {
            wanted.features().all(|it| !holdings.is_elastic_in(&it.name))
        };
        if requester.is_recursive && self.check_sharing(id).is_ok_and(is_guaranteed) {
            self.share_or_condemn(id);
        } else {
            self.submit_sandbox(id);
        }
    }

    /// For a process whose sandbox runs in its daemon's cgroup, where no cgroup of ours tells.
    fn build_above(&self, process: &Process) -> Option<Id> {
        let mut ancestors = successors(process.parent().ok(), |child| child.parent().ok());
        let sandbox = ancestors.find(|it| is_first_of_its_namespace(it.pid()))?.identity().ok()?;
        let has_it = |record: &&Record| {
            record.process == Some(sandbox) || record.sharers.iter().any(|it| it.process == sandbox)
        };
        self.builds.values().map(|build| &build.record).find(has_it).map(|record| record.id)
    }

    pub(super) fn share_or_condemn(&mut self, id: Id) {
        let shared = match self.check_sharing(id).map(|(holdings, _)| holdings.id) {
            Ok(parent) => {
                self.absorb(id, parent).context("it could not be moved into its parent's grant")
            }
            Err(_) if self.condemn_command_in_its_way(id) => Ok(()),
            Err(error) => Err(error),
        };
        if let Err(error) = shared {
            self.condemn(id, format!("can never run here: {error:#}"));
        }
    }

    /// A sandbox that no build asked for is not to blame. A command that waits for it, and neither
    /// leaves it room nor can share with it, would have failed by itself as well.
    fn condemn_command_in_its_way(&mut self, id: Id) -> bool {
        let Some(record) = self.builds.get(&id).map(|build| &build.record) else { return false };
        let Some(request) = record.request.clone().filter(|it| it.parent.is_none()) else {
            return false;
        };
        let Some((command, others)) = request.awaited_by.split_last() else { return false };
        let line = format!(
            "can never finish: it waits for {}, which needs [{}] and has no room beside it; add that to this request",
            record.name, request.needs
        );
        // A sandbox that shares its grant would die with it. The command is found again afterwards.
        if self.builds.get(command).is_some_and(|it| it.record.live_sharers().next().is_none()) {
            self.condemn(*command, line);
        }
        self.set_awaited_by(id, others.to_vec());
        true
    }

    /// What a parent of the sandbox holds, and what the sandbox wants of that.
    fn check_sharing(&self, id: Id) -> Result<(Holdings<'_>, Needs)> {
        let record = &self.builds.get(&id).context("it has ended")?.record;
        let request = record.request.as_ref().context("it has no request")?;
        let is_ours = |wanted: &Feature| {
            wanted.amount.is_some() || self.inventory.devices.contains_key(&wanted.name)
        };
        let wanted: Needs = request.needs.features().filter(is_ours).collect();
        let parents =
            request.parents().filter_map(|id| Some(Holdings::of(id, self.scheduler.grant(id)?)));
        let holdings =
            parents.min_by_key(|it| it.cover(&wanted).is_err()).context("its parent has ended")?;
        holdings.cover(&wanted).map_err(anyhow::Error::msg)?;
        anyhow::ensure!(
            request.parent.is_some() || self.has_memory_for(holdings.id, request),
            "it may not fit in grant {}",
            holdings.id
        );
        anyhow::ensure!(
            record.cgroup_owner.is_none(),
            "a `uid-range` build cannot share grant {}, which leaves it no room; lower the outer request",
            holdings.id
        );
        Ok((holdings, wanted))
    }

    /// Whether a build that declares no memory is no worse off under this grant's cap than beside it.
    fn has_memory_for(&self, grant: Id, request: &Request) -> bool {
        let cap = self.scheduler.grant(grant).and_then(|grant| grant.cap(MEM));
        cap.filter(|_| request.is_elastic()).is_none_or(|cap| {
            let is_known_to_fit = request.prediction.is_some() && request.estimate.get(MEM) <= cap;
            is_known_to_fit || cap >= self.scheduler.capacity().get(MEM) / 2
        })
    }

    /// Makes the sandbox `id` a part of `parent`, and ends it as a build of its own.
    fn absorb(&mut self, id: Id, parent: Id) -> Result<()> {
        let child = self.builds.get(&id).context("it has ended")?;
        let (source, lobby) =
            (child.record.source, child.cgroup(&self.site.tree).unwrap_or_default());
        let process = child.process.clone().context("it has no process")?;
        let (user, limits) = (child.record.requester(), child.record.daemon_limits.clone());
        let parent_name = self.name_of(parent, user);
        let outer = self.builds.get_mut(&parent).context("its parent has ended")?;
        let sharer = Sharer {
            process: process.identity()?,
            source,
            mounts: Vec::new(),
            is_anothers: user != outer.record.requester(),
            most_tasks: limits.imposed(&self.site.tree).filter_map(|it| it.tasks()).min(),
        };
        // Its daemon's limits cannot be copied into a cgroup that has processes.
        let cgroup = outer.cgroup(&self.site.tree).unwrap_or_default();
        let stays_with_daemon =
            !cgroup.is_usable() || (limits.is_restricted && limits != outer.record.daemon_limits);
        if let Some(cores) = self.scheduler.grant(parent).and_then(|grant| outer.cores(grant)) {
            let _ = lower_build_cores(&process, cores);
        }
        outer.record.sharers.retain(|known| {
            known.process != sharer.process && Process::find(known.process).is_some()
        });
        outer.record.sharers.push(sharer);
        self.enforce_or_kill(parent);
        self.say(id, format!("{parent_name} waits for this build, which shares its grant and has no limits of its own"));
        if stays_with_daemon {
            return_to_daemon(&process, &lobby)?
        } else {
            cgroup.take_all_from(&lobby)?
        }
        self.end(id);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_covers_what_it_holds_and_any_amount_of_what_it_has_no_cap_on() {
        let (needs, test) = (Needs::of("mem:2 kvm test.gpu:1"), "test".to_owned());
        let held = needs.base.counted();
        let outside = Holdings { id: 1, needs: &needs, held: &held, groups: Vec::new() };
        let covered = |holdings: &Holdings, list| holdings.cover(&Needs::of(list)).is_ok();
        assert!(covered(&outside, "mem:2 cpu:64 kvm test.gpu:1"));
        for more in ["mem:3", "gpu:1", "kvm:1", "bench.gpu:1"] {
            assert!(!covered(&outside, more), "{more}");
        }
        let held = needs.peak();
        assert!(covered(&Holdings { held: &held, groups: vec![&test], ..outside }, "gpu:1"));
    }
}
