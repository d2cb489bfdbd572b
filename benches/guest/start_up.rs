//! What it costs to run one short command under limits.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::compare::compare;
use crate::harness::cases;
use crate::kit::Status;
use crate::kit::agent::{self, USUAL_OFFER};

cases![run_against_systemd_run];

const OURS: &str = "buildgovernor run --need mem:256M,cpu:1 -- true";
const PEER: &str = "systemd-run --quiet --scope -p MemoryMax=256M -p MemorySwapMax=0 \
                    -p CPUQuota=100% -p AllowedCPUs=0 -- true";

fn run_against_systemd_run() {
    agent::offer(USUAL_OFFER);
    compare("run, against systemd-run --scope", || time(OURS), || time(PEER));
}

fn time(command: &str) -> Duration {
    // Both clean up after they exit, and that must not fall in the next sample.
    agent::wait_for("the agent is idle", Status::is_idle);
    let settled = Command::new("systemctl").arg("is-system-running").output();
    settled.unwrap();

    let words: Vec<_> = command.split_whitespace().collect();
    let started = Instant::now();
    let status = Command::new(words[0]).args(&words[1..]).status().unwrap();
    assert!(status.success(), "{command} failed");
    started.elapsed()
}
