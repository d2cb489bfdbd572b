//! Finding out what the host has of the devices that the configuration names.

mod cdi;
mod closure;
mod discover;
mod handles;
mod nvidia;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use governor::config::{self, Vendor};
use governor::device::{Device, ExtraPath, Gpu, Inventory, Node, Unit};
use governor::text::label;

pub use discover::Discovery;
pub use handles::open_handles;
pub use nvidia::load_missing_module;

/// A discovered unit of `earlier` that has gone stays listed, so builds can wait for its return.
pub fn probe(
    configured: &BTreeMap<String, config::Device>,
    discovery: &Discovery,
    earlier: &Inventory,
) -> Inventory {
    let gpu_at = |nodes: &[PathBuf]| discovery.gpus.iter().find(|gpu| gpu.overlaps(nodes));
    let gpu_of = |paths: &Vec<PathBuf>| {
        gpu_at(&Vec::from_iter(paths.iter().map(|it| it.canonicalize().unwrap_or(it.clone()))))
    };
    let listed: Vec<&Gpu> =
        configured.values().flat_map(|it| &it.units).filter_map(gpu_of).collect();
    let mut inventory = Inventory::default();
    for (name, config) in configured {
        let mut units: Vec<Unit> =
            config.units.iter().map(|it| probe_unit(it, gpu_of(it))).collect();
        let units_before = earlier.devices.get(name).into_iter().flat_map(Device::units);
        let seen_before = units_before.filter_map(|unit| unit.gpu.as_ref());
        let gpus = seen_before.map(|gpu| gpu_at(&gpu.nodes).unwrap_or(gpu)).chain(&discovery.gpus);
        for gpu in gpus.filter(|gpu| config.discover.contains(&gpu.vendor)) {
            let mut taken = units.iter().chain(inventory.devices.values().flat_map(Device::units));
            if !listed.contains(&gpu) && !taken.any(|unit| gpu.overlaps(&unit.paths())) {
                units.push(probe_unit(&gpu.nodes, Some(gpu)));
            }
        }
        let discovered = of_vendors(&discovery.shared, &config.discover);
        let shared =
            config.shared.iter().chain(discovered.filter(|it| !config.shared.contains(it)));
        let at_same_path =
            |path: &PathBuf| ExtraPath { source: path.clone(), target: path.clone() };
        let mut paths: Vec<ExtraPath> = config.paths.iter().map(at_same_path).collect();
        paths.extend(of_vendors(&discovery.paths, &config.discover).cloned());
        let sources = paths.iter().map(|path| path.source.clone());
        let missing_paths = sources.filter(|source| !source.exists()).collect();
        let closure = closure::closure_of(paths.iter().map(|path| path.source.as_path()));
        let closure_error = closure.as_ref().err().map(|error| label(&format!("{error:#}")));
        // If the store does not answer, running builds keep the closure that they have.
        let before = earlier.devices.get(name).map(|device| device.closure.clone());
        let closure = closure.ok().or(before).unwrap_or_default();
        // Links are resolved now, so that a build's mount changes along with the closure when a
        // link comes to lead elsewhere.
        for ExtraPath { source, .. } in &mut paths {
            *source = source.canonicalize().unwrap_or(source.clone());
        }
        paths.extend(closure.iter().map(at_same_path));
        let device = Device {
            units: (!units.is_empty() || !config.discover.is_empty()).then_some(units),
            shared: shared.map(|path| probe_node(path)).collect(),
            proxy: config.proxy.as_deref().map(probe_node),
            missing_paths,
            closure,
            closure_error,
            paths,
        };
        inventory.devices.insert(name.clone(), device);
    }
    inventory
}

fn probe_node(path: &Path) -> Node {
    let number = match path.metadata() {
        Ok(_) => {
            handles::device_behind(path).ok_or(format!("{} is not a device node", path.display()))
        }
        Err(error) if error.kind() == NotFound => Err(format!("{} is missing", path.display())),
        Err(error) => Err(format!("{} cannot be examined: {error}", path.display())),
    };
    Node { path: path.to_owned(), number }
}

fn probe_unit(paths: &[PathBuf], gpu: Option<&Gpu>) -> Unit {
    let key = paths.first().map(|path| path.display().to_string()).unwrap_or_default();
    Unit { key, nodes: paths.iter().map(|path| probe_node(path)).collect(), gpu: gpu.cloned() }
}

fn of_vendors<'a, T>(items: &'a [(Vendor, T)], vendors: &[Vendor]) -> impl Iterator<Item = &'a T> {
    items.iter().filter(|(vendor, _)| vendors.contains(vendor)).map(|(_, item)| item)
}
