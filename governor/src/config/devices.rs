//! The `[devices.NAME]` tables.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use super::source::{Result, each, mistake, optional, read_path};
use super::{Config, Device, Vendor};
use crate::feature::{CPU, DISK, Feature, KVM, MEM};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as [devices.gpu]")]
pub(super) struct DeviceTable {
    units: Vec<Spanned<Vec<Spanned<PathBuf>>>>,
    shared: Vec<Spanned<PathBuf>>,
    proxy: Option<Spanned<PathBuf>>,
    paths: Vec<Spanned<PathBuf>>,
    discover: Option<Spanned<Discover>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, or a list from \"nvidia\", \"amd\" and \"intel\"")]
enum Discover {
    All(bool),
    Only(Vec<String>),
}

/// What has been read so far.
#[derive(Default)]
pub(super) struct Devices {
    nodes: BTreeSet<PathBuf>,
}

impl Devices {
    /// A device that `config` has already stays as it is.
    pub fn add(
        &mut self,
        tables: &BTreeMap<Spanned<String>, DeviceTable>,
        config: &mut Config,
    ) -> Result<()> {
        for (key, table) in tables {
            let is_built_in = |it: &Feature| [CPU, MEM, DISK].contains(&it.name.as_str());
            let parsed =
                Feature::parse(key.get_ref(), &config.groups).ok().filter(|it| !is_built_in(it));
            let Some(Feature { group: None, name, amount: None }) = parsed else {
                let advice = "use a plain name such as `gpu`";
                return mistake(key, format!("`{key}` cannot name a device; {advice}"));
            };
            if config.devices.contains_key(&name) {
                continue;
            }
            let device = read_device(table, &mut self.nodes)?;
            let (stated, units) = (config.features.amount(&name), device.units.len() as u64);
            if let Some(problem) = contradiction(&name, &device, stated) {
                return mistake(key, format!("`{name}` {problem}"));
            }
            let count = if units > 0 { Some(units) } else { stated };
            config.features.set(&name, count);
            config.devices.insert(name, device);
        }
        Ok(())
    }

    pub fn add_usual_kvm(self, config: &mut Config) {
        let node = PathBuf::from("/dev/kvm");
        if config.features.amount(KVM).is_some() && !self.nodes.contains(&node) {
            let kvm = config.devices.entry(KVM.to_owned()).or_default();
            if *kvm == (Device { paths: kvm.paths.clone(), ..Device::default() }) {
                kvm.shared.push(node);
            }
        }
    }
}

fn read_device(table: &DeviceTable, listed: &mut BTreeSet<PathBuf>) -> Result<Device> {
    let mut file_names: BTreeSet<PathBuf> = BTreeSet::new();
    let mut node = |written: &Spanned<PathBuf>| -> Result<PathBuf> {
        let path = read_path(written)?;
        let problem = if !listed.insert(path.clone()) {
            "is listed twice; a node belongs to one unit, or to one `shared` list"
        } else if !file_names.insert(path.file_name().unwrap_or_default().into()) {
            "has the same file name as another node of this device; name one of them by a symbolic link"
        } else {
            return Ok(path);
        };
        mistake(written, format!("{} {problem}", path.display()))
    };
    let mut device = Device::default();
    for unit in &table.units {
        if unit.get_ref().is_empty() {
            let advice = "list its nodes, as in [\"/dev/dri/renderD128\"]";
            return mistake(unit, format!("this unit is empty; {advice}"));
        }
        device.units.push(each(unit.get_ref(), &mut node)?);
    }
    device.shared = each(&table.shared, &mut node)?;
    device.proxy = optional(&table.proxy, &mut node)?;
    device.paths = each(&table.paths, read_path)?;
    device.discover = optional(&table.discover, read_vendors)?.unwrap_or_default();
    Ok(device)
}

fn read_vendors(written: &Spanned<Discover>) -> Result<Vec<Vendor>> {
    let vendor = |name: &String| {
        let known = Vendor::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name.trim()));
        let problem = format!("`{name}` is no known vendor; use \"nvidia\", \"amd\" or \"intel\"");
        known.map_or(mistake(written, problem), Ok)
    };
    match written.get_ref() {
        Discover::All(all) => Ok(if *all { Vendor::ALL.to_vec() } else { Vec::new() }),
        Discover::Only(names) => each(names, vendor),
    }
}

/// Finds a contradiction within the table, or between it and the count that `features` states.
fn contradiction(name: &str, device: &Device, stated: Option<u64>) -> Option<String> {
    let (units, discovers) = (device.units.len() as u64, !device.discover.is_empty());
    Some(if device.proxy.is_some() && (units > 0 || discovers) {
        "has both a proxy and units; make them two devices".to_owned()
    } else if device.proxy.is_some() && stated.is_none() {
        let advice = format!("add its number of handles to `features`, as in \"{name}:2\"");
        format!("is proxied but not counted; {advice}")
    } else if discovers && stated.is_some() {
        "is discovered, so the host decides its count; take it out of `features`".to_owned()
    } else if units > 0 && stated.is_some_and(|stated| stated != units) {
        format!("has {units} units, but `features` says otherwise; take it out of `features`")
    } else if *device == Device::default() {
        "lists nothing; give it `units`, `shared`, `proxy` or `discover`".to_owned()
    } else {
        return None;
    })
}
