//! The devices that the configuration names, as the host has them now.

mod access;
mod cards;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

pub use access::{Access, GrantedNode};
pub(crate) use cards::asks_for_card;

use crate::config::Vendor;
use crate::feature::Needs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceNumber {
    pub block: bool,
    pub major: u32,
    pub minor: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub vendor: Vendor,
    pub nodes: Vec<PathBuf>,
    pub uuid: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub path: PathBuf,
    /// The error says what is wrong with the node.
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
    pub missing_paths: Vec<PathBuf>,
    /// Those of `paths` that the others need from a store, and why that could not be found out.
    pub closure: BTreeSet<PathBuf>,
    pub closure_error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    pub devices: BTreeMap<String, Device>,
}

impl Gpu {
    pub fn overlaps(&self, nodes: &[PathBuf]) -> bool {
        self.nodes.iter().any(|node| nodes.contains(node))
    }
}

impl Node {
    fn fault(&self) -> Option<&str> {
        self.number.as_ref().err().map(String::as_str)
    }
}

impl Unit {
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
    /// Why the devices that are present cannot serve `needs`.
    pub fn obstacle_to(&self, needs: &Needs) -> Option<String> {
        needs.features().find_map(|wanted| {
            let device = self.devices.get(&wanted.name)?;
            let in_base = wanted.group.as_ref().and(needs.base.amount(&wanted.name)).unwrap_or(0);
            let units = || device.units().iter();
            let present = units().filter(|unit| unit.fault().is_none()).count() as u64;
            let is_short = wanted.amount.unwrap_or(0) + in_base > present;
            let fault =
                device.common_fault().or(units().find_map(Unit::fault).filter(|_| is_short))?;
            Some(format!("it needs {wanted}, and {fault}; {REMEDY}"))
        })
    }

    pub fn faults(&self) -> Vec<String> {
        let mut faults: Vec<String> = Vec::new();
        for (name, device) in &self.devices {
            let not_offered =
                |what: &str, fault| format!("{what} is not offered: {fault}; {REMEDY}");
            faults.extend(device.common_fault().map(|fault| not_offered(name, fault)));
            for (index, unit) in device.units().iter().enumerate() {
                faults.extend(unit.fault().map(|it| not_offered(&format!("{name}/{index}"), it)));
            }
            faults.extend(device.missing_paths.iter().map(|it| it.display()).map(|path| {
                format!("holders of {name} will lack {path}, which is missing; correct its `paths`")
            }));
            faults.extend(device.closure_error.iter().map(|why| {
                format!("holders of {name} may lack what its `paths` need from the store: {why}")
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

    /// The paths whose coming or going changes the inventory.
    pub fn watched_paths(&self) -> Vec<PathBuf> {
        let nodes = self.devices.values().flat_map(Device::nodes).map(|node| &node.path);
        nodes.chain(self.devices.values().flat_map(|it| &it.missing_paths)).cloned().collect()
    }
}

const REMEDY: &str = "attach the device and load its driver, or correct the configuration";
