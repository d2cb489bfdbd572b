//! GPUs found through CDI files, which name the guest's real render nodes.

use std::fs;

use serde_json::json;

use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::drm::{self, GPUS};
use test_kit::{cases, sh, wait_until};

cases![nvidia, amd, intel, a_cuda_package_gets_a_card_and_all_that_it_needs];

const HELPER: &str = "/usr/local/bin/nvidia-modprobe";

fn nvidia() {
    finds_two_units("nvidia");
}

fn amd() {
    finds_two_units("amd");
}

fn intel() {
    finds_two_units("intel");
}

fn a_cuda_package_gets_a_card_and_all_that_it_needs() {
    let driver = sh(&format!(
        r#"nix-instantiate --eval --read-write-mode -E 'builtins.toFile "libcuda.so" (builtins.toFile "libc.so" "code {}")' | tr -d '"'"#,
        std::process::id()
    ));
    sh(&format!(
        "mkdir -p /run/opengl-driver/lib; ln -sf {driver} /run/opengl-driver/lib/libcuda.so
        mknod /dev/nvidiactl c 195 255
        printf '#!/bin/sh\\nmknod /dev/nvidia-uvm c 509 0\\n' >{HELPER}; chmod +x {HELPER}"
    ));
    describe_cards("nvidia");
    agent::configure(USUAL_OFFER, "[devices.gpu]\ndiscover = true\npaths = ['/run/opengl-driver']");
    let mut build = Nix.running("torch", "cuda");
    assert_eq!(agent::status().grant("torch").held["gpu"], 1);
    let read_library = "cat $(cat /run/opengl-driver/lib/libcuda.so)";
    assert!(build.sh(read_library).starts_with("code"));
    build.sh(&format!("probe drm {}", GPUS[0].node));
    wait_until("it has the memory node", || build.attempt("test -e /dev/nvidia-uvm").code == 0);
    build.finish();

    let mut build = Nix.running("tested", "test.gpu:1");
    build.enter_group("test");
    build.sh(read_library);
    build.leave_group();
    wait_until("nothing of the driver is left", || {
        build.attempt(&format!("test -e {driver} || test -e /run/opengl-driver")).code != 0
    });
    build.finish();
    sh(&format!("rm -r /etc/cdi /run/opengl-driver /dev/nvidiactl /dev/nvidia-uvm {HELPER}"));
}

fn describe_cards(vendor: &str) {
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
}

fn finds_two_units(vendor: &str) {
    describe_cards(vendor);
    agent::configure(USUAL_OFFER, &format!("[devices.gpu]\ndiscover = [{vendor:?}]"));
    assert_eq!(agent::status().capacity["gpu"], 2);
    let mut build = Run.running("holder", "gpu:1");
    let opened = GPUS.map(|gpu| build.attempt(&format!("probe drm {}", gpu.node)).code == 0);
    assert_ne!(opened[0], opened[1], "exactly one is its own");
    build.finish();
    fs::remove_dir_all("/etc/cdi").unwrap();
}
