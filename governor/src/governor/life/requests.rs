//! From a request to a ticket, and who may make one.

use std::collections::BTreeMap;

use crate::feature::{Amounts, CPU, Feature, MAX_WORDS, MEM, Needs};
use crate::history::{Role, Sample, package_of};
use crate::scheduler::{Ticket, Turn};
use crate::text::{join, label, unknown_group};
use crate::{
    Caller, ClientProcess, DaemonLimits, Declaration, Denial, Governor, Id, Origin, Request,
    Source, Stage, Verdict,
};

/// Of all clients together. Each costs a few descriptors, and sandboxes must still get theirs.
const MAX_REQUESTS: usize = 50_000;

impl Governor {
    /// What would become of `request` if it came now, from a user who has no limits.
    pub fn fits(&self, request: &Request) -> Result<Verdict, Denial> {
        let origin = self.origin_of(Id::MAX, request, 0);
        let mut ticket = self.ticket_for(request, &origin, 0, true)?;
        ticket.allowances.clear();
        Ok(self.judge(&ticket))
    }

    /// How many requests `caller` may have at once.
    pub fn requests_allowed(&self, caller: &Caller) -> usize {
        self.may_acquire(caller).map_or(0, |()| self.host.config.max_requests)
    }

    /// Returns `id`, or that of the build which `process` is a part of.
    pub(crate) fn acquire(
        &mut self,
        caller: &Caller,
        id: Id,
        request: &Request,
        process: Option<ClientProcess>,
    ) -> Result<Id, Denial> {
        self.may_acquire(caller)?;
        let mut origin = self.origin_of(id, request, caller.uid);
        let parent = process.as_ref().and_then(|process| process.parent);
        if let Some(ClientProcess { identity, daemon_limits, .. }) = process {
            (origin.process, origin.daemon_limits) = (Some(identity), daemon_limits);
        }
        let ticket = self.ticket_for(request, &origin, caller.uid, origin.process.is_some())?;
        if let Some(parent) = parent {
            return self.draw_on(parent, ticket.asked_for()).map(|()| parent);
        }
        self.check_room_for_request(caller)?;
        if origin.process.is_some_and(|process| self.first_processes.contains(&process)) {
            return Err(Denial::Invalid("that process is waiting for a grant already".to_owned()));
        }
        let reservation = match &request.reservation {
            Some(token) => self.reservation_with_token(token),
            None => self.reservation_named(&origin.name, &ticket, Some(caller.uid)),
        };
        let is_covered = reservation.is_some_and(|it| self.scheduler.covers(it, &ticket));
        if !is_covered {
            self.insist(&ticket, request.must_not_wait)?;
        } else if let Some(obstacle) = self.obstacle_to(&ticket.needs, true) {
            return Err(Denial::Never(obstacle));
        } else if let Err(misfit) = self.scheduler.forecast(ticket.clone()) {
            return Err(Denial::Never(misfit.to_string()));
        }
        self.add(origin, Stage::Waiting(ticket));
        self.submit(id, reservation);
        Ok(id)
    }

    pub(crate) fn take_declaration(&mut self, id: Id, declaration: Declaration) {
        let arriving = self.builds.get_mut(&id).filter(|it| matches!(it.stage, Stage::Arriving));
        let Some(origin) = arriving.map(|build| &mut build.origin) else { return };
        (origin.source, origin.variant) = (declaration.source, declaration.variant);
        origin.package = Some(declaration.role.package(&origin.name));
        origin.is_download = declaration.is_download;
        origin.restart_obstacle.clone_from(&declaration.restart_obstacle);
        origin.workplace = declaration.workplace.clone().map(|(workplace, _)| workplace);
        let (origin, parent) = (origin.clone(), self.parent_in(&declaration));
        if let Some((workplace, spaces)) = &declaration.workplace {
            self.meet_disks(workplace, *spaces);
            if origin.source == Source::Nix {
                self.usual_workplace = Some(workplace.clone());
            }
        }
        let Declaration { needs, user, is_recursive, is_brief, role, .. } = declaration;
        let request = Request { needs, role, is_derivation: true, ..Request::default() };
        let mut ticket = match self.ticket_for(&request, &origin, user.unwrap_or(origin.uid), true)
        {
            Ok(ticket) => ticket,
            Err(denial) => return self.refuse(id, denial.to_string()),
        };
        let reservation = self.reservation_named(&origin.name, &ticket, None);
        let is_covered = reservation.is_some_and(|it| self.scheduler.covers(it, &ticket));
        if let Some(obstacle) = self.obstacle_to(&ticket.needs, is_covered) {
            return self.refuse(id, obstacle);
        }
        ticket.parent = parent.filter(|_| ticket.waived.is_none());
        ticket.is_paused = self.is_held_by_pause(&ticket, false);
        let can_restart = origin.restart_obstacle.is_none()
            && origin.daemon_limits.obstacle.is_none()
            && self.host.config.may_restart(&origin.name, &ticket.needs);
        match origin.retry {
            Some(retry) => retry.apply_to(&mut ticket),
            None if can_restart => ticket.allow_trial(is_brief),
            None => {}
        }
        self.builds.entry(id).and_modify(|build| build.stage = Stage::Waiting(ticket));
        origin.retry.inspect(|retry| self.say(id, retry.to_string()));
        if is_recursive && self.is_guaranteed_by_parent(id) {
            self.share_or_refuse(id);
        } else {
            self.submit(id, reservation);
        }
    }

