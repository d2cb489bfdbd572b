//! The file system that has the agent's records is full.

use std::collections::HashMap;
use std::fs;

use test_kit::Via::Run;
use test_kit::bus::{Bus, GOVERNOR, ROOT, Transport};
use test_kit::{RUN_FILLER, agent, attempt, cases, wait_until};

cases![doctor_and_status_say_so, nothing_is_granted_twice, what_cannot_be_recorded_waits];

const OFFER: &str = "cpu:2 mem:1";

/// Until it is dropped.
struct FullRun;

impl FullRun {
    fn new() -> FullRun {
        let full = FullRun;
        let filling = format!(
            "fallocate --length $(df --output=avail -B1 /run | tail -1) {RUN_FILLER} || true
            cat /dev/zero >>{RUN_FILLER}"
        );
        attempt(&filling).failed().said("No space left");
        full
    }
}

impl Drop for FullRun {
    fn drop(&mut self) {
        let _ = fs::remove_file(RUN_FILLER);
    }
}

/// History is in /run too, and has a warning of its own.
fn says_so(command: &str) -> bool {
    let is_it = |line: &str| line.contains("is full") && line.contains("/run/buildgovernor/state");
    attempt(&format!("buildgovernor {command} 2>&1")).stdout.lines().any(is_it)
}

fn doctor_and_status_say_so() {
    agent::offer(OFFER);
    let full = FullRun::new();
    assert!(says_so("doctor"), "doctor does not say that it is full");
    wait_until("status says so", || says_so("status"));
    drop(full);
    wait_until("it is no longer said", || !says_so("status"));
}

fn nothing_is_granted_twice() {
    agent::offer(OFFER);
    let _full = FullRun::new();
    let mut first = Run.running("first", "mem:768M");
    agent::kill(&["daemon"]);
    first.sh("true");
    let second = Run.waiting("second", "mem:768M");
    first.finish();
    second.finish();
}

/// Leases use up the spare room.
fn what_cannot_be_recorded_waits() {
    agent::offer("cpu:2 mem:1 licence:1000");
    let (bus, full) = (Bus::connect(Transport::Socket), FullRun::new());
    let mut leases = Vec::new();
    while leases.last().is_none_or(|lease| bus.state(lease) == "granted") {
        assert!(leases.len() < 1000, "more were granted than can be recorded");
        leases.push(bus.acquire_quietly(&["licence:1"], &[]).unwrap());
    }
    let no_options = HashMap::<&str, zbus::zvariant::Value>::new();
    let reserved = bus.call(ROOT, GOVERNOR, "Reserve", &(&["mem:64M"][..], 9000u32, no_options));
    assert!(reserved.unwrap_err().to_string().contains("cannot be recorded"));
    let command = Run.waiting("command", "mem:64M");
    drop(full);
    wait_until("the last is granted", || bus.state(leases.last().unwrap()) == "granted");
    command.finish();
}
