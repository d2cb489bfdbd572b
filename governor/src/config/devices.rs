//! The `[devices.NAME]` tables.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use super::file::{Result, read_path};
use super::source::Source;
use super::{Config, Device, Vendor};
use crate::feature::{CPU, DISK, Feature, KVM, MEM, Offer};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [devices.gpu]")]
pub(super) struct DeviceTable {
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

pub(super) fn read_devices(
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
