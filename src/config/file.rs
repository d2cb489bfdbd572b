//! The file's shape, and the checks that turn it into a `Config`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::path::{Component, PathBuf};

use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use toml::Spanned;
use wildmatch::WildMatch;

use super::health::{HealthTable, read_metrics_address};
use super::source::Source;
use super::{Config, ConfigError, Device, Rule, Vendor, WhenStopped};
use crate::feature::{
    CPU, DISK, Feature, KVM, MEM, Offer, is_valid_name, parse_amount, split_list,
};

const MAX_PRIORITY: u32 = 100;

type Result<T> = std::result::Result<T, ConfigError>;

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
#[serde(deny_unknown_fields, expecting = "a table such as [devices.gpu]")]
struct DeviceTable {
    #[serde(default)]
    units: Vec<Spanned<Vec<Spanned<PathBuf>>>>,
    #[serde(default)]
    shared: Vec<Spanned<PathBuf>>,
    proxy: Option<Spanned<PathBuf>>,
    #[serde(default)]
    paths: Vec<Spanned<PathBuf>>,
    discover: Option<Spanned<Discover>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, or a list from \"nvidia\", \"amd\" and \"intel\"")]
enum Discover {
    All(bool),
    Only(Vec<String>),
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
    read_devices(source, &file.devices, &mut config)?;
    config.rules = file
        .rule
        .iter()
        .map(|rule| read_rule(source, rule, &config.groups))
        .collect::<Result<_>>()?;
    Ok(config)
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

fn read_devices(
    source: &Source<'_>,
    tables: &BTreeMap<Spanned<String>, DeviceTable>,
    config: &mut Config,
) -> Result<()> {
    let mut listed: BTreeSet<PathBuf> = BTreeSet::new();
    for (key, table) in tables {
        let fail = |message: String| source.error(key.span(), message);
        let name = match Feature::parse(key.get_ref(), &config.groups) {
            Ok(Feature { group: None, name, amount: None })
                if ![CPU, MEM, DISK].contains(&name.as_str()) =>
            {
                name
            }
            _ => {
                return Err(fail(format!(
                    "`{}` cannot name a device; use a plain name such as `gpu`",
                    key.get_ref()
                )));
            }
        };
        let device = read_device(source, table, &mut listed)?;
        let count = offered_count(&name, &device, &config.features).map_err(fail)?;
        config.features.set(&name, count);
        config.devices.insert(name, device);
    }
    if config.features.amount(KVM).is_some() && !listed.contains(&PathBuf::from("/dev/kvm")) {
        let kvm = config.devices.entry(KVM.to_owned()).or_default();
        if *kvm == (Device { paths: kvm.paths.clone(), ..Device::default() }) {
            kvm.shared.push("/dev/kvm".into());
        }
    }
    Ok(())
}

fn read_device(
    source: &Source<'_>,
    table: &DeviceTable,
    listed: &mut BTreeSet<PathBuf>,
) -> Result<Device> {
    let mut file_names: BTreeSet<PathBuf> = BTreeSet::new();
    let mut node = |written: &Spanned<PathBuf>| -> Result<PathBuf> {
        let path = read_path(source, written)?;
        let problem = if !listed.insert(path.clone()) {
            "is listed twice; a node belongs to one unit, or to one `shared` list"
        } else if !file_names.insert(path.file_name().unwrap_or_default().into()) {
            "has the same file name as another node of this device; name one of them by a symbolic link"
        } else {
            return Ok(path);
        };
        Err(source.error(written.span(), format_args!("{} {problem}", path.display())))
    };
    let mut device = Device::default();
    for unit in &table.units {
        if unit.get_ref().is_empty() {
            return Err(source.error(
                unit.span(),
                "this unit is empty; list its nodes, as in [\"/dev/dri/renderD128\"]",
            ));
        }
        device.units.push(unit.get_ref().iter().map(&mut node).collect::<Result<_>>()?);
    }
    device.shared = table.shared.iter().map(&mut node).collect::<Result<_>>()?;
    device.proxy = table.proxy.as_ref().map(&mut node).transpose()?;
    device.paths = table.paths.iter().map(|path| read_path(source, path)).collect::<Result<_>>()?;
    if let Some(discover) = &table.discover {
        let vendor = |name: &String| {
            Vendor::ALL
                .into_iter()
                .find(|vendor| vendor.name().eq_ignore_ascii_case(name.trim()))
                .ok_or_else(|| {
                    source.error(
                        discover.span(),
                        format_args!(
                            "`{name}` is no known vendor; use \"nvidia\", \"amd\" or \"intel\""
                        ),
                    )
                })
        };
        device.discover = match discover.get_ref() {
            Discover::All(true) => Vendor::ALL.to_vec(),
            Discover::All(false) => Vec::new(),
            Discover::Only(names) => names.iter().map(vendor).collect::<Result<_>>()?,
        };
    }
    Ok(device)
}

/// How much of a device is offered, given what `features` says of it.
fn offered_count(
    name: &str,
    device: &Device,
    features: &Offer,
) -> std::result::Result<Option<u64>, String> {
    let stated = features.amount(name);
    let units = device.units.len() as u64;
    let discovers = !device.discover.is_empty();
    if device.proxy.is_some() && (units > 0 || discovers) {
        Err(format!("`{name}` has both a proxy and units; make them two devices"))
    } else if device.proxy.is_some() && stated.is_none() {
        Err(format!(
            "`{name}` is proxied but not counted; add its number of handles to `features`, as in \"{name}:2\""
        ))
    } else if discovers && stated.is_some() {
        Err(format!(
            "`{name}` is discovered, so the host decides its count; take it out of `features`"
        ))
    } else if units > 0 && stated.is_some_and(|stated| stated != units) {
        Err(format!(
            "`{name}` has {units} units, but `features` says otherwise; take it out of `features`"
        ))
    } else if *device == Device::default() {
        Err(format!("`{name}` lists nothing; give it `units`, `shared`, `proxy` or `discover`"))
    } else {
        Ok(if units > 0 { Some(units) } else { stated })
    }
}

fn read_path(source: &Source<'_>, written: &Spanned<PathBuf>) -> Result<PathBuf> {
    let path = written.get_ref();
    let plain = path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
    if !plain {
        let message =
            format!("`{}` is not a full path; start it with / and leave out `..`", path.display());
        return Err(source.error(written.span(), message));
    }
    Ok(path.components().collect())
}
