//! A sandbox that starts while there is no gate is not lost, and so costs its client no other build.

use rustix::process::{Pid, Signal, kill_process};

use test_kit::Guest::Old;
use test_kit::Via::Nix;
use test_kit::agent::{self, USUAL_OFFER, wait_for_ring};
use test_kit::guix::Declared::Features;
use test_kit::guix::{self, Kind};
use test_kit::{Build, MIB, cases, cgroups, nix, sh, wait_until};

cases![
    guix_sandbox_waits_too,
    sandbox_waits_for_the_next_gate.only(Old),
    sandbox_waits_for_the_next_gate_and_with_no_agent_goes_on,
    ring_that_the_gate_held_is_asked_again,
    ring_that_the_gate_held_does_not_hang.only(Old),
    with_no_agent_a_closed_host_stays_closed,
];

/// The agent is held still until the guard is dropped.
struct StoppedAgent(Pid);

impl StoppedAgent {
    fn new() -> Self {
        nix::restart_daemon_if_stale();
        let agent = agent::process("daemon").unwrap();
        kill_process(agent, Signal::STOP).unwrap();
        Self(agent)
    }
}

impl Drop for StoppedAgent {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}

fn kill_gate() {
    kill_process(agent::process("gate").unwrap(), Signal::KILL).unwrap();
    wait_until("it is gone", || agent::process("gate").is_none());
}

fn assert_governed(mut build: Build) {
    build.wait_until_running();
    assert_eq!(cgroups::memory_limit(build.pid()), Some(64 * MIB));
    build.sh("grep mem:64M $gate/grant");
    build.finish();
}

/// Returns the stand-in that held it.
fn hold_a_sandbox_between_gates() -> Pid {
    agent::offer(USUAL_OFFER);
    // It is a replacement that does the work.
    agent::kill(&["stand-in"]);
    let stand_in = agent::process("stand-in").unwrap();
    let stopped = StoppedAgent::new();
    kill_gate();
    let build = Nix.submit("meanwhile", "mem:64M");
    wait_for_ring();
    drop(stopped);
    assert_governed(build);
    stand_in
}

fn wait_until_it_leaves(stand_in: Pid) {
    wait_until("it leaves", || !agent::processes("stand-in").contains(&stand_in));
}

fn sandbox_waits_for_the_next_gate() {
    wait_until_it_leaves(hold_a_sandbox_between_gates());
}

fn guix_sandbox_waits_too() {
    let _store = guix::connect(Kind::Rootless, USUAL_OFFER, "");
    let stopped = StoppedAgent::new();
    kill_gate();
    let script = "grep mem:64M /dev/buildgovernor/grant; : </dev/full";
    let client = guix::client(&["meanwhile"], Features("mem=64M"), script);
    wait_for_ring();
    drop(stopped);
    client.wait().succeeded();
}

fn kill_gate_during_a_ring() -> Build {
    agent::offer(USUAL_OFFER);
    let _stopped = StoppedAgent::new();
    let build = Nix.submit("held", "mem:64M");
    wait_for_ring();
    kill_gate();
    build
}

fn ring_that_the_gate_held_is_asked_again() {
    assert_governed(kill_gate_during_a_ring());
}

/// This kernel cannot ask again.
fn ring_that_the_gate_held_does_not_hang() {
    let outcome = kill_gate_during_a_ring().refused();
    outcome.said("connection abort");
}

/// One case, so that its two waits of 15 s pass together.
fn sandbox_waits_for_the_next_gate_and_with_no_agent_goes_on() {
    let first_stand_in = hold_a_sandbox_between_gates();
    sh("systemctl stop buildgovernor.service");
    kill_gate();
    let mut ungoverned = Nix.running("ungoverned", "");
    ungoverned.attempt("cat $gate/grant").failed().said("No such file");
    ungoverned.finish();
    sh("systemctl start buildgovernor.service");
    assert_governed(Nix.submit("governed", "mem:64M"));
    wait_until_it_leaves(first_stand_in);
}

fn with_no_agent_a_closed_host_stays_closed() {
    agent::configure(USUAL_OFFER, "when_stopped = \"closed\"");
    nix::restart_daemon_if_stale();
    sh("systemctl stop buildgovernor.service");
    kill_gate();
    Nix.submit("new", "").refused().said("Host is down");
    agent::uninstall();
    wait_until("`setup --undo` has ended it", || agent::processes("stand-in").is_empty());
}
