//! Two real DRM render nodes, with different drivers, to stand for GPUs.

use std::path::Path;

use super::{sh, wait_until};

pub struct Gpu {
    pub node: &'static str,
    /// Both the module's name and what `probe drm` prints.
    pub driver: &'static str,
}

pub const GPUS: [Gpu; 2] = [
    Gpu { node: "/dev/dri/renderD128", driver: "vgem" },
    Gpu { node: "/dev/dri/renderD129", driver: "virtio_gpu" },
];

/// Loads the drivers in order, since each takes the lowest free number.
pub fn plug_in() {
    for gpu in GPUS {
        if !Path::new(gpu.node).exists() {
            sh(&format!("modprobe {}", gpu.driver));
            wait_until("the node appears", || Path::new(gpu.node).exists());
        }
    }
}

/// The table that offers the first `count` as units of `gpu`.
pub fn config(count: usize) -> String {
    plug_in();
    let units: Vec<_> = GPUS[..count].iter().map(|gpu| [gpu.node]).collect();
    format!("[devices.gpu]\nunits = {units:?}\n")
}
