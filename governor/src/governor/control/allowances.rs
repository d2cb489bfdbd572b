//! Binding each build to its user's limits and weight, and sharing out the cores under a limit.

use std::collections::BTreeMap;

use crate::config::Account;
use crate::feature::{Amounts, CPU};
use crate::scheduler::{Event, Ticket};
use crate::{Admitted, Build, Governor, Id};

impl Governor {
    /// Those who have asked for the present builds.
    pub fn users(&self) -> impl Iterator<Item = u32> {
        self.builds.values().filter_map(Build::requester)
    }

    pub(crate) fn identify(&mut self, uid: u32, account: Account) {
        if self.accounts.insert(uid, account.clone()) != Some(account) {
            self.follow_allowances();
        }
    }

    /// The limits and the weight of a user. One that has not been identified has no name or group.
    pub(crate) fn allowances_of(&self, uid: u32) -> (BTreeMap<String, Amounts>, u32) {
        let (config, unknown) = (&self.host.config, Account::default());
        let account = self.accounts.get(&uid).unwrap_or(&unknown);
        let limits = (!config.observe_only).then(|| config.allowances.limits_of(uid, account));
        (limits.unwrap_or_default(), config.allowances.weight_of(account))
    }

    /// A build that an earlier governor bound stays so until its user has been identified again.
    pub(crate) fn follow_allowances(&mut self) {
        let has_none = self.host.config.allowances.is_empty();
        let rebound = self.builds.values().filter_map(|build| {
            let ticket = build.stage.ticket().filter(|it| it.waived.is_none())?;
            let (user, mut rebound) = (ticket.turn.user, ticket.clone());
            (rebound.allowances, rebound.turn.weight) = self.allowances_of(user);
            let is_known = has_none || self.accounts.contains_key(&user);
            (is_known && rebound != *ticket).then_some((build.origin.id, rebound))
        });
        for (id, ticket) in rebound.collect::<Vec<(Id, Ticket)>>() {
            self.scheduler.set_allowances(id, &ticket);
            self.change_run(id, |run| run.ticket = ticket.clone());
            self.change_ticket(id, |own| *own = ticket);
            self.tell(Event::TimePassed);
        }
    }

    /// Under each limit, the builds that declare no cores get equal parts of what the others leave.
    pub(crate) fn share_allowed_cores(&mut self) {
        let mut limits: BTreeMap<&String, (u64, Vec<Id>)> = BTreeMap::new();
        for Admitted { id, build, run, grant } in self.all_admitted() {
            for (whose, most) in &run.ticket.allowances {
                let Some(most) = most.stated(CPU) else { continue };
                let (left, sharers) = limits.entry(whose).or_insert((most, Vec::new()));
                match grant.cap(CPU) {
                    Some(declared) => *left = left.saturating_sub(declared),
                    None if build.origin.process.is_some() && !run.is_frozen() => sharers.push(id),
                    None => {}
                }
            }
        }
        let mut allowed: BTreeMap<Id, u64> = BTreeMap::new();
        for (left, sharers) in limits.into_values() {
            let count = sharers.len() as u64;
            for (index, id) in (0..).zip(sharers) {
                let part = (left / count + u64::from(index < left % count)).max(1);
                allowed.entry(id).and_modify(|least| *least = part.min(*least)).or_insert(part);
            }
        }
        let changed = self.all_admitted().filter(|it| !it.run.is_frozen()).filter_map(|it| {
            let cores = allowed.get(&it.id).copied();
            (cores != it.run.allowed_cores).then_some((it.id, cores))
        });
        for (id, cores) in changed.collect::<Vec<(Id, Option<u64>)>>() {
            self.change_run(id, |run| run.allowed_cores = cores);
        }
    }
}
