//! No build is lost when the agent or the gate goes away.

use std::path::Path;

use crate::harness::cases;
use crate::kit::Via::{Nix, Run};
use crate::kit::agent::{self, USUAL_OFFER};
use crate::kit::bus::Bus;
use crate::kit::bus::Transport::System;
use crate::kit::{MIB, Status, attempt, cgroups, sh, wait_until};

cases![
    orderly_restart,
    agent_killed,
    gate_killed,
    build_that_ends_meanwhile_is_released,
    leases_outlive_it,
];

fn orderly_restart() {
    builds_survive(|| {
        sh("systemctl restart buildgovernor.service");
    });
}

fn agent_killed() {
    builds_survive(|| {
        let old = agent::pid();
        sh(&format!("kill -KILL {old}"));
        wait_until("systemd starts another", || ![0, old].contains(&agent::pid()));
    });
}

fn gate_killed() {
    const FIND_GATE: &str = "pgrep --full '^[^ ]*(buildgovernor|exe) gate'";
    builds_survive(|| {
        let old = sh(FIND_GATE);
        sh(&format!("kill -KILL {old}"));
        wait_until("another gate is serving", || {
            ![old.as_str(), ""].contains(&attempt(FIND_GATE).stdout.trim())
                && Path::new("/run/buildgovernor/gate/doorbell").exists()
        });
    });
}

/// Holds a running and a waiting build of each kind across `disruption`, and then starts another.
fn builds_survive(disruption: impl FnOnce()) {
    agent::offer(USUAL_OFFER);
    let mut running =
        [Nix.running("nix-running", "mem:256M"), Run.running("run-running", "mem:256M")];
    let mut waiting =
        [Nix.waiting("nix-waiting", "mem:256M"), Run.waiting("run-waiting", "mem:256M")];

    disruption();
    agent::wait_for("all four are known", |status| {
        status.grants.len() == 4 && status.waiting == 2 && status.remaining["mem"] == 0
    });
    for build in &mut running {
        assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
    }

    let [first, second] = running;
    waiting[0].assert_waiting();
    first.finish();
    waiting[0].wait_until_running();
    waiting[1].assert_waiting();
    second.finish();
    for mut build in waiting {
        build.wait_until_running();
        assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
        build.finish();
    }

    let mut later = Nix.running("later", "mem:64M");
    later.sh("grep later $gate/grant");
    later.finish();
}

fn build_that_ends_meanwhile_is_released() {
    agent::offer(USUAL_OFFER);
    let early = Nix.running("early", "mem:512M");
    let patient = Run.waiting("patient", "mem:512M");
    sh("systemctl stop buildgovernor.service");
    early.finish();
    sh("systemctl start buildgovernor.service");
    patient.finish();
}

fn leases_outlive_it() {
    agent::offer(USUAL_OFFER);
    let bus = Bus::connect(System);
    let kept = bus.acquire(&["mem:256M"], &[]).unwrap();
    let closed_meanwhile = bus.acquire(&["mem:128M"], &[]).unwrap();
    let waiting = bus.acquire(&["mem:512M"], &[]).unwrap();

    sh("systemctl stop buildgovernor.service");
    drop(closed_meanwhile);
    sh("systemctl start buildgovernor.service");
    agent::wait_for("only the open leases count", |status| {
        status.grants.len() == 2 && status.remaining["mem"] == 256 * MIB
    });
    assert_eq!(bus.state(&kept), "granted");
    assert_eq!(bus.state(&waiting), "waiting");

    drop(kept);
    wait_until("the next is granted", || bus.state(&waiting) == "granted");
    drop(waiting);
    agent::wait_for("everything is returned", Status::is_idle);
}