    pub(super) fn origin_of(&self, id: Id, request: &Request, uid: u32) -> Origin {
        let name = label(request.name.as_deref().unwrap_or("unnamed"));
        let learns = request.name.is_some() && !request.must_not_learn;
        let source = if request.is_derivation { Source::Nix } else { Source::Client };
        let (package, arrived) = (learns.then(|| package_of(&name)), self.now.awake);
        Origin { id, name, package, source, uid, arrived, ..Origin::default() }
    }

    /// Unless it `will_run` processes, it gets no estimates, and takes only what it declares.
    pub(super) fn ticket_for(
        &self,
        request: &Request,
        origin: &Origin,
        user: u32,
        will_run: bool,
    ) -> Result<Ticket, Denial> {
        let (config, offer) = (&self.host.config, &self.scheduler.offered().offer);
        let (allowances, weight) = self.allowances_of(user);
        let declared = match request.is_derivation {
            true => Needs::parse_declared(&request.needs, &config.groups, offer)?,
            false => {
                let needs = Needs::parse(&request.needs, &config.groups)?;
                self.add_hints(needs, &request.hints, &allowances)
            }
        };
        // A derivation's bare word that we do not know is its daemon's business.
        let is_ours =
            |it: &Feature| !request.is_derivation || it.amount.is_some() || offer.names(&it.name);
        let mut needs = match request.is_derivation {
            true => self.host.needs_of_derivation(&origin.name, request.role, &declared),
            false => config.apply_rules(&origin.name, Role::Main, &declared),
        };
        needs = needs.features().filter(is_ours).collect();
        if let Some(group) = &request.group {
            needs =
                needs.always_inside(group).ok_or_else(|| Denial::Invalid(unknown_group(group)))?;
        }
        let priority = config.priority(&origin.name, &declared);
        let turn = Turn { user, weight, priority, arrived: self.now.awake, rank: 0 };
        let mut ticket = match will_run {
            _ if config.observe_only => self.scheduler.waive(needs, turn),
            true => self.scheduler.size(needs, turn, self.samples_of(origin, user)),
            false => self.scheduler.size_exactly(needs, turn),
        };
        if will_run && !config.observe_only {
            self.add_vm_estimate(&mut ticket, origin);
            if request.is_derivation {
                self.add_disk_estimates(&mut ticket, origin);
            }
        }
        // The scheduler shrinks an estimate to what the host has.
        let hints = readable(&request.hints).filter(|hint| hint.name == MEM);
        let hinted = hints.filter_map(|hint| hint.amount).max();
        if let Some((hinted, own)) = hinted.zip(ticket.estimate.stated(MEM)) {
            ticket.estimate.set(MEM, hinted.max(own));
        }
        bind_to_daemon(&mut ticket, &origin.daemon_limits);
        ticket.allowances = allowances;
        ticket.is_paused = self.is_held_by_pause(&ticket, false);
        Ok(ticket)
    }

    pub(crate) fn samples_of(&self, origin: &Origin, user: u32) -> &[Sample] {
        origin.key(user).map_or(&[], |key| self.history.samples(&key))
    }

