//! Requests that come from inside a build, which then waits for them.
//!
//! A command shares its parent's grant, and so does a recursive Nix build that fits in it. Any other
//! sandbox asks for a grant of its own, and shares only if the scheduler finds it stranded.

use crate::feature::{Amounts, CPU, Feature, MEM, Needs};
use crate::scheduler::{Event, Grant, Ticket};
use crate::{Admitted, Declaration, Denial, Governor, Id, KillCause, Sharer, Stage};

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
        Self { id, needs: &grant.ticket.needs, held: &grant.held, groups }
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
        self.has_no_cap_on(name) || (is_named && amount.unwrap_or(0) <= self.held.get(name))
    }

    fn has_no_cap_on(&self, name: &str) -> bool {
        [CPU, MEM].contains(&name) && self.needs.base.amount(name).is_none()
    }
}

impl Governor {
    /// For a process that is part of a build. A grant of its own would let it out of its limits.
    pub(super) fn draw_on(&mut self, parent: Id, needs: &Needs) -> Result<(), Denial> {
        let outer = self.admitted(parent).ok_or(Denial::NoSuchGrant(parent))?;
        if outer.run.is_only_observed() {
            return Ok(());
        }
        let offer = &self.scheduler.offered().offer;
        offer.check(needs).map_err(|misfit| Denial::Never(misfit.to_string()))?;
        Holdings::of(parent, outer.grant).cover(needs).map_err(Denial::Never)?;
        if needs.features().any(|feature| feature.amount.is_some()) {
            self.say(parent, format!("a command inside this build asked for {needs}; it shares this grant, and has no limits of its own"));
        }
        Ok(())
    }

    pub(super) fn parent_in(&self, declaration: &Declaration) -> Option<Id> {
        declaration.parent.or_else(|| {
            let sandbox = declaration.parent_sandbox?;
            let has_it = |it: &Admitted<'_>| {
                it.build.origin.process == Some(sandbox)
                    || it.run.sharers.iter().any(|sharer| sharer.process == sandbox)
            };
            self.all_admitted().find(has_it).map(|it| it.id)
        })
    }

    /// `run -- nix-build X` may hold the room that another client's X waits for, while that one has
    /// the lock on X. The command then counts as one more parent of that sandbox.
    pub(crate) fn set_awaited_by(&mut self, id: Id, mut commands: Vec<Id>) {
        let is_running = |it: &Admitted<'_>| matches!(it.build.stage, Stage::Running(_));
        commands.retain(|command| self.admitted(*command).as_ref().is_some_and(is_running));
        self.change_ticket(id, |ticket| ticket.awaited_by = commands);
    }

    /// Whether a parent's grant guarantees all that the sandbox needs.
    pub(super) fn is_guaranteed_by_parent(&self, id: Id) -> bool {
        self.parent_to_share(id).is_ok_and(|(holdings, wanted)| {
            wanted.features().all(|feature| !holdings.has_no_cap_on(&feature.name))
        })
    }

    /// For a waiting sandbox that is not in the line.
    pub(crate) fn share_or_refuse(&mut self, id: Id) {
        match self.parent_to_share(id).map(|(holdings, _)| holdings.id) {
            Ok(parent) => self.join(id, parent),
            Err(_) if self.kill_command_in_its_way(id).is_some() => {}
            Err(why) => self.refuse(id, why),
        }
    }

    /// A sandbox that no build asked for is not to blame. A command that waits for it, and neither
    /// leaves it room nor can share with it, would have failed by itself as well.
    fn kill_command_in_its_way(&mut self, id: Id) -> Option<()> {
        let build = self.builds.get(&id)?;
        let ticket = build.stage.ticket().filter(|ticket| ticket.parent.is_none())?;
        let command = *ticket.awaited_by.last()?;
        let line = format!(
            "can never finish: it waits for {}, which needs [{}] and has no room beside it; add that to this request",
            build.origin.name, ticket.needs
        );
        // A sandbox that shares its grant would die with it. The command is found again afterwards.
        if self.admitted(command).is_some_and(|it| it.run.sharers.is_empty()) {
            self.kill(command, KillCause::Refusal, line);
        }
        self.change_ticket(id, |ticket| ticket.awaited_by.retain(|other| *other != command));
        Some(())
    }

    /// What a parent of the sandbox holds, and what the sandbox wants of that.
    fn parent_to_share(&self, id: Id) -> Result<(Holdings<'_>, Needs), String> {
        let build = self.builds.get(&id).ok_or("it has ended")?;
        let ticket = build.stage.ticket().ok_or("it has no request")?;
        let is_ours = |wanted: &Feature| {
            wanted.amount.is_some() || self.host.inventory.devices.contains_key(&wanted.name)
        };
        let wanted: Needs = ticket.needs.features().filter(is_ours).collect();
        let parents =
            ticket.parents().filter_map(|id| Some(Holdings::of(id, self.scheduler.grant(id)?)));
        let holdings =
            parents.min_by_key(|it| it.cover(&wanted).is_err()).ok_or("its parent has ended")?;
        holdings.cover(&wanted)?;
        let parent = holdings.id;
        if ticket.parent.is_none() && !self.has_memory_for(parent, ticket) {
            Err(format!("it may not fit in grant {parent}"))
        } else if build.origin.cgroup_owner.is_some() {
            Err(format!(
                "a `uid-range` build cannot share grant {parent}, which leaves it no room; lower the outer request"
            ))
        } else {
            Ok((holdings, wanted))
        }
    }

    /// Whether a build that declares no memory is no worse off under this grant's cap than beside it.
    fn has_memory_for(&self, grant: Id, ticket: &Ticket) -> bool {
        let cap = self.scheduler.grant(grant).and_then(|grant| grant.cap(MEM));
        cap.filter(|_| ticket.is_pooled()).is_none_or(|cap| {
            let is_known_to_fit = ticket.is_known() && ticket.estimate.get(MEM) <= cap;
            is_known_to_fit || cap >= self.scheduler.capacity().get(MEM) / 2
        })
    }

    fn join(&mut self, id: Id, parent: Id) {
        let parents_user = self.builds.get(&parent).and_then(|outer| outer.requester());
        let Some(build) = self.builds.get_mut(&id) else { return };
        let (Some(process), user) = (build.origin.process, build.requester()) else { return };
        let (source, most_tasks) = (build.origin.source, build.origin.daemon_limits.most_tasks);
        build.wait = None;
        build.stage.advance(|stage| match stage {
            Stage::Waiting(ticket) => Stage::Joining { ticket, parent },
            other => other,
        });
        self.change_run(parent, |run| {
            run.sharers.retain(|known| known.process != process);
            let is_anothers = user != parents_user;
            run.sharers.push(Sharer { process, source, is_anothers, most_tasks });
        });
        let name = self.name_of(parent, user);
        let terms = "shares its grant and has no limits of its own";
        self.say(id, format!("{name} waits for this build, which {terms}"));
        self.tell(Event::Ended(id));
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
