//! Binding each build to its user's limits and weight, and sharing out the cores under a limit.

use std::collections::BTreeMap;

use crate::config::Account;
use crate::feature::{Amounts, CPU};
use crate::scheduler::{Event, Ticket};
use crate::{Admitted, Build, Governor, Id};

/// A build, and the cores that it keeps busy.
type Load = (Id, f64);

impl Governor {
    /// Those who have asked for the present builds.
    pub fn users(&self) -> impl Iterator<Item = u32> {
        self.builds.values().filter_map(Build::requester)
    }

    pub(crate) fn identify(&mut self, uid: u32, account: Account) {
        // A directory service that is down says that there is no such user.
        let is_outage = account.name.is_none() && self.accounts.contains_key(&uid);
        if !is_outage && self.accounts.insert(uid, account.clone()) != Some(account) {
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

    /// Under each limit, the builds that declare no cores share what the others leave.
    pub(crate) fn share_allowed_cores(&mut self) {
        let mut limits: BTreeMap<&String, (u64, Vec<Load>)> = BTreeMap::new();
        for Admitted { id, build, run, grant } in self.all_admitted() {
            for (whose, most) in &run.ticket.allowances {
                let Some(most) = most.stated(CPU) else { continue };
                let (left, sharers) = limits.entry(whose).or_insert((most, Vec::new()));
                match grant.cap(CPU) {
                    Some(declared) => *left = left.saturating_sub(declared),
                    None if build.origin.process.is_some() && !run.is_frozen() => {
                        sharers.push((id, run.reading.cores))
                    }
                    None => {}
                }
            }
        }
        let mut allowed: BTreeMap<Id, u64> = BTreeMap::new();
        for (left, sharers) in limits.into_values() {
            for (id, part) in divide(left, &sharers) {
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

/// Each build has a right to an equal part. Those that use all of theirs also get what the others,
/// such as downloads, leave unused.
fn divide(cores: u64, builds: &[Load]) -> Vec<(Id, u64)> {
    let part = |all: u64, count: usize, index: usize| {
        (all / count as u64 + u64::from((index as u64) < all % count as u64)).max(1)
    };
    let parts = builds
        .iter()
        .enumerate()
        .map(|(index, (id, busy))| (*id, busy.round() as u64, part(cores, builds.len(), index)));
    let (modest, hungry): (Vec<_>, Vec<_>) = parts.partition(|(_, busy, own)| busy < own);
    let left = cores.saturating_sub(modest.iter().map(|(_, busy, _)| busy).sum());
    let more =
        hungry.iter().enumerate().map(|(index, (id, ..))| (*id, part(left, hungry.len(), index)));
    modest.iter().map(|(id, _, own)| (*id, *own)).chain(more).collect()
}
