//! The devices that the configuration names, as the host has them now.

mod access;
mod cdi;
mod discover;
mod handles;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use governor::config::{self, Vendor};
use governor::feature::Needs;

pub use access::{Access, GrantedNode};
pub use discover::{Discovery, Gpu};
pub use handles::open_handles;

use crate::cgroup::DeviceNumber;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub path: PathBuf,
    /// Or a sentence on what is wrong with the node.
    pub number: Result<DeviceNumber, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    /// Names the unit across reloads and restarts.
    pub key: String,
    pub nodes: Vec<Node>,
    pub gpu: Option<Gpu>,
}

/// A host path that holders of a device see, read-only.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExtraPath {
    pub source: PathBuf,
    pub target: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    /// Absent for a device that does not come in units.
    pub units: Option<Vec<Unit>>,
    pub shared: Vec<Node>,
    pub proxy: Option<Node>,
    pub paths: Vec<ExtraPath>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub devices: BTreeMap<String, Device>,
}

impl Node {
    fn probe(path: &Path) -> Self {
        let number = match path.metadata() {
            Ok(node) if node.file_type().is_char_device() || node.file_type().is_block_device() => {
                Ok(DeviceNumber {
                    block: node.file_type().is_block_device(),
                    major: rustix::fs::major(node.rdev()),
                    minor: rustix::fs::minor(node.rdev()),
                })
            }
            Ok(_) => Err(format!("{} is not a device node", path.display())),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Err(format!("{} is missing", path.display()))
            }
            Err(error) => Err(format!("{} cannot be examined: {error}", path.display())),
        };
        Self { path: path.to_owned(), number }
    }

    fn fault(&self) -> Option<&str> {
        self.number.as_ref().err().map(String::as_str)
    }
}

impl Unit {
    fn probe(paths: &[PathBuf], gpu: Option<Gpu>) -> Self {
        let key = paths.first().map(|path| path.display().to_string()).unwrap_or_default();
        Self { key, nodes: paths.iter().map(|path| Node::probe(path)).collect(), gpu }
    }

    pub fn fault(&self) -> Option<&str> {
        self.nodes.iter().find_map(Node::fault)
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.nodes.iter().map(|node| node.path.clone()).collect()
    }
}

impl Device {
    pub fn units(&self) -> &[Unit] {
        self.units.as_deref().unwrap_or_default()
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.units().iter().flat_map(|unit| &unit.nodes).chain(&self.shared).chain(&self.proxy)
    }

    /// What keeps every holder from using it.
    fn common_fault(&self) -> Option<&str> {
        let nothing_found =
            self.units.as_ref().is_some_and(Vec::is_empty).then_some("no such GPU was discovered");
        self.shared.iter().chain(&self.proxy).find_map(Node::fault).or(nothing_found)
    }
}

