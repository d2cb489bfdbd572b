//! Live control: changing the offer or one grant, pausing, cancelling and draining.

use std::time::Duration;

use governor::feature::{Amounts, CPU, Feature, MEM, Needs, spell_amount};
use governor::scheduler::{Event, Id, Overrides};
use governor::text::{join, label};
use tracing::info;

use super::build::Record;
use super::{Agent, Caller, Denial};
use crate::host;

impl Agent {
    /// No words at all go back to the configuration.
    pub fn set_offer(
        &mut self,
        caller: &Caller,
        words: &[String],
        lifetime: Option<Duration>,
    ) -> Result<(), Denial> {
        caller.may_steer(None)?;
        let offered = self.scheduler.offered();
        let can_be_set =
            |name: &str| offered.offer.amount(name).is_some() && !offered.units.contains_key(name);
        let amounts = self.parse_amounts(
            words,
            can_be_set,
            "only what the host counts can be set, and units are drained instead",
        )?;
        self.store.update_host(|host| host.overrides.set(&amounts, deadline(lifetime)));
        self.refresh_offer();
        info!(
            "user {} set the offer to {}",
            caller.uid,
            join(self.scheduler.capacity().words(), ",")
        );
        Ok(())
    }

    pub fn drain(&mut self, caller: &Caller, drained: bool) -> Result<(), Denial> {
        caller.may_steer(None)?;
        self.store.update_host(|host| host.drained = drained);
        self.refresh_offer();
        Ok(())
    }

    pub fn drain_unit(&mut self, caller: &Caller, name: &str, drained: bool) -> Result<(), Denial> {
        caller.may_steer(None)?;
        let unit = name.split_once('/').and_then(|(feature, index)| {
            self.inventory.devices.get(feature)?.units().get(index.parse::<usize>().ok()?)
        });
        let unknown = || {
            Denial::Invalid(format!(
                "there is no unit `{}`; `buildgovernor status` lists them, with names such as gpu/0",
                label(name)
            ))
        };
        let key = unit.ok_or_else(unknown)?.key.clone();
        self.store.update_host(|host| {
            host.drained_units.remove(&key);
            host.drained_units.extend(drained.then_some(key));
        });
        self.refresh_offer();
        Ok(())
    }

    /// No words at all go back to what the build asked for.
    pub fn resize(
        &mut self,
        caller: &Caller,
        id: Id,
        words: &[String],
        lifetime: Option<Duration>,
    ) -> Result<(), Denial> {
        self.may_steer_running(caller, id)?;
        self.may_acquire(caller)?;
        let amounts = self.parse_amounts(
            words,
            |name| [CPU, MEM].contains(&name),
            "only the cpu and mem of a build can be set",
        )?;
        let held = self.scheduler.grant(id).map(|grant| grant.held.clone()).unwrap_or_default();
        // Growing takes what is free with no place in line.
        if !amounts.fits_in(&held)
            && (self.scheduler.is_anyone_waiting() || self.store.host().drained)
        {
            caller.may_steer(None).map_err(|_| {
                Denial::Busy(
                    "only root may enlarge a build while others wait, or the host is drained"
                        .to_owned(),
                )
            })?;
        }
        let mut overrides = self.overrides_of(id);
        overrides.set(&amounts, deadline(lifetime));
        self.observe();
        self.apply_overrides(id, overrides, &format!("set by user {}", caller.uid))?;
        self.builds.entry(id).and_modify(|build| build.record.set_by = Some(caller.uid));
        self.save(id);
        Ok(())
    }

    pub fn pause(&mut self, caller: &Caller, id: Id, paused: bool) -> Result<(), Denial> {
        self.may_steer_running(caller, id)?;
        let Some(build) =
            self.builds.get_mut(&id).filter(|build| build.record.paused_by.is_some() != paused)
        else {
            return Ok(());
        };
        if build.cgroup(&self.site.tree).is_none() {
            return Err(Denial::Failed(format!("grant {id} has no cgroup to freeze")));
        }
        build.record.paused_by = paused.then_some(caller.uid);
        self.store.save(&build.record);
        build.settle_freezer(&self.site.tree)?;
        if paused {
            self.explain_wait(id)
        } else {
            self.explain_end_of_wait(id, "resumed")
        }
        self.steer_jobs();
        Ok(())
    }

    pub fn cancel(&mut self, caller: &Caller, id: Id) -> Result<(), Denial> {
        caller.may_steer(self.builds.get(&id).ok_or(Denial::NoSuchGrant(id))?.record.owner())?;
        self.condemn(id, format!("cancelled by user {}", caller.uid));
        Ok(())
    }

    pub(super) fn expire_overrides(&mut self) {
        let now = host::uptime();
        for name in self.store.host().overrides.expired(now) {
            self.store.update_host(|host| host.overrides.end_passing(&name));
            self.refresh_offer();
            info!("the time is up; offering {}", join(self.scheduler.capacity().words(), ","));
        }
        let running = self.scheduler.grants().filter_map(|(id, _)| self.builds.get(&id));
        let expired = running.flat_map(|build| {
            build.record.overrides.expired(now).into_iter().map(|name| (build.record.id, name))
        });
        for (id, name) in expired.collect::<Vec<(Id, String)>>() {
            let mut overrides = self.overrides_of(id);
            overrides.end_passing(&name);
            // It is tried again at each tick.
            if let Err(why) = self.apply_overrides(id, overrides, "the time is up") {
                self.say_once(id, format!("the time is up, but it keeps its {name}: {why}"));
            }
        }
    }

