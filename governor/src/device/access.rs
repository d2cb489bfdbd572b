//! What one grant may use, worked out from its needs and its units.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{DeviceNumber, ExtraPath, Gpu, Inventory, Node};
use crate::config::Vendor;
use crate::feature::Needs;
use crate::text::join;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    pub nodes: Vec<GrantedNode>,
    /// Every other node that we govern. That includes those behind a proxy, even for a holder.
    pub denied: Vec<DeviceNumber>,
    pub paths: BTreeSet<ExtraPath>,
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct GrantedNode {
    pub feature: String,
    pub path: PathBuf,
    pub number: DeviceNumber,
    /// For a proxied node, how many handles may be open at once.
    pub handles: Option<u64>,
}

impl Access {
    /// The nodes that the build opens itself.
    pub fn direct(&self) -> Vec<DeviceNumber> {
        self.nodes.iter().filter(|node| node.handles.is_none()).map(|node| node.number).collect()
    }
}

impl Inventory {
    /// For a build with `needs` that is inside `groups` and has the units with `unit_keys`.
    pub fn access(&self, needs: &Needs, groups: &BTreeSet<String>, unit_keys: &[&str]) -> Access {
        let demands =
            || groups.iter().filter_map(|group| needs.groups.get(group)).chain([&needs.base]);
        let mut access = Access::default();
        let mut gpus: Vec<&Gpu> = Vec::new();
        let is_wanted = |name: &str| demands().any(|demand| demand.names(name));
        for (feature, device) in self.devices.iter().filter(|(name, _)| is_wanted(name)) {
            let units = device.units().iter().filter(|unit| unit_keys.contains(&unit.key.as_str()));
            let granted = |node: &Node, handles: Option<u64>| {
                let (path, number) = (node.path.clone(), node.number.clone().ok()?);
                Some(GrantedNode { feature: feature.clone(), path, number, handles })
            };
            let direct = units.clone().flat_map(|unit| &unit.nodes).chain(&device.shared);
            access.nodes.extend(direct.filter_map(|node| granted(node, None)));
            let handles: u64 = demands().filter_map(|demand| demand.amount(feature)).sum();
            let proxy = device.proxy.as_ref().filter(|_| handles > 0);
            access.nodes.extend(proxy.and_then(|node| granted(node, Some(handles))));
            access.paths.extend(device.paths.iter().cloned());
            gpus.extend(units.filter_map(|unit| unit.gpu.as_ref()));
        }
        let direct = access.direct();
        let nodes = self.devices.values().flat_map(|device| device.nodes());
        let governed: BTreeSet<DeviceNumber> = nodes.flat_map(|it| it.number.clone()).collect();
        access.denied = governed.into_iter().filter(|number| !direct.contains(number)).collect();
        access.environment.extend(Vendor::ALL.iter().filter_map(|it| visible_devices(*it, &gpus)));
        access
    }
}

/// The variable for this vendor's runtime, with its value. The runtimes number only the cards that
/// they can open, so a card with no UUID is named by its index among those.
fn visible_devices(vendor: Vendor, gpus: &[&Gpu]) -> Option<(String, String)> {
    let variable = match vendor {
        Vendor::Nvidia => "CUDA_VISIBLE_DEVICES",
        Vendor::Amd => "ROCR_VISIBLE_DEVICES",
        Vendor::Intel => "ZE_AFFINITY_MASK",
    };
    let cards: Vec<&&Gpu> = gpus.iter().filter(|gpu| gpu.vendor == vendor).collect();
    let uuids: Option<Vec<&String>> = cards.iter().map(|gpu| gpu.uuid.as_ref()).collect();
    let list = uuids.map_or_else(|| join(0..cards.len(), ","), |uuids| join(uuids, ","));
    (!cards.is_empty()).then(|| (variable.to_owned(), list))
}
