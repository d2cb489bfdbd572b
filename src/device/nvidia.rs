//! CUDA needs `nvidia-uvm`, and loads it at its first use by a set-uid helper, which no build can run.

use std::path::Path;
use std::process::Command;
use std::sync::Once;

use governor::device::Inventory;
use tracing::warn;

use crate::daemon::{output_of, program};
use crate::host;

const CONTROL_NODE: &str = "/dev/nvidiactl";
const MEMORY_NODE: &str = "/dev/nvidia-uvm";

/// Does not wait for the module. The watch on /dev notices its node.
pub fn load_missing_module(inventory: &Inventory) {
    static TRIED: Once = Once::new();
    let mut shared = inventory.devices.values().flat_map(|device| &device.shared);
    let has_driver = shared.any(|it| it.path == Path::new(CONTROL_NODE) && it.number.is_ok());
    if has_driver && !Path::new(MEMORY_NODE).exists() && host::is_root() {
        TRIED.call_once(|| drop(std::thread::Builder::new().spawn(load)));
    }
}

fn load() {
    let helper = program("nvidia-modprobe");
    let arguments: &[&str] = if helper.is_some() { &["-u", "-c", "0"] } else { &["nvidia-uvm"] };
    let helper = helper.or_else(|| program("modprobe")).unwrap_or("modprobe".into());
    // The agent's unit may not load modules.
    let mut command =
        Command::new(if host::runs_systemd() { Path::new("systemd-run") } else { &helper });
    if host::runs_systemd() {
        command.args(["--quiet", "--wait", "--collect"]).arg(&helper);
    }
    if let Err(error) = output_of(command.args(arguments)) {
        warn!("cannot load nvidia-uvm, which CUDA needs; have it loaded at boot: {error:#}");
    }
}
