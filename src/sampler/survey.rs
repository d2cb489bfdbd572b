//! Finding out what the host has.

use std::io;
use std::path::Path;

use governor::config::Config;
use governor::device::Inventory;
use governor::feature::DISK;
use governor::{Host, Resources};

use crate::cgroup::Cgroup;
use crate::device::{self, Discovery};
use crate::{config_file, host};

/// A GPU of the `earlier` inventory that has gone stays listed. The enforcer adds what it alone knows.
pub fn survey(config: Config, earlier: &Inventory) -> io::Result<Host> {
    let around = Cgroup::of_process(std::process::id()).unwrap_or_default();
    let cores = host::cores()?;
    let resources = Resources {
        cpu: around.cpu_bound().unwrap_or(u64::MAX).min(cores.len() as u64),
        cores,
        memory_bytes: around.memory_bound().unwrap_or(u64::MAX).min(host::memory_bytes()?),
        tasks: host::task_limit(),
    };
    let discovery = (!config.devices.is_empty()).then(|| Discovery::scan(Path::new("/")));
    let inventory = device::probe(&config.devices, &discovery.unwrap_or_default(), earlier);
    let disk = || host::disk_space(config_file::build_directory(&config)).ok();
    let disk_bytes = config.features.names(DISK).then(disk).flatten().map_or(0, |(size, _)| size);
    Ok(Host { config, resources, inventory, disk_bytes, ..Host::default() })
}
