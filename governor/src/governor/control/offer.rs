//! The offer: what the configuration and the devices give, less what an operator holds back.

use super::{Done, Lifetime};
use crate::feature::{Amounts, CPU, MEM, Needs, spell_amount};
use crate::scheduler::{Capacity, Event, Ticket};
use crate::text::{join, label};
use crate::{Admitted, Caller, Denial, Governor, Id, Origin, Stage};

impl Governor {
    pub(crate) fn set_offer(&mut self, caller: &Caller, words: &[String], time: Lifetime) -> Done {
        caller.may_steer(None)?;
        let Capacity { offer, units, .. } = self.scheduler.offered();
        let can_be_set = |name: &str| offer.amount(name).is_some() && !units.contains_key(name);
        let rule = "only what the host counts can be set, and units are drained instead";
        let amounts = self.parse_amounts(words, can_be_set, rule)?;
        self.steering.overrides.set(&amounts, self.end_of(time));
        self.follow_offer();
        self.log_offer(&format!("user {} set the offer to", caller.uid));
        Ok(())
    }

    pub(crate) fn drain(&mut self, caller: &Caller, unit: Option<String>, on: bool) -> Done {
        caller.may_steer(None)?;
        match unit.map(|name| self.key_of_unit(&name)).transpose()? {
            Some(key) if on => _ = self.steering.drained_units.insert(key),
            Some(key) => _ = self.steering.drained_units.remove(&key),
            None => self.steering.drained = on,
        }
        self.follow_offer();
        Ok(())
    }

    fn key_of_unit(&self, name: &str) -> Result<String, Denial> {
        let unit = name.split_once('/').and_then(|(feature, index)| {
            self.host.inventory.devices.get(feature)?.units().get(index.parse::<usize>().ok()?)
        });
        let advice = "`buildgovernor status` lists them, with names such as gpu/0";
        let unknown = || Denial::Invalid(format!("there is no unit `{}`; {advice}", label(name)));
        unit.map(|unit| unit.key.clone()).ok_or_else(unknown)
    }

    pub(crate) fn expire_offer(&mut self) {
        for name in self.steering.overrides.expired(self.now.uptime) {
            self.steering.overrides.end_passing(&name);
            self.follow_offer();
            self.log_offer("the time is up; offering");
        }
    }

    pub(crate) fn offered_cpu(&self) -> u64 {
        self.scheduler.capacity().stated(CPU).unwrap_or(self.host.resources.cpu)
    }

    pub(crate) fn offered_memory(&self) -> u64 {
        self.scheduler.capacity().stated(MEM).unwrap_or(self.host.resources.memory_bytes)
    }

    /// Why the offer as it has been set can never serve `needs`.
    pub(crate) fn beyond_set_offer(&self, needs: &Needs) -> Option<String> {
        let (overrides, wanted) = (&self.steering.overrides, needs.peak());
        let lasting = overrides.lasting.iter();
        let most: Amounts =
            lasting.map(|(name, set)| (name, set.max(overrides.in_force().get(name)))).collect();
        let name = wanted.exceeding(&most).next()?;
        let (wanted, most) =
            (spell_amount(name, wanted.get(name)), spell_amount(name, most.get(name)));
        Some(format!(
            "it needs {name}:{wanted}, and this host is set to {name}:{most}; ask for less, or run `buildgovernor set --reset`"
        ))
    }

    pub(crate) fn capacity(&self) -> Capacity {
        let (steering, inventory) = (&self.steering, &self.host.inventory);
        let mut capacity = Capacity {
            offer: self.host.offer(),
            cores: self.host.resources.cores.clone(),
            topology: self.host.resources.topology.clone(),
            ceilings: steering.overrides.in_force(),
            drained: steering.drained,
            ..Capacity::default()
        };
        for (name, set) in capacity.ceilings.iter().chain(steering.overrides.lasting.iter()) {
            let total = capacity.offer.amount(name).map(|configured| configured.max(set));
            total.inspect(|total| capacity.offer.set(name, Some(*total)));
        }
        for (name, device) in &inventory.devices {
            // A counted device that is out of order goes in as one whose every unit is away.
            let has_units = device.units.is_some() || inventory.is_out_of_order(name);
            if has_units && capacity.offer.amount(name).is_some() {
                let keys = inventory.working_units(name).map(|unit| unit.key.clone());
                let in_service = keys.filter(|key| !steering.drained_units.contains(key));
                capacity.units.insert(name.clone(), in_service.collect());
            }
        }
        capacity
    }

    /// Brings everything that was worked out from the last offer in line with the present one.
    pub(crate) fn follow_offer(&mut self) {
        self.tell(Event::Offered(self.capacity()));
        self.read_disks(Default::default());
        let memory = self.scheduler.capacity().stated(MEM);
        for id in self.all_admitted().map(|it| it.id).collect::<Vec<Id>>() {
            self.raise_running_estimate(id);
            // Running builds may grow into a larger offer, which must then last as long as they do.
            self.change_run(id, |run| {
                run.terms.memory_offered = run.terms.memory_offered.max(memory)
            });
        }
        // The line has tickets that were cut down to the last offer, and the builds have them whole.
        let waiting = self.builds.values().filter_map(|build| match &build.stage {
            Stage::Waiting(ticket) => {
                Some((build.origin.id, self.sized_again(&build.origin, ticket)))
            }
            _ => None,
        });
        for (id, ticket) in waiting.collect::<Vec<(Id, Ticket)>>() {
            self.change_ticket(id, |own| *own = ticket.clone());
            if self.scheduler.place_of(id).is_some() {
                self.tell(Event::Submitted { id, ticket });
            }
        }
    }

    /// Raises it as far as there is room. The build keeps its limit on cores unless all of it fits.
    fn raise_running_estimate(&mut self, id: Id) {
        let Some(Admitted { build, run, grant, .. }) = self.admitted(id) else { return };
        let mut ticket = self.sized_again(&build.origin, &run.ticket);
        let room = self.scheduler.remaining().get(MEM) + run.ticket.estimate.get(MEM);
        if ticket.estimate.get(MEM) > room {
            ticket.estimate.set(MEM, room);
            ticket.prediction = grant.ticket.prediction;
        }
        if ticket != run.ticket && self.scheduler.resize(id, ticket.clone()).is_ok() {
            self.change_run(id, |run| run.ticket = ticket);
        }
    }

    /// An estimate that a small offer has cut down grows back with the offer. It never shrinks here.
    fn sized_again(&self, origin: &Origin, ticket: &Ticket) -> Ticket {
        let history = self.samples_of(origin, ticket.turn.user);
        let Ticket { estimate, prediction, .. } =
            self.scheduler.size(ticket.needs.clone(), ticket.turn, history);
        let is_guess = ticket.is_pooled() && ticket.expires.is_none();
        let has_grown = is_guess && estimate.get(MEM) > ticket.estimate.get(MEM);
        let mut again = ticket.clone();
        if has_grown {
            again.estimate.set(MEM, estimate.get(MEM));
            again.prediction = prediction;
        }
        again
    }

    fn log_offer(&mut self, opening: &str) {
        let offer = join(self.scheduler.capacity().of_features().words(), ",");
        self.output.effects.log.push(format!("{opening} {offer}"));
    }
}