impl Inventory {
    /// A discovered unit of `earlier` that has gone stays listed, so builds can wait for its return.
    pub fn probe(
        configured: &BTreeMap<String, config::Device>,
        discovery: &Discovery,
        earlier: &Inventory,
    ) -> Self {
        let mut inventory = Self::default();
        for (name, config) in configured {
            let gpu_of = |paths: &[PathBuf]| {
                let resolved: Vec<PathBuf> =
                    paths.iter().map(|path| path.canonicalize().unwrap_or(path.clone())).collect();
                discovery.gpus.iter().find(|gpu| gpu.overlaps(&resolved)).cloned()
            };
            let mut units: Vec<Unit> =
                config.units.iter().map(|paths| Unit::probe(paths, gpu_of(paths))).collect();
            let seen_before = earlier
                .devices
                .get(name)
                .into_iter()
                .flat_map(Device::units)
                .filter_map(|unit| unit.gpu.as_ref());
            let as_found_now = seen_before.map(|gone| {
                discovery.gpus.iter().find(|gpu| gpu.overlaps(&gone.nodes)).unwrap_or(gone)
            });
            for gpu in as_found_now
                .chain(&discovery.gpus)
                .filter(|gpu| config.discover.contains(&gpu.vendor))
            {
                let listed = configured
                    .values()
                    .flat_map(|device| &device.units)
                    .any(|paths| gpu_of(paths).as_ref() == Some(gpu));
                let taken = units
                    .iter()
                    .chain(inventory.devices.values().flat_map(Device::units))
                    .any(|unit| gpu.overlaps(&unit.paths()));
                if !listed && !taken {
                    units.push(Unit::probe(&gpu.nodes, Some(gpu.clone())));
                }
            }
            let mut shared: Vec<&PathBuf> = config.shared.iter().collect();
            shared.extend(
                of_vendors(&discovery.shared, &config.discover)
                    .filter(|path| !config.shared.contains(path)),
            );
            let in_place = config
                .paths
                .iter()
                .map(|path| ExtraPath { source: path.clone(), target: path.clone() });
            let device = Device {
                units: (!units.is_empty() || !config.discover.is_empty()).then_some(units),
                shared: shared.into_iter().map(|path| Node::probe(path)).collect(),
                proxy: config.proxy.as_deref().map(Node::probe),
                paths: in_place
                    .chain(of_vendors(&discovery.paths, &config.discover).cloned())
                    .collect(),
            };
            inventory.devices.insert(name.clone(), device);
        }
        inventory
    }

    /// Why the devices that are present cannot serve `needs`.
    pub fn obstacle_to(&self, needs: &Needs) -> Option<String> {
        needs.features().find_map(|wanted| {
            let device = self.devices.get(&wanted.name)?;
            let in_base = wanted.group.as_ref().and(needs.base.amount(&wanted.name)).unwrap_or(0);
            let present =
                device.units().iter().filter(|unit| unit.fault().is_none()).count() as u64;
            let unit_fault = device
                .units()
                .iter()
                .find_map(Unit::fault)
                .filter(|_| wanted.amount.unwrap_or(0) + in_base > present);
            Some(format!(
                "it needs {wanted}, and {}; {REMEDY}",
                device.common_fault().or(unit_fault)?
            ))
        })
    }

    pub fn faults(&self) -> Vec<String> {
        let mut faults: Vec<String> = Vec::new();
        for (name, device) in &self.devices {
            faults.extend(
                device
                    .common_fault()
                    .map(|fault| format!("{name} is not offered: {fault}; {REMEDY}")),
            );
            for (index, unit) in device.units().iter().enumerate() {
                faults.extend(
                    unit.fault()
                        .map(|fault| format!("{name}/{index} is not offered: {fault}; {REMEDY}")),
                );
            }
            let absent = device.paths.iter().filter(|path| !path.source.exists());
            faults.extend(absent.map(|path| {
                format!(
                    "holders of {name} will lack {}, which is missing; correct its `paths`",
                    path.source.display()
                )
            }));
        }
        faults
    }

    /// The units of `name` that work.
    pub fn working_units<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Unit> + use<'a> {
        let device = self.devices.get(name).filter(|device| device.common_fault().is_none());
        device.into_iter().flat_map(Device::units).filter(|unit| unit.fault().is_none())
    }

    pub fn is_out_of_order(&self, name: &str) -> bool {
        self.devices.get(name).is_some_and(|device| device.common_fault().is_some())
    }

    pub fn node_paths(&self) -> Vec<PathBuf> {
        self.devices.values().flat_map(Device::nodes).map(|node| node.path.clone()).collect()
    }
}

const REMEDY: &str = "attach the device and load its driver, or correct the configuration";

fn of_vendors<'a, T>(
    items: &'a [(Vendor, T)],
    vendors: &'a [Vendor],
) -> impl Iterator<Item = &'a T> {
    items.iter().filter(|(vendor, _)| vendors.contains(vendor)).map(|(_, item)| item)
}
