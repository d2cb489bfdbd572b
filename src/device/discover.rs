//! Finding GPUs in sysfs, in NVIDIA's part of procfs, and in CDI files.

use std::fs;
use std::path::{Path, PathBuf};

use governor::config::Vendor;

use super::{ExtraPath, Gpu, cdi};

const CDI_DIRECTORIES: [&str; 2] = ["etc/cdi", "var/run/cdi"];
/// ROCm finds its cards here.
const AMD_TOPOLOGY: [&str; 2] = ["/sys/class/kfd", "/sys/devices/virtual/kfd"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Discovery {
    pub gpus: Vec<Gpu>,
    pub shared: Vec<(Vendor, PathBuf)>,
    pub paths: Vec<(Vendor, ExtraPath)>,
    /// CDI files that could not be read, and cards that cannot be used.
    pub problems: Vec<String>,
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
        let mut found = Self::default();
        let cards = sorted_entries(&root.join("sys/bus/pci/devices"));
        found.gpus.extend(cards.iter().filter_map(|card| pci_gpu(root, card)));
        for file in CDI_DIRECTORIES.iter().flat_map(|it| sorted_entries(&root.join(it))) {
            if let Err(error) = cdi::merge(&file, &mut found) {
                let why = format!("it is not a CDI file: {error}");
                found.problems.push(format!("{} is ignored, because {why}", file.display()));
            }
        }
        for &Gpu { vendor, .. } in &found.gpus {
            found.shared.extend(common_nodes(vendor).iter().map(|node| (vendor, node.into())));
        }
        // Some of these nodes only appear once something has loaded their part of the driver.
        let exists = |node: &Path| node.strip_prefix("/").is_ok_and(|it| root.join(it).exists());
        found.shared.retain(|(_, node)| exists(node));
        found.shared.sort();
        found.shared.dedup();
        for path in AMD_TOPOLOGY.map(PathBuf::from).into_iter().filter(|path| exists(path)) {
            found.paths.push((Vendor::Amd, ExtraPath { source: path.clone(), target: path }));
        }
        let cards = sorted_entries(&root.join("proc/driver/nvidia/capabilities"));
        if cards.iter().any(|card| !sorted_entries(&card.join("mig")).is_empty()) {
            found.problems.push("an NVIDIA card is split by MIG, which is not supported: a build that is given it cannot use it".into());
        }
        found
    }

    /// Where a change means that a new scan may find something else.
    pub fn watched_paths() -> Vec<PathBuf> {
        let paths = ["dev", "dev/dri"].iter().chain(&CDI_DIRECTORIES);
        paths.map(|path| Path::new("/").join(path)).collect()
    }
}

fn sorted_entries(directory: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<PathBuf> = crate::host::entries(directory).collect();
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
    let drm = sorted_entries(&card.join("drm"));
    let drm_nodes = |prefix: &'static str| {
        let names = drm.iter().filter_map(|entry| entry.file_name()?.to_str());
        names.filter(move |name| name.starts_with(prefix)).map(|it| Path::new("/dev/dri").join(it))
    };
    let mut nodes = Vec::from_iter(minor.map(|minor| PathBuf::from(format!("/dev/nvidia{minor}"))));
    nodes.extend(drm_nodes("renderD"));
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
