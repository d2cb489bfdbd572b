//! The file's shape, and the checks that turn it into a `Config`.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::{Component, PathBuf};

use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use toml::Spanned;
use wildmatch::WildMatch;

use super::devices::{DeviceTable, read_devices};
use super::health::{HealthTable, read_metrics_address};
use super::source::Source;
use super::{Config, ConfigError, Rule, WhenStopped};
use crate::feature::{Feature, MEM, Offer, is_valid_name, parse_amount, split_list};

const MAX_PRIORITY: u32 = 100;
/// The most pids that the kernel can have.
const MAX_COUNT: u64 = 1 << 22;

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    features: Option<Spanned<List>>,
    groups: Option<Spanned<List>>,
    memory_reserve: Option<Spanned<String>>,
    acquire_group: Option<String>,
    acquire_users: Option<Spanned<List>>,
    build_control_listen: Option<Spanned<String>>,
    metrics_listen: Option<Spanned<toml::Value>>,
    #[serde(default)]
    health: HealthTable,
    #[serde(default)]
    nix_build_hook: bool,
    daemon_users: Option<Spanned<List>>,
    cgroup: Option<Spanned<PathBuf>>,
    history: Option<Spanned<PathBuf>>,
    build_directory: Option<Spanned<PathBuf>>,
    max_tasks: Option<Spanned<i64>>,
    max_requests: Option<Spanned<i64>>,
    #[serde(default)]
    observe_only: bool,
    #[serde(default)]
    when_stopped: WhenStopped,
    #[serde(default)]
    devices: BTreeMap<Spanned<String>, DeviceTable>,
    #[serde(default)]
    rule: Vec<Spanned<RuleTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table that starts with [[rule]]")]
struct RuleTable {
    name: Option<String>,
    feature: Option<Spanned<String>>,
    needs: Option<Spanned<List>>,
    priority: Option<Spanned<i64>>,
}

