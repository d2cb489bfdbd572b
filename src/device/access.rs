//! What one grant may use, worked out from what it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use governor::config::Vendor;
use governor::feature::Needs;
use governor::text::join;

use super::{ExtraPath, Gpu, Inventory, Node, Unit};
use crate::cgroup::DeviceNumber;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    pub nodes: Vec<GrantedNode>,
    /// Every other node that we govern. That includes those behind a proxy, even for a holder.
    pub denied: Vec<DeviceNumber>,
    pub paths: BTreeSet<ExtraPath>,
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct GrantedNode {
    pub feature: String,
    pub path: PathBuf,
    pub number: DeviceNumber,
    /// For a proxied node, how many handles may be open at once.
    pub handles: Option<u64>,
}

impl GrantedNode {
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

impl Access {
    /// The nodes that the build opens itself.
    pub fn direct(&self) -> Vec<DeviceNumber> {
        self.nodes.iter().filter(|node| node.handles.is_none()).map(|node| node.number).collect()
    }
}

impl Inventory {
    /// For a build with `needs` that is inside `groups` and holds the units with `unit_keys`.
    pub fn access(&self, needs: &Needs, groups: &BTreeSet<String>, unit_keys: &[&str]) -> Access {
        let demands =
            || groups.iter().filter_map(|group| needs.groups.get(group)).chain([&needs.base]);
        let mut access = Access::default();
        let mut gpus: Vec<&Gpu> = Vec::new();
        for (feature, device) in
            self.devices.iter().filter(|(name, _)| demands().any(|demand| demand.names(name)))
        {
            let units: Vec<&Unit> = device
                .units()
                .iter()
                .filter(|unit| unit_keys.contains(&unit.key.as_str()))
                .collect();
            let granted = |node: &Node, handles: Option<u64>| {
                Some(GrantedNode {
                    feature: feature.clone(),
                    path: node.path.clone(),
                    number: node.number.clone().ok()?,
                    handles,
                })
            };
            let direct = units.iter().flat_map(|unit| &unit.nodes).chain(&device.shared);
            access.nodes.extend(direct.filter_map(|node| granted(node, None)));
            let handles: u64 = demands().filter_map(|demand| demand.amount(feature)).sum();
            access.nodes.extend(
                device
                    .proxy
                    .as_ref()
                    .filter(|_| handles > 0)
                    .and_then(|node| granted(node, Some(handles))),
            );
            access.paths.extend(device.paths.iter().cloned());
            gpus.extend(units.iter().filter_map(|unit| unit.gpu.as_ref()));
        }
        let direct = access.direct();
        let governed: BTreeSet<DeviceNumber> = self
            .devices
            .values()
            .flat_map(|device| device.nodes())
            .filter_map(|node| node.number.clone().ok())
            .collect();
        access.denied = governed.into_iter().filter(|number| !direct.contains(number)).collect();
        access.environment = visible_device_variables(&gpus);
        access
    }
}

/// The runtimes number only the cards that they can open, so a card with no UUID is named by its
/// place among those.
fn visible_device_variables(gpus: &[&Gpu]) -> BTreeMap<String, String> {
    let mut variables: BTreeMap<String, String> = BTreeMap::new();
    for (vendor, variable) in [
        (Vendor::Nvidia, "CUDA_VISIBLE_DEVICES"),
        (Vendor::Amd, "ROCR_VISIBLE_DEVICES"),
        (Vendor::Intel, "ZE_AFFINITY_MASK"),
    ] {
        let cards: Vec<&&Gpu> = gpus.iter().filter(|gpu| gpu.vendor == vendor).collect();
        if !cards.is_empty() {
            let uuids: Option<Vec<&String>> = cards.iter().map(|gpu| gpu.uuid.as_ref()).collect();
            variables.insert(
                variable.to_owned(),
                uuids.map_or_else(|| join(0..cards.len(), ","), |uuids| join(uuids, ",")),
            );
        }
    }
    variables
}
