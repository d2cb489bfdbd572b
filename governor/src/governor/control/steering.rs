//! What a person does to one build: resizing and cancelling.

use std::time::Duration;

use super::{Done, Lifetime};
use crate::feature::{Amounts, CPU, Feature, MEM, Needs};
use crate::history::with_margin;
use crate::scheduler::{Event, Overrides};
use crate::text::join;
use crate::{Admitted, Caller, Denial, Governor, Id, KillCause, Terms};

impl Governor {
    pub(crate) fn resize(
        &mut self,
        caller: &Caller,
        id: Id,
        to: &[String],
        time: Lifetime,
    ) -> Done {
        let Admitted { build, run, grant, .. } = self.steerable(caller, id)?;
        if build.origin.source.is_sandbox() && !caller.is_operator {
            let rule = "only root may change what a Nix or Guix build has";
            return Err(Denial::Forbidden(rule.to_owned()));
        }
        self.may_acquire(caller)?;
        // What root has done to a build is not for its owner to undo.
        let Terms { paused_by, set_by, overrides, .. } = &run.terms;
        let set_by = set_by.filter(|_| *overrides != Overrides::default());
        paused_by.iter().chain(&set_by).try_for_each(|user| caller.may_steer(Some(*user)))?;
        let rule = "only the cpu and mem of a build can be set";
        let amounts = self.parse_amounts(to, |name| [CPU, MEM].contains(&name), rule)?;
        // Growing takes what is free with no place in line.
        let is_contested = self.scheduler.is_anyone_waiting() || self.steering.drained;
        if is_contested && !caller.is_operator && !amounts.fits_in(&grant.held) {
            let rule = "only root may enlarge a build while others wait, or the host is drained";
            return Err(Denial::Busy(rule.to_owned()));
        }
        let reached = self.scheduler.limit_on_growth(id, &amounts);
        if let Some(limit) = reached.filter(|_| !caller.is_operator) {
            return Err(Denial::Busy(format!(
                "only root may enlarge a build past a limit ({limit})"
            )));
        }
        let mut overrides = run.terms.overrides.clone();
        overrides.set(&amounts, self.end_of(time));
        self.apply_overrides(id, overrides, &format!("set by user {}", caller.uid))?;
        self.change_run(id, |run| run.terms.set_by = Some(caller.uid));
        Ok(())
    }

    pub(crate) fn cancel(&mut self, caller: &Caller, id: Id) -> Done {
        caller.may_steer(self.builds.get(&id).ok_or(Denial::NoSuchGrant(id))?.owner())?;
        self.kill(
            id,
            KillCause::Cancelled,
            format!("cancelled by {}", if caller.uid == 0 { "root" } else { "its user" }),
        );
        Ok(())
    }

    /// One that cannot be taken back yet is tried again at each sample.
    pub(super) fn expire_overrides_of_builds(&mut self) {
        let expired = self.with_processes().flat_map(|Admitted { id, run, .. }| {
            run.terms.overrides.expired(self.now.uptime).into_iter().map(move |name| (id, name))
        });
        for (id, name) in expired.collect::<Vec<(Id, String)>>() {
            let Some(admitted) = self.admitted(id) else { continue };
            let mut overrides = admitted.run.terms.overrides.clone();
            overrides.end_passing(&name);
            if let Err(why) = self.apply_overrides(id, overrides, "the time is up") {
                self.say_once(id, format!("the time is up, but it keeps its {name}: {why}"));
            }
        }
    }

    /// The ledger keeps at least what the build asked for, so going back never has to wait. For a
    /// build that declares no `cpu`, setting it is a limit and no guarantee.
    fn apply_overrides(&mut self, id: Id, overrides: Overrides, why: &str) -> Done {
        let live = self.builds.get_mut(&id).and_then(|build| build.stage.live_run());
        let (Some(run), Some(grant)) = (live, self.scheduler.grant(id)) else { return Ok(()) };
        let asked = run.terms.asked.clone().unwrap_or_else(|| run.ticket.needs.clone());
        let in_force = overrides.in_force();
        let declared = asked.base.amount(MEM);
        if in_force.stated(MEM).is_some_and(|set| declared.is_none_or(|least| set < least)) {
            let rule = "mem can only be raised, and only for a build that declares it";
            return Err(Denial::Invalid(rule.to_owned()));
        }
        let mut ticket = run.ticket.clone();
        ticket.needs = asked.clone();
        for (name, set) in in_force.iter().filter(|(name, _)| asked.base.amount(name).is_some()) {
            ticket.needs.insert(Feature { group: None, name: name.to_owned(), amount: Some(set) });
        }
        let taken_back = run.ticket.base().get(MEM).saturating_sub(ticket.base().get(MEM));
        let left = grant.held.get(MEM).saturating_sub(taken_back);
        if taken_back > 0 && with_margin(run.reading.resident) > left {
            return Err(Denial::Busy("it uses more memory than that now".to_owned()));
        }
        self.scheduler.resize(id, ticket.clone()).map_err(|why| {
            Denial::Busy(format!("{} does not fit now: {why}", join(in_force.words(), ",")))
        })?;
        let described = Some(overrides.describe(self.now.uptime).join(", "));
        let described = described.filter(|words| !words.is_empty());
        (run.ticket, run.terms.asked, run.terms.overrides) = (ticket, Some(asked), overrides);
        self.touch(id);
        self.tell(Event::TimePassed);
        let state = described.as_deref().unwrap_or("back to what it asked for");
        self.say(id, format!("{why}: {state}"));
        Ok(())
    }

    pub(super) fn steerable(&self, caller: &Caller, id: Id) -> Result<Admitted<'_>, Denial> {
        let build = self.builds.get(&id).ok_or(Denial::NoSuchGrant(id))?;
        caller.may_steer(build.owner())?;
        let running = self.admitted(id).filter(|_| build.origin.process.is_some());
        let name = &build.origin.name;
        let idle = || Denial::Invalid(format!("{name} ({id}) has no running processes to steer"));
        running.ok_or_else(idle)
    }

    pub(super) fn parse_amounts(
        &self,
        words: &[String],
        can_be_set: impl Fn(&str) -> bool,
        rule: &str,
    ) -> Result<Amounts, Denial> {
        let needs = Needs::parse(words, &self.host.config.groups)?;
        let is_amiss =
            |it: &Feature| it.group.is_some() || it.amount.is_none() || !can_be_set(&it.name);
        match needs.features().find(is_amiss) {
            Some(feature) => Err(Denial::Invalid(format!(
                "cannot set `{feature}`: {rule}; write an amount such as cpu:4"
            ))),
            None => Ok(needs.base.counted()),
        }
    }

    /// A person who sets something for eight hours means the clock on the wall.
    pub(super) fn end_of(&self, lifetime: Lifetime) -> Option<Duration> {
        lifetime.map(|lifetime| self.now.uptime.saturating_add(lifetime))
    }
}