/// Words, written as one string or as an array of them.
enum List {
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

fn words(list: &Spanned<List>) -> Vec<(&str, Range<usize>)> {
    let strings: Vec<(&String, Range<usize>)> = match list.get_ref() {
        List::One(text) => vec![(text, list.span())],
        List::Many(items) => items.iter().map(|item| (item.get_ref(), item.span())).collect(),
    };
    strings
        .into_iter()
        .flat_map(|(text, span)| split_list(text).map(move |word| (word, span.clone())))
        .collect()
}

pub(super) fn parse(source: &Source<'_>) -> Result<Config> {
    let file: File = toml::from_str(source.text).map_err(|error| source.syntax_error(&error))?;
    let mut config = Config {
        when_stopped: file.when_stopped,
        observe_only: file.observe_only,
        ..Config::default()
    };
    if let Some(groups) = &file.groups {
        config.groups = read_groups(source, groups)?;
    }
    if let Some(features) = &file.features {
        config.features = read_offer(source, features, &config.groups)?;
    }
    if let Some(reserve) = &file.memory_reserve {
        config.memory_reserve = Some(match reserve.get_ref().trim() {
            "0" => 0,
            text => parse_amount(MEM, text)
                .map_err(|flaw| source.error(reserve.span(), format_args!("`{text}` {flaw}")))?,
        });
    }
    if let Some(group) = file.acquire_group {
        config.acquire_group = group;
    }
    let names = |list: &Option<Spanned<List>>| {
        list.iter().flat_map(words).map(|(name, _)| name.to_owned()).collect()
    };
    (config.acquire_users, config.daemon_users) =
        (names(&file.acquire_users), names(&file.daemon_users));
    if let Some(address) = &file.build_control_listen {
        let wrong = |_| {
            source.error(
                address.span(),
                "this is not an address and port; write one such as \"127.0.0.1:7700\"",
            )
        };
        config.build_control_listen = Some(address.get_ref().trim().parse().map_err(wrong)?);
    }
    config.metrics_listen =
        file.metrics_listen.as_ref().map(|at| read_metrics_address(source, at)).transpose()?;
    config.nix_build_hook = file.nix_build_hook;
    config.health = file.health.read(source)?;
    let path = |written: &Option<Spanned<PathBuf>>| {
        written.as_ref().map(|path| read_path(source, path)).transpose()
    };
    config.cgroup = path(&file.cgroup)?;
    config.history = path(&file.history)?;
    config.build_directory = path(&file.build_directory)?;
    let count = |written: &Option<Spanned<i64>>| {
        written.as_ref().map(|count| read_count(source, count)).transpose()
    };
    config.max_tasks = count(&file.max_tasks)?;
    config.max_requests =
        count(&file.max_requests)?.map_or(config.max_requests, |most| most as usize);
    read_devices(source, &file.devices, &mut config)?;
    config.rules = file
        .rule
        .iter()
        .map(|rule| read_rule(source, rule, &config.groups))
        .collect::<Result<_>>()?;
    Ok(config)
}

fn read_count(source: &Source<'_>, written: &Spanned<i64>) -> Result<u64> {
    let count =
        u64::try_from(*written.get_ref()).ok().filter(|count| (1..=MAX_COUNT).contains(count));
    count.ok_or_else(|| {
        source.error(written.span(), format_args!("write a number from 1 to {MAX_COUNT}"))
    })
}

fn read_groups(source: &Source<'_>, list: &Spanned<List>) -> Result<Vec<String>> {
    let mut groups: Vec<String> = Vec::new();
    for (group, span) in words(list) {
        if !is_valid_name(group) || group.contains('.') {
            return Err(source.error(
                span,
                format_args!("`{group}` cannot name a group; use letters, digits, - and _"),
            ));
        }
        if !groups.iter().any(|known| known == group) {
            groups.push(group.to_owned());
        }
    }
    Ok(groups)
}

fn read_offer(source: &Source<'_>, list: &Spanned<List>, groups: &[String]) -> Result<Offer> {
    let mut offer = Offer::default();
    for (word, span) in words(list) {
        let Feature { group, name, amount } =
            Feature::parse(word, groups).map_err(|error| source.error(span.clone(), error))?;
        let problem = if group.is_some() {
            format!("`{word}` names a group, which only a request can; offer `{name}` itself")
        } else if name.starts_with(|c: char| c.is_ascii_digit()) && parse_amount(MEM, &name).is_ok()
        {
            format!(
                "`{word}` is an amount with no name; join it to its name with a colon, as in `mem:4`"
            )
        } else if offer.names(&name) && offer.amount(&name) != amount {
            format!("`{name}` is offered twice, with different amounts; keep one")
        } else {
            offer.set(&name, amount);
            continue;
        };
        return Err(source.error(span, problem));
    }
    Ok(offer)
}

fn read_rule(source: &Source<'_>, table: &Spanned<RuleTable>, groups: &[String]) -> Result<Rule> {
    let RuleTable { name, feature, needs, priority } = table.get_ref();
    let parse = |word: &str, span: Range<usize>| {
        Feature::parse(word, groups).map_err(|error| source.error(span, error))
    };
    if name.is_none() && feature.is_none() {
        return Err(source.error(table.span(), "this rule matches nothing; give it `name` or `feature` (name = \"*\" matches every build)"));
    }
    if needs.is_none() && priority.is_none() {
        return Err(
            source.error(table.span(), "this rule changes nothing; give it `needs` or `priority`")
        );
    }
    let in_range = |written: &Spanned<i64>| {
        let number = i32::try_from(*written.get_ref())
            .ok()
            .filter(|number| number.unsigned_abs() <= MAX_PRIORITY);
        number.ok_or_else(|| {
            source.error(
                written.span(),
                format_args!("write a priority from -{MAX_PRIORITY} to {MAX_PRIORITY}"),
            )
        })
    };
    let feature = match feature {
        Some(word) => match parse(word.get_ref().trim(), word.span())? {
            Feature { amount: Some(_), name, .. } => {
                return Err(source.error(
                    word.span(),
                    format_args!("a rule matches a feature whatever its amount; write `{name}`"),
                ));
            }
            bare => Some(bare),
        },
        None => None,
    };
    Ok(Rule {
        name: name.as_deref().map(|pattern| WildMatch::new(pattern.trim())),
        feature,
        priority: priority.as_ref().map(in_range).transpose()?,
        needs: needs
            .iter()
            .flat_map(words)
            .map(|(word, span)| parse(word, span))
            .collect::<Result<_>>()?,
        line: source.line(&table.span()),
    })
}

pub(super) fn read_path(source: &Source<'_>, written: &Spanned<PathBuf>) -> Result<PathBuf> {
    let path = written.get_ref();
    let plain = path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
    if !plain {
        let message =
            format!("`{}` is not a full path; start it with / and leave out `..`", path.display());
        return Err(source.error(written.span(), message));
    }
    Ok(path.components().collect())
}
