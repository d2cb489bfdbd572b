//! GPUs found through CDI files, which name the guest's real render nodes.

use std::fs;

use serde_json::json;

use test_kit::Via::Run;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::cases;
use test_kit::drm::{self, GPUS};

cases![nvidia, amd, intel];

fn nvidia() {
    finds_two_units("nvidia");
}

fn amd() {
    finds_two_units("amd");
}

fn intel() {
    finds_two_units("intel");
}

fn finds_two_units(vendor: &str) {
    drm::plug_in();
    let device = |name: &str, gpus: &[drm::Gpu]| {
        let nodes: Vec<_> = gpus.iter().map(|gpu| json!({ "path": gpu.node })).collect();
        json!({ "name": name, "containerEdits": { "deviceNodes": nodes } })
    };
    let specification = json!({
        "cdiVersion": "0.5.0",
        "kind": format!("{vendor}.com/gpu"),
        "devices": [device("0", &GPUS[..1]), device("1", &GPUS[1..]), device("all", &GPUS)],
    });
    fs::create_dir_all("/etc/cdi").unwrap();
    fs::write("/etc/cdi/gpu.json", specification.to_string()).unwrap();

    agent::configure(USUAL_OFFER, &format!("[devices.gpu]\ndiscover = [{vendor:?}]"));
    assert_eq!(agent::status().capacity["gpu"], 2);
    let mut build = Run.running("holder", "gpu:1");
    let opened = GPUS.map(|gpu| build.attempt(&format!("probe drm {}", gpu.node)).code == 0);
    assert_ne!(opened[0], opened[1], "exactly one is its own");
    build.finish();
    fs::remove_dir_all("/etc/cdi").unwrap();
}
