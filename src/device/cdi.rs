//! Container Device Interface files, in which vendors' tools list each card's nodes and libraries.
//! No hook is run. Where one would make a link to a library, that library is mounted once more.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use governor::config::Vendor;
use serde::Deserialize;

use super::discover::{common_nodes, is_uuid};
use super::{Discovery, ExtraPath, Gpu};

/// The versions that are tried for a library's links, as in libcuda.so.1. NVIDIA's go up to 4.
const MOST_SONAMES: u32 = 10;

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
    hooks: Vec<Hook>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hook {
    args: Vec<String>,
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

    fn paths(&self) -> Vec<ExtraPath> {
        let mounted = |it: &Mount| ExtraPath {
            source: it.host_path.clone(),
            target: it.container_path.clone(),
        };
        let mut paths: Vec<ExtraPath> = self.mounts.iter().map(mounted).collect();
        let sonames: Vec<ExtraPath> = paths.iter().flat_map(links_beside).collect();
        paths.extend(sonames);
        // As in `--link libcuda.so.1::/usr/lib/libcuda.so`.
        let arguments = self.hooks.iter().flat_map(|hook| &hook.args);
        for (original, link) in arguments.filter_map(|argument| argument.split_once("::")) {
            let (original, target) = (where_it_leads(link, original), PathBuf::from(link));
            let source = paths.iter().find(|it| it.target == original).map(|it| it.source.clone());
            paths.extend(source.map(|source| ExtraPath { source, target }));
        }
        let mut targets: BTreeSet<PathBuf> = BTreeSet::new();
        paths.retain(|path| targets.insert(path.target.clone()));
        paths
    }
}

/// Where a link with this `text` would lead in a container. The host's own links are not followed.
fn where_it_leads(link: &str, text: &str) -> PathBuf {
    let mut path = PathBuf::new();
    for component in Path::new(link).with_file_name(text).components() {
        match component {
            Component::ParentDir => _ = path.pop(),
            other => path.push(other),
        }
    }
    path
}

/// The links to a library, such as libcuda.so.1. In a container a hook would have ldconfig make
/// them, so we take those that the host has.
fn links_beside(library: &ExtraPath) -> Vec<ExtraPath> {
    let Ok(real) = library.source.canonicalize() else { return Vec::new() };
    let name = library.source.file_name().unwrap_or_default().to_string_lossy();
    let Some((stem, _)) = name.split_once(".so.") else { return Vec::new() };
    let names = (0..MOST_SONAMES).map(|number| format!("{stem}.so.{number}"));
    let is_link =
        |it: &String| library.source.with_file_name(it).canonicalize().is_ok_and(|it| it == real);
    let link = |it: String| ExtraPath {
        source: library.source.clone(),
        target: library.target.with_file_name(it),
    };
    names.filter(is_link).map(link).collect()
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
    found.paths.extend(specification.container_edits.paths().into_iter().map(|it| (vendor, it)));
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
