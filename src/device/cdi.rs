//! Container Device Interface files, in which vendors' tools list each card's nodes and libraries.
//! Their hooks and variables are for container runtimes, and are ignored.

use std::path::{Path, PathBuf};

use anyhow::Result;
use governor::config::Vendor;
use serde::Deserialize;

use super::discover::{common_nodes, is_uuid};
use super::{Discovery, ExtraPath, Gpu};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Specification {
    kind: String,
    devices: Vec<Device>,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Edits {
    device_nodes: Vec<DeviceNode>,
    mounts: Vec<Mount>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeviceNode {
    path: PathBuf,
    host_path: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
}

impl Edits {
    fn nodes(&self) -> impl Iterator<Item = PathBuf> {
        self.device_nodes.iter().map(|node| node.host_path.as_ref().unwrap_or(&node.path).clone())
    }
}

pub(super) fn merge(file: &Path, found: &mut Discovery) -> Result<()> {
    let text =
        || std::fs::read_to_string(file).map(|it| it.trim_start_matches('\u{feff}').to_owned());
    let specification: Specification = match file.extension().and_then(|it| it.to_str()) {
        Some("json") => serde_json::from_str(&text()?)?,
        Some("yaml" | "yml") => serde_norway::from_str(&text()?)?,
        _ => return Ok(()),
    };
    let is_meant = |vendor: &Vendor| specification.kind == format!("{}.com/gpu", vendor.name());
    let Some(vendor) = Vendor::ALL.into_iter().find(is_meant) else { return Ok(()) };
    let mut common: Vec<PathBuf> = specification.container_edits.nodes().collect();
    common.extend(common_nodes(vendor).iter().map(PathBuf::from));
    for device in specification.devices.iter().filter(|device| device.name != "all") {
        let nodes: Vec<PathBuf> =
            device.container_edits.nodes().filter(|node| !common.contains(node)).collect();
        let uuid = is_uuid(&device.name).then(|| device.name.clone());
        // One card is listed under its index and its UUID, and again for each of its partitions.
        match found.gpus.iter_mut().find(|gpu| gpu.overlaps(&nodes)) {
            Some(known) => known.uuid = known.uuid.take().or(uuid),
            None if !nodes.is_empty() => found.gpus.push(Gpu { vendor, nodes, uuid }),
            None => {}
        }
    }
    found.shared.extend(common.into_iter().map(|node| (vendor, node)));
    let path = |mount: Mount| ExtraPath { source: mount.host_path, target: mount.container_path };
    found
        .paths
        .extend(specification.container_edits.mounts.into_iter().map(|it| (vendor, path(it))));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_specification() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("gpu.yaml");
        let example = "kind: nvidia.com/gpu\ndevices:\n- name: GPU-5f3a\n  containerEdits:\n    deviceNodes:\n    - path: /dev/nvidia0\n\
        containerEdits:\n  mounts:\n  - {hostPath: /a, containerPath: /b}\n";
        governor::fuzz::bytes(&[example.as_bytes()], |text| {
            std::fs::write(&file, text).unwrap();
            let mut found = Discovery::default();
            let is_read = merge(&file, &mut found).is_ok();
            assert!(found.gpus.iter().all(|gpu| !gpu.nodes.is_empty()));
            is_read
        });
    }
}