    fn overrides_of(&self, id: Id) -> Overrides {
        self.builds.get(&id).map(|build| build.record.overrides.clone()).unwrap_or_default()
    }

    /// Why the offer as it has been set can never serve `needs`.
    pub(super) fn beyond_set_offer(&self, needs: &Needs) -> Option<String> {
        let overrides = &self.store.host().overrides;
        let most: Amounts = overrides
            .lasting
            .iter()
            .map(|(name, amount)| (name, amount.max(overrides.in_force().get(name))))
            .collect();
        let wanted = needs.peak();
        let name = wanted.exceeding(&most).next()?;
        let (wanted, most) =
            (spell_amount(name, wanted.get(name)), spell_amount(name, most.get(name)));
        Some(format!(
            "it needs {name}:{wanted}, and this host is set to {name}:{most}; ask for less, or run `buildgovernor set --reset`"
        ))
    }

    /// The ledger keeps at least what the build asked for, so going back never has to wait. For a
    /// build that declares no `cpu`, setting it is a limit and no guarantee.
    fn apply_overrides(&mut self, id: Id, overrides: Overrides, why: &str) -> Result<(), Denial> {
        let (Some(build), Some(grant)) = (self.builds.get(&id), self.scheduler.grant(id)) else {
            return Err(Denial::NoSuchGrant(id));
        };
        let asked = build.record.asked.clone().unwrap_or_else(|| grant.request.needs.clone());
        let in_force = overrides.in_force();
        if in_force
            .stated(MEM)
            .is_some_and(|set| asked.base.amount(MEM).is_none_or(|declared| set < declared))
        {
            return Err(Denial::Invalid(
                "mem can only be raised, and only for a build that declares it".to_owned(),
            ));
        }
        let mut request = grant.request.clone();
        request.needs = asked.clone();
        for (name, amount) in in_force.iter().filter(|(name, _)| asked.base.amount(name).is_some())
        {
            request.needs.insert(Feature {
                group: None,
                name: name.to_owned(),
                amount: Some(amount),
            });
        }
        let cgroup = build.cgroup(&self.site.tree).unwrap_or_default();
        let taken_back = grant.request.base().get(MEM).saturating_sub(request.base().get(MEM));
        if taken_back > 0 && !cgroup.try_lowering_memory(grant.held.get(MEM) - taken_back) {
            return Err(Denial::Busy("it uses more memory than that now".to_owned()));
        }
        self.scheduler.resize(id, request.clone()).map_err(|why| {
            Denial::Busy(format!("{} does not fit now: {why}", join(in_force.words(), ",")))
        })?;

        let described = overrides.describe(host::uptime());
        if let Some(build) = self.builds.get_mut(&id) {
            (build.record.request, build.record.asked, build.record.overrides) =
                (Some(request), Some(asked), overrides);
        }
        self.follow_holding(id);
        self.feed(Event::TimePassed);
        self.say(
            id,
            format!(
                "{why}: {}",
                if described.is_empty() {
                    "back to what it asked for".to_owned()
                } else {
                    described.join(", ")
                }
            ),
        );
        Ok(())
    }

    fn may_steer_running(&self, caller: &Caller, id: Id) -> Result<(), Denial> {
        let build = self.builds.get(&id).ok_or(Denial::NoSuchGrant(id))?;
        let Record { paused_by, set_by, overrides, .. } = &build.record;
        // What root has done to a build is not for its owner to undo.
        let set_by = set_by.filter(|_| *overrides != Overrides::default());
        caller.may_steer(build.record.owner())?;
        [*paused_by, set_by]
            .into_iter()
            .flatten()
            .try_for_each(|owner| caller.may_steer(Some(owner)))?;
        if !build.is_granted() || build.record.process.is_none() {
            return Err(Denial::Invalid(format!(
                "{} ({id}) has no running processes to steer",
                build.record.name
            )));
        }
        Ok(())
    }

    fn parse_amounts(
        &self,
        words: &[String],
        can_be_set: impl Fn(&str) -> bool,
        rule: &str,
    ) -> Result<Amounts, Denial> {
        let needs = self.parse(words)?;
        match needs.features().find(|feature| {
            feature.group.is_some() || feature.amount.is_none() || !can_be_set(&feature.name)
        }) {
            Some(feature) => Err(Denial::Invalid(format!(
                "cannot set `{feature}`: {rule}; write an amount such as cpu:4"
            ))),
            None => Ok(needs.base.counted()),
        }
    }
}

/// A person who sets something for eight hours means the clock on the wall.
fn deadline(lifetime: Option<Duration>) -> Option<Duration> {
    lifetime.map(|lifetime| host::uptime().saturating_add(lifetime))
}
