//! The `[users.NAME]` and `[unix_groups.NAME]` tables, and what they come to for one user.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use toml::Spanned;

use super::file::{List, read_count, read_offer};
use super::source::{Result, mistake, optional};
use crate::feature::{Amounts, Feature, Offer};
use crate::scheduler::BUILDS_AT_ONCE;
use crate::text::{label, steers_display};

/// In place of a user's name, for each user.
pub const EACH_USER: &str = "*";
pub const MAX_WEIGHT: u32 = 10;

/// What the user database says of a user.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Account {
    pub name: Option<String>,
    pub groups: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allowances {
    pub users: BTreeMap<String, Allowance>,
    pub unix_groups: BTreeMap<String, Allowance>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allowance {
    limit: Option<Amounts>,
    max_builds: Option<u64>,
    weight: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [users.NAME] or [unix_groups.NAME]")]
pub(super) struct AllowanceTable {
    limit: Option<Spanned<List>>,
    max_builds: Option<Spanned<i64>>,
    weight: Option<Spanned<i64>>,
}

pub(super) type AllowanceTables = BTreeMap<Spanned<String>, AllowanceTable>;

impl Allowances {
    pub fn is_empty(&self) -> bool {
        self.users.is_empty() && self.unix_groups.is_empty()
    }

    /// By whose they are, as in `user root`. A group's is for all of its members together.
    pub fn limits_of(&self, uid: u32, account: &Account) -> BTreeMap<String, Amounts> {
        // Root must be able to rebuild the system, whatever it has set for the others.
        let usual = self.users.get(EACH_USER).filter(|_| uid != 0);
        let own = self.own(account).cloned().unwrap_or_default().over(usual);
        let name = account.name.as_deref().map_or_else(|| uid.to_string(), label);
        let of_groups =
            self.of_groups(account).map(|(name, it)| (format!("group {name}"), it.most()));
        let all = of_groups.chain([(format!("user {name}"), own.most())]);
        all.filter(|(_, most)| *most != Amounts::default()).collect()
    }

    /// The user's own, or else the largest of their groups', or else that of each user.
    pub fn weight_of(&self, account: &Account) -> u32 {
        let of_groups = || self.of_groups(account).filter_map(|(_, it)| it.weight).max();
        let own = self.own(account).and_then(|it| it.weight);
        own.or_else(of_groups).or_else(|| self.users.get(EACH_USER)?.weight).unwrap_or(1)
    }

    pub fn heaviest(&self) -> u32 {
        let all = self.users.values().chain(self.unix_groups.values());
        all.filter_map(|it| it.weight).max().unwrap_or(1)
    }

    /// One sentence for each limit on something that is not in `offer`, which may be a typing mistake.
    pub fn idle_limits(&self, offer: &Offer) -> Vec<String> {
        let mut sentences: Vec<String> = Vec::new();
        for (kind, tables) in [("users", &self.users), ("unix_groups", &self.unix_groups)] {
            for (whose, Allowance { limit, .. }) in tables {
                let names = limit.iter().flat_map(Amounts::iter).map(|(name, _)| name);
                sentences.extend(names.filter(|name| !offer.names(name)).map(|name| {
                    let advice = offer.advice_on(name);
                    format!(
                        "[{kind}.{whose}] limits `{name}`, which this host does not offer; {advice}"
                    )
                }));
            }
        }
        sentences
    }

    pub(super) fn apply(
        &mut self,
        users: &AllowanceTables,
        groups: &AllowanceTables,
    ) -> Result<()> {
        if let Some(key) = groups.keys().find(|key| key.get_ref().trim() == EACH_USER) {
            return mistake(key, "name a group; for each user, write [users.\"*\"]");
        }
        for (tables, known) in [(users, &mut self.users), (groups, &mut self.unix_groups)] {
            for (key, table) in tables {
                let name = read_name(key)?;
                let allowance = table.read()?.over(known.get(&name));
                known.insert(name, allowance);
            }
        }
        Ok(())
    }

    fn own(&self, account: &Account) -> Option<&Allowance> {
        self.users.get(account.name.as_ref()?)
    }

    fn of_groups(&self, account: &Account) -> impl Iterator<Item = (&String, &Allowance)> {
        self.unix_groups.iter().filter(|(name, _)| account.groups.contains(*name))
    }
}

impl Allowance {
    /// Key by key.
    fn over(self, weaker: Option<&Self>) -> Self {
        let weaker = weaker.cloned().unwrap_or_default();
        Self {
            limit: self.limit.or(weaker.limit),
            max_builds: self.max_builds.or(weaker.max_builds),
            weight: self.weight.or(weaker.weight),
        }
    }

    fn most(&self) -> Amounts {
        let mut most = self.limit.clone().unwrap_or_default();
        self.max_builds.inspect(|count| most.set(BUILDS_AT_ONCE, *count));
        most
    }
}

impl AllowanceTable {
    fn read(&self) -> Result<Allowance> {
        let limit = read_offer(&self.limit, &[])?;
        let bare = limit.features().find(|it| it.amount.is_none());
        if let Some((list, Feature { name, .. })) = self.limit.as_ref().zip(bare) {
            return mistake(list, format!("`{name}` has no amount; write one, as in `{name}:2`"));
        }
        Ok(Allowance {
            limit: self.limit.as_ref().map(|_| limit.counted()),
            max_builds: optional(&self.max_builds, read_count)?,
            weight: optional(&self.weight, read_weight)?,
        })
    }
}

fn read_name(key: &Spanned<String>) -> Result<String> {
    let name = key.get_ref().trim();
    let is_pattern = name != EACH_USER && name.contains(['*', '?']);
    if name.is_empty() || is_pattern || name.contains(steers_display) {
        let advice = "write one whole name, or [users.\"*\"] for each user";
        return mistake(key, format!("`{name}` cannot name a user or a group; {advice}"));
    }
    Ok(name.to_owned())
}

fn read_weight(written: &Spanned<i64>) -> Result<u32> {
    match u32::try_from(*written.get_ref()) {
        Ok(weight @ 1..=MAX_WEIGHT) => Ok(weight),
        _ => mistake(written, format!("write a weight from 1 to {MAX_WEIGHT}")),
    }
}
