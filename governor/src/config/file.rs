//! The file's shape, and the checks that turn it into a `Config`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use toml::Spanned;
use wildmatch::WildMatch;

use super::allowances::AllowanceTables;
use super::devices::DeviceTable;
use super::health::{HealthTable, read_metrics_address};
use super::source::{Result, each, line_at, mistake, optional, read_path, read_size};
use super::{Config, Rule, WhenStopped};
use crate::feature::{Feature, MEM, Offer, is_valid_name, parse_amount, split_list};
use crate::tool::program_name;

/// A priority is a head start in line. It is bounded so that no build can starve.
const MAX_PRIORITY: u32 = 100;
/// The most pids that the kernel can have.
const MAX_COUNT: u64 = 1 << 22;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct File {
    features: Option<Spanned<List>>,
    groups: Option<Spanned<List>>,
    memory_reserve: Option<Spanned<String>>,
    acquire_group: Option<String>,
    acquire_users: Option<Spanned<List>>,
    build_control_listen: Option<Spanned<String>>,
    metrics_listen: Option<Spanned<toml::Value>>,
    health: HealthTable,
    nix_build_hook: Option<bool>,
    daemon_users: Option<Spanned<List>>,
    cgroup: Option<Spanned<PathBuf>>,
    history: Option<Spanned<PathBuf>>,
    build_directory: Option<Spanned<PathBuf>>,
    max_tasks: Option<Spanned<i64>>,
    max_requests: Option<Spanned<i64>>,
    tools: Option<Spanned<List>>,
    extra_tools: Option<Spanned<List>>,
    observe_only: Option<bool>,
    restart_builds: Option<bool>,
    count_vms: Option<bool>,
    when_stopped: Option<WhenStopped>,
    pub devices: BTreeMap<Spanned<String>, DeviceTable>,
    users: AllowanceTables,
    unix_groups: AllowanceTables,
    rule: Vec<Spanned<RuleTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table that starts with [[rule]]")]
struct RuleTable {
    name: Option<String>,
    feature: Option<Spanned<String>>,
    needs: Option<Spanned<List>>,
    priority: Option<Spanned<i64>>,
    restart: Option<bool>,
}

/// Words, written as one string or as an array of them.
pub(super) enum List {
    One(String),
    Many(Vec<Spanned<String>>),
}

impl<'de> Deserialize<'de> for List {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        struct ListVisitor;
        impl<'de> Visitor<'de> for ListVisitor {
            type Value = List;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a string or a list of strings")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> std::result::Result<List, E> {
                Ok(List::One(text.to_owned()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> std::result::Result<List, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(List::Many)
            }
        }
        deserializer.deserialize_any(ListVisitor)
    }
}

/// The words of a list, each with the span of the string that it is in.
fn words(list: &Option<Spanned<List>>) -> Vec<Spanned<String>> {
    let split = |text: &str, span: std::ops::Range<usize>| -> Vec<Spanned<String>> {
        split_list(text).map(|word| Spanned::new(span.clone(), word.to_owned())).collect()
    };
    let Some(list) = list else { return Vec::new() };
    match list.get_ref() {
        List::One(text) => split(text, list.span()),
        List::Many(items) => items.iter().flat_map(|it| split(it.get_ref(), it.span())).collect(),
    }
}

impl File {
    pub fn has_groups(&self) -> bool {
        self.groups.is_some()
    }

    pub fn add_groups(&self, groups: &mut Vec<String>) -> Result<()> {
        for word in words(&self.groups) {
            if !is_valid_name(word.get_ref()) || word.get_ref().contains('.') {
                let problem = format!("`{word}` cannot name a group; use letters, digits, - and _");
                return mistake(&word, problem);
            } else if !groups.contains(word.get_ref()) {
                groups.push(word.into_inner());
            }
        }
        Ok(())
    }

    pub fn extra_tools(&self) -> impl Iterator<Item = String> {
        program_names(&self.extra_tools)
    }

    /// Lays what it states over `config`, but for groups, extra tools and devices. `text` is what it
    /// was parsed from.
    pub fn apply(&self, config: &mut Config, text: &str, fragment: Option<&Path>) -> Result<()> {
        for Feature { name, amount, .. } in read_offer(&self.features, &config.groups)?.features() {
            config.features.set(&name, amount);
        }
        let names = |list| words(list).into_iter().map(Spanned::into_inner);
        config.acquire_users.extend(names(&self.acquire_users));
        config.daemon_users.extend(names(&self.daemon_users));
        set(&mut config.memory_reserve, optional(&self.memory_reserve, read_size)?);
        set(&mut config.acquire_group, self.acquire_group.clone());
        set(&mut config.build_control_listen, optional(&self.build_control_listen, read_address)?);
        set(&mut config.metrics_listen, optional(&self.metrics_listen, read_metrics_address)?);
        set(&mut config.cgroup, optional(&self.cgroup, read_path)?);
        set(&mut config.history, optional(&self.history, read_path)?);
        set(&mut config.build_directory, optional(&self.build_directory, read_path)?);
        set(&mut config.max_tasks, optional(&self.max_tasks, read_count)?);
        set(&mut config.nix_build_hook, self.nix_build_hook);
        set(&mut config.when_stopped, self.when_stopped);
        set(&mut config.observe_only, self.observe_only);
        set(&mut config.count_vms, self.count_vms);
        set(&mut config.restart_builds, self.restart_builds);
        if let Some(most) = &self.max_requests {
            config.max_requests = read_count(most)? as usize;
        }
        if self.tools.is_some() {
            config.tools = program_names(&self.tools).collect();
        }
        config.allowances.apply(&self.users, &self.unix_groups)?;
        self.health.apply(&mut config.health)?;
        // The first rule that matches counts, so a later file's go in front.
        let rules = each(&self.rule, |rule| read_rule(rule, text, fragment, &config.groups))?;
        config.rules.splice(..0, rules);
        Ok(())
    }
}

fn set<Setting, Value: Into<Setting>>(setting: &mut Setting, stated: Option<Value>) {
    if let Some(value) = stated {
        *setting = value.into();
    }
}

fn program_names(list: &Option<Spanned<List>>) -> impl Iterator<Item = String> {
    words(list).into_iter().map(|tool| program_name(tool.get_ref()))
}

fn read_address(written: &Spanned<String>) -> Result<SocketAddr> {
    let problem = "this is not an address and port; write one such as \"127.0.0.1:7700\"";
    written.get_ref().trim().parse().or(mistake(written, problem))
}

pub(super) fn read_count(written: &Spanned<i64>) -> Result<u64> {
    match u64::try_from(*written.get_ref()) {
        Ok(count @ 1..=MAX_COUNT) => Ok(count),
        _ => mistake(written, format!("write a number from 1 to {MAX_COUNT}")),
    }
}

fn read_priority(written: &Spanned<i64>) -> Result<i32> {
    match i32::try_from(*written.get_ref()) {
        Ok(priority) if priority.unsigned_abs() <= MAX_PRIORITY => Ok(priority),
        _ => mistake(written, format!("write a priority from -{MAX_PRIORITY} to {MAX_PRIORITY}")),
    }
}

fn read_feature(word: &Spanned<String>, groups: &[String]) -> Result<Feature> {
    Feature::parse(word.get_ref().trim(), groups).or_else(|error| mistake(word, error))
}

pub(super) fn read_offer(list: &Option<Spanned<List>>, groups: &[String]) -> Result<Offer> {
    let mut offer = Offer::default();
    for word in words(list) {
        let Feature { group, name, amount } = read_feature(&word, groups)?;
        let problem = if group.is_some() {
            format!("`{word}` names a group, which only a request can; offer `{name}` itself")
        } else if parse_amount(MEM, &name).is_ok() {
            let advice = "join it to its name with a colon, as in `mem:4`";
            format!("`{word}` is an amount with no name; {advice}")
        } else if offer.names(&name) && offer.amount(&name) != amount {
            format!("`{name}` is there twice, with different amounts; keep one")
        } else {
            offer.set(&name, amount);
            continue;
        };
        return mistake(&word, problem);
    }
    Ok(offer)
}

fn read_rule(
    table: &Spanned<RuleTable>,
    text: &str,
    fragment: Option<&Path>,
    groups: &[String],
) -> Result<Rule> {
    let RuleTable { name, feature, needs, priority, restart } = table.get_ref();
    if name.is_none() && feature.is_none() {
        let advice = "give it `name` or `feature` (name = \"*\" matches every build)";
        return mistake(table, format!("this rule matches nothing; {advice}"));
    }
    if needs.is_none() && priority.is_none() && restart.is_none() {
        let advice = "give it `needs`, `priority` or `restart`";
        return mistake(table, format!("this rule changes nothing; {advice}"));
    }
    let bare_feature = |word: &Spanned<String>| match read_feature(word, groups)? {
        Feature { amount: Some(_), name, .. } => {
            mistake(word, format!("a rule matches a feature whatever its amount; write `{name}`"))
        }
        bare => Ok(bare),
    };
    Ok(Rule {
        name: name.as_deref().map(|pattern| WildMatch::new(pattern.trim())),
        feature: optional(feature, bare_feature)?,
        priority: optional(priority, read_priority)?,
        needs: each(&words(needs), |word| read_feature(word, groups))?.into_iter().collect(),
        restart: *restart,
        line: line_at(text.as_bytes(), table.span().start),
        fragment: fragment.map(Path::to_owned),
    })
}
