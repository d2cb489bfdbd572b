//! Finding GPUs in sysfs, in NVIDIA's part of procfs, and in CDI files.

use std::fs;
use std::path::{Path, PathBuf};

use governor::config::Vendor;

use super::{ExtraPath, cdi};

const CDI_DIRECTORIES: [&str; 2] = ["etc/cdi", "var/run/cdi"];

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub vendor: Vendor,
    pub nodes: Vec<PathBuf>,
    pub uuid: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Discovery {
    pub gpus: Vec<Gpu>,
    pub shared: Vec<(Vendor, PathBuf)>,
    pub paths: Vec<(Vendor, ExtraPath)>,
    /// CDI files that could not be read.
    pub problems: Vec<String>,
}

impl Gpu {
    pub fn overlaps(&self, nodes: &[PathBuf]) -> bool {
        self.nodes.iter().any(|node| nodes.contains(node))
    }
}

/// The nodes that a vendor's driver has once, however many cards there are.
pub(super) fn common_nodes(vendor: Vendor) -> &'static [&'static str] {
    match vendor {
        Vendor::Nvidia => {
            &["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"]
        }
        Vendor::Amd => &["/dev/kfd"],
        Vendor::Intel => &[],
    }
}

impl Discovery {
    /// `root` is / except in tests.
    pub fn scan(root: &Path) -> Self {
        let gpus = sorted_entries(&root.join("sys/bus/pci/devices"))
            .iter()
            .filter_map(|card| pci_gpu(root, card))
            .collect();
        let mut found = Self { gpus, ..Self::default() };
        for file in
            CDI_DIRECTORIES.iter().flat_map(|directory| sorted_entries(&root.join(directory)))
        {
            if let Err(error) = cdi::merge(&file, &mut found) {
                found.problems.push(format!(
                    "{} is ignored, because it is not a CDI file: {error}",
                    file.display()
                ));
            }
        }
        for vendor in Vendor::ALL
            .into_iter()
            .filter(|vendor| found.gpus.iter().any(|gpu| gpu.vendor == *vendor))
        {
            found
                .shared
                .extend(common_nodes(vendor).iter().map(|node| (vendor, PathBuf::from(node))));
        }
        // Some of these nodes only appear once something has loaded their part of the driver.
        found
            .shared
            .retain(|(_, node)| node.strip_prefix("/").is_ok_and(|node| root.join(node).exists()));
        found.shared.sort();
        found.shared.dedup();
        found
    }

    /// Where a change means that a new scan may find something else.
    pub fn watched_paths() -> Vec<PathBuf> {
        ["dev", "dev/dri"]
            .iter()
            .chain(&CDI_DIRECTORIES)
            .map(|path| Path::new("/").join(path))
            .collect()
    }
}

fn sorted_entries(directory: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<PathBuf> =
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    entries.sort();
    entries
}

fn pci_gpu(root: &Path, card: &Path) -> Option<Gpu> {
    let attribute =
        |name: &str| fs::read_to_string(card.join(name)).ok().map(|text| text.trim().to_owned());
    let vendor = match attribute("vendor")?.as_str() {
        "0x10de" => Vendor::Nvidia,
        "0x1002" => Vendor::Amd,
        "0x8086" => Vendor::Intel,
        _ => return None,
    };
    let driver_file =
        root.join("proc/driver/nvidia/gpus").join(card.file_name()?).join("information");
    let information = fs::read_to_string(driver_file).unwrap_or_default();
    let field =
        |name: &str| information.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let minor: Option<u32> = field("Device Minor:").and_then(|minor| minor.parse().ok());
    let drm: Vec<String> = sorted_entries(&card.join("drm"))
        .iter()
        .filter_map(|entry| Some(entry.file_name()?.to_str()?.to_owned()))
        .collect();
    let drm_nodes = |prefix: &'static str| {
        drm.iter()
            .filter(move |name| name.starts_with(prefix))
            .map(|name| Path::new("/dev/dri").join(name))
    };
    let mut nodes: Vec<PathBuf> = minor
        .map(|minor| format!("/dev/nvidia{minor}").into())
        .into_iter()
        .chain(drm_nodes("renderD"))
        .collect();
    // With neither, it is another kind of device, or one that only drives a display.
    if nodes.is_empty() {
        return None;
    }
    nodes.extend(drm_nodes("card"));
    let uuid = match vendor {
        Vendor::Nvidia => field("GPU UUID:").map(str::to_owned),
        Vendor::Amd => attribute("unique_id").map(|id| format!("GPU-{id}")),
        Vendor::Intel => None,
    };
    Some(Gpu { vendor, nodes, uuid: uuid.filter(|uuid| is_uuid(uuid)) })
}

/// NVIDIA's driver shows question marks until it has started the card.
pub(super) fn is_uuid(name: &str) -> bool {
    name.strip_prefix("GPU-").is_some_and(|id| {
        !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
    })
}
