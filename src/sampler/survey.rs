//! Finding out what the host has.

use std::io;
use std::path::{Path, PathBuf};

use governor::config::Config;
use governor::device::Inventory;
use governor::feature::DISK;
use governor::{Host, Resources};

use crate::cgroup::Cgroup;
use crate::daemon::Nix;
use crate::device::{self, Discovery};
use crate::host;

/// A GPU of the `earlier` inventory that has gone stays listed. The enforcer adds what it alone knows.
pub fn survey(config: Config, earlier: &Inventory) -> io::Result<Host> {
    let around = Cgroup::of_process(std::process::id()).unwrap_or_default();
    let cores = host::cores()?;
    let topology = host::read_topology(Path::new("/sys/devices"), &cores);
    let resources = Resources {
        cpu: around.cpu_bound().unwrap_or(u64::MAX).min(cores.len() as u64),
        cores: topology.in_order(cores),
        topology,
        memory_bytes: around.memory_bound().unwrap_or(u64::MAX).min(host::memory_bytes()?),
        tasks: host::task_limit(),
    };
    let discovery = (!config.devices.is_empty()).then(|| Discovery::scan(Path::new("/")));
    let inventory = device::probe(&config.devices, &discovery.unwrap_or_default(), earlier);
    let counts_disk = config.features.names(DISK);
    let must_ask_nix = config.nix_build_hook || (counts_disk && config.build_directory.is_none());
    let nix = must_ask_nix.then(Nix::read).flatten();
    let build_directory = counts_disk.then(|| build_directory(&config, nix.as_ref()));
    let disk = build_directory.as_deref().and_then(|it| host::disk_space(it).ok());
    Ok(Host {
        hook_obstacle: nix.filter(|_| config.nix_build_hook).and_then(|nix| nix.hook_obstacle()),
        build_disk: build_directory.as_deref().map(mount_point_of),
        disk_bytes: disk.map_or(0, |space| space.size),
        config,
        resources,
        inventory,
        build_directory,
        ..Host::default()
    })
}

/// Nix makes its build directory only at the first build, so the nearest directory above that
/// exists is used.
fn build_directory(config: &Config, nix: Option<&Nix>) -> PathBuf {
    let of_nix = || nix?.build_directory().ancestors().find(|it| it.exists()).map(Path::to_owned);
    config.build_directory.clone().or_else(of_nix).unwrap_or("/tmp".into())
}

/// A directory that is missing stands for its own mount point, and has no room.
fn mount_point_of(directory: &Path) -> String {
    let own = host::Process::open(std::process::id()).ok();
    let found = own.and_then(|own| host::mount_point_of(directory, &own));
    found.unwrap_or_else(|| directory.display().to_string())
}