    /// Adds as much of each hint as the host has for good, and the user may have. A need of `cpu` or
    /// `mem` is a cap, so a hint only raises one that is there.
    fn add_hints(
        &self,
        mut needs: Needs,
        hints: &[String],
        allowances: &BTreeMap<String, Amounts>,
    ) -> Needs {
        for Feature { name, amount, .. } in readable(hints) {
            let mut lasting = self.scheduler.in_service();
            lasting.clamp_to(&self.steering.overrides.lasting);
            allowances.values().for_each(|most| lasting.clamp_to(most));
            let most = self.host.offer().amount(&name).into_iter().chain(lasting.stated(&name));
            let amount = amount.map(|hinted| most.fold(hinted, u64::min));
            let would_cap =
                [CPU, MEM].contains(&name.as_str()) && needs.base.amount(&name).is_none();
            if self.scheduler.offered().offer.names(&name) && amount != Some(0) && !would_cap {
                needs.insert(Feature { group: None, name, amount });
            }
        }
        needs
    }

    pub fn may_acquire(&self, caller: &Caller) -> Result<(), Denial> {
        let group = &self.host.config.acquire_group;
        if caller.is_operator || caller.is_acquirer {
            return Ok(());
        }
        Err(Denial::Forbidden(format!(
            "only root and the group `{group}` may acquire resources, as `run` does; join that group, and log in again"
        )))
    }

    pub(super) fn check_room_for_request(&self, caller: &Caller) -> Result<(), Denial> {
        let most = self.host.config.max_requests;
        let origins = self.builds.values().map(|build| &build.origin);
        let own = origins.filter(|it| !it.source.is_sandbox() && it.uid == caller.uid);
        if self.builds.len() >= most && own.count() >= most {
            Err(Denial::Busy(format!(
                "this user has {most} requests already; let some end, or raise `max_requests`"
            )))
        } else if self.builds.len() >= MAX_REQUESTS {
            Err(Denial::Busy(format!("the host has {MAX_REQUESTS} requests already; let some end")))
        } else {
            Ok(())
        }
    }

    /// What keeps a new request out, though the configuration offers it. `set` takes back nothing
    /// that is reserved.
    fn obstacle_to(&self, needs: &Needs, is_reserved: bool) -> Option<String> {
        let obstacle = self.host.inventory.obstacle_to(needs);
        let beyond_set = || self.beyond_set_offer(needs).filter(|_| !is_reserved);
        obstacle.or_else(beyond_set).filter(|_| !self.host.config.observe_only)
    }

    fn judge(&self, ticket: &Ticket) -> Verdict {
        if let Some(obstacle) = self.obstacle_to(&ticket.needs, false) {
            return Verdict::Never(obstacle);
        }
        match self.scheduler.forecast(ticket.clone()) {
            Ok(None) => Verdict::Now,
            // A dispatcher asks for all of its users, and prints the answer in their logs.
            Ok(Some(wait)) => Verdict::Later(self.describe_forecast(&wait)),
            Err(misfit) => Verdict::Never(misfit.to_string()),
        }
    }

    pub(super) fn insist(&self, ticket: &Ticket, must_not_wait: bool) -> Result<(), Denial> {
        match self.judge(ticket) {
            Verdict::Never(why) => Err(Denial::Never(why)),
            Verdict::Later(why) if must_not_wait => {
                Err(Denial::Busy(format!("no capacity now: it would be {why}")))
            }
            _ => Ok(()),
        }
    }
}

/// Makes a build share its daemon's limits with that daemon's other builds.
pub(super) fn bind_to_daemon(ticket: &mut Ticket, limits: &DaemonLimits) {
    if ticket.waived.is_some() {
        return;
    }
    (ticket.shared_limits, ticket.cores) = (limits.amounts.clone(), limits.cores.clone());
    let mut share = |name: String, cores: usize| {
        ticket.shared_limits.insert(name, [(CPU, cores as u64)].into_iter().collect());
    };
    if !limits.cores.is_empty() {
        share(format!("cores {}", join(&limits.cores, ",")), limits.cores.len());
    }
    // Nothing tells what such a build uses, so they run one at a time. Downloads are small.
    if limits.obstacle.as_ref().is_some_and(|obstacle| obstacle != DaemonLimits::FIREWALL) {
        share("its daemon's cgroup".to_owned(), 0);
    }
}

/// A name that we cannot read is one that we do not offer.
fn readable(hints: &[String]) -> impl Iterator<Item = Feature> {
    hints.iter().take(MAX_WORDS).filter_map(|word| Feature::parse(word, &[]).ok())
}
