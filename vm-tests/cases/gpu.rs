//! Exclusive units, with real DRM render nodes.

use std::collections::HashMap;
use std::fs;

use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::Transport::System;
use test_kit::bus::{Bus, ROOT};
use test_kit::drm::{self, GPUS};
use test_kit::{Build, DENIED, SHARED_DIRECTORY, cases, sh};

cases![
    each_build_gets_its_own_unit(Nix).also(Old),
    each_build_gets_its_own_unit(Run),
    holder_and_handles_are_reported,
    denied_without_a_grant(Nix),
    denied_without_a_grant(Run).also(Old),
    filter_outlives_the_agent,
    drained_unit_is_not_granted,
    unit_leaves_the_offer_until_it_returns,
    extra_paths_are_read_only_and_for_holders,
    a_commands_bare_name_gets_only_the_shared_nodes,
];

/// Which of `GPUS` a build holds. Asserts that it works by both paths.
fn unit_of(build: &mut Build) -> usize {
    let driver = build.sh("probe drm $gate/dev/gpu/*");
    let unit = GPUS.iter().position(|gpu| gpu.driver == driver).unwrap();
    assert_eq!(build.sh(&format!("probe drm {}", GPUS[unit].node)), driver);
    unit
}

/// A copy of the unit's node that any user and any sandbox can reach.
fn node_open_to_all(unit: usize) -> String {
    let copy = format!("{SHARED_DIRECTORY}/gpu{unit}");
    sh(&format!("rm -f {copy}; mknod -m 666 {copy} c 226 {}", 128 + unit));
    copy
}

fn assert_denied(build: &mut Build, unit: usize) {
    build.attempt(&format!("probe drm {}", GPUS[unit].node)).failed();
    build.attempt(&format!("probe drm {}", node_open_to_all(unit))).failed().said(DENIED);
}

fn each_build_gets_its_own_unit(via: Via) {
    agent::configure(USUAL_OFFER, &drm::config(2));
    let mut first = via.running("first", "gpu:1");
    let mut second = via.running("second", "gpu:1");
    let (firsts, seconds) = (unit_of(&mut first), unit_of(&mut second));
    assert_ne!(firsts, seconds);
    assert_denied(&mut first, seconds);
    assert_denied(&mut second, firsts);

    let mut third = via.waiting("third", "gpu:1");
    second.kill();
    assert_eq!(unit_of(&mut third), seconds);
    assert_denied(&mut third, firsts);
    first.finish();
    third.finish();
}

fn holder_and_handles_are_reported() {
    agent::configure(USUAL_OFFER, &drm::config(2));
    let mut build = Run.running("holder", "gpu:1");
    let unit = unit_of(&mut build);
    build.sh(&format!("command exec 5<>{}", GPUS[unit].node));
    agent::wait_for("the handle is seen", |status| {
        status.grant("holder").handles.get("gpu") == Some(&1)
    });

    let status = agent::status();
    let id = status.grant("holder").id;
    assert_eq!(status.units[unit].state, "held");
    assert_eq!(status.units[unit].holder, Some(id));
    assert_eq!(status.units[1 - unit].state, "free");
    let units = Bus::connect(System).property(&format!("{ROOT}/grants/{id}"), "Units");
    let units = HashMap::<String, Vec<u32>>::try_from(units).unwrap();
    assert_eq!(units["gpu"], [unit as u32]);
    build.finish();
}

fn denied_without_a_grant(via: Via) {
    agent::configure(USUAL_OFFER, &drm::config(1));
    let mut build = via.running("empty-handed", "");
    assert_denied(&mut build, 0);
    let own = format!("{SHARED_DIRECTORY}/own-gpu-{}", std::process::id());
    build.attempt(&format!("mknod {own} c 226 128 && probe drm {own}")).failed().said(DENIED);
    // The other node is not in the configuration, so it is left alone.
    assert_eq!(build.sh(&format!("probe drm {}", node_open_to_all(1))), GPUS[1].driver);
    build.finish();
}

fn filter_outlives_the_agent() {
    agent::configure(USUAL_OFFER, &drm::config(2));
    let mut holder = Run.running("holder", "gpu:1");
    let unit = unit_of(&mut holder);
    sh("systemctl stop buildgovernor.service");
    assert_eq!(unit_of(&mut holder), unit);
    assert_denied(&mut holder, 1 - unit);

    sh("systemctl start buildgovernor.service");
    let mut next = Run.running("next", "gpu:1");
    assert_eq!(unit_of(&mut next), 1 - unit);
    holder.finish();
    next.finish();
}

fn drained_unit_is_not_granted() {
    agent::configure(USUAL_OFFER, &drm::config(2));
    sh("buildgovernor drain --unit gpu/0");
    assert_eq!(agent::status().units[0].state, "drained");
    let mut first = Run.running("first", "gpu:1");
    assert_eq!(unit_of(&mut first), 1);
    let mut second = Run.waiting("second", "gpu:1");
    sh("buildgovernor undrain --unit gpu/0");
    assert_eq!(unit_of(&mut second), 0);
    first.finish();
    second.finish();
}

fn unit_leaves_the_offer_until_it_returns() {
    agent::configure(USUAL_OFFER, &drm::config(2));
    sh(&format!("modprobe --remove {}", GPUS[0].driver));
    agent::wait_for("the unit is missed", |status| {
        status.units[0].state == "missing" && status.capacity["gpu"] == 1
    });
    let mut first = Run.running("first", "gpu:1");
    assert_eq!(unit_of(&mut first), 1);
    let mut second = Run.waiting("second", "gpu:1");

    drm::plug_in();
    assert_eq!(unit_of(&mut second), 0);
    assert_eq!(agent::status().capacity["gpu"], 2);
    first.finish();
    second.finish();
}

fn extra_paths_are_read_only_and_for_holders() {
    const DRIVER: &str = "/opt/gpu-driver";
    // Writable by all, so that only the mount can refuse a write.
    sh(&format!("mkdir -p {DRIVER}; chmod 777 {DRIVER}"));
    fs::write(format!("{DRIVER}/library"), "code").unwrap();
    agent::configure(USUAL_OFFER, &format!("{}paths = [{DRIVER:?}]", drm::config(2)));

    let (mut holder, mut other) = (Nix.submit("holder", "gpu:1"), Nix.submit("other", ""));
    assert_eq!(holder.sh(&format!("cat {DRIVER}/library")), "code");
    holder.attempt(&format!("touch {DRIVER}/new")).failed().said("Read-only file system");
    other.attempt(&format!("test -e {DRIVER}/library")).failed();
    holder.finish();
    other.finish();
}

fn a_commands_bare_name_gets_only_the_shared_nodes() {
    let shared = GPUS[1].node;
    agent::configure(USUAL_OFFER, &format!("{}shared = [{shared:?}]", drm::config(1)));
    let mut holder = Run.running("holder", "gpu:1");
    holder.sh(&format!("probe drm {} && probe drm {shared}", GPUS[0].node));
    let mut bare = Run.running("bare", "gpu");
    assert_eq!(unit_of(&mut bare), 1);
    assert_denied(&mut bare, 0);
    bare.finish();
    holder.finish();
}
