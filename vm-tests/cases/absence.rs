//! What happens to sandboxes once the agent has been away for longer than a restart takes.

use crate::harness::{Guest::Current, cases};
use crate::kit::Via::Nix;
use crate::kit::agent::{self, USUAL_OFFER};
use crate::kit::{cgroups, sh, wait_until};

cases![
    builds_go_on_ungoverned,
    hung_agent_delays_a_sandbox_and_is_replaced.only(Current),
    closed_host_fails_new_builds_and_keeps_the_line.only(Current)
];

fn builds_go_on_ungoverned() {
    agent::offer(USUAL_OFFER);
    let (running, mut waiting) =
        (Nix.running("running", "mem:512M"), Nix.waiting("waiting", "mem:512M"));
    sh("systemctl stop buildgovernor.service");
    waiting.wait_until_running();
    Nix.running("new", "mem:512M").finish();

    sh("systemctl start buildgovernor.service");
    assert_eq!(agent::status().grant("waiting").state, "waiting");
    waiting.begin("echo going on");
    waiting.assert_blocked();
    running.finish();
    waiting.end().said("going on");
    waiting.finish();
}

fn closed_host_fails_new_builds_and_keeps_the_line() {
    agent::configure(USUAL_OFFER, "when_stopped = \"closed\"");
    let (mut running, mut waiting) =
        (Nix.running("running", "mem:512M"), Nix.waiting("waiting", "mem:512M"));
    sh("systemctl stop buildgovernor.service");
    Nix.submit("new", "").refused().said("Host is down");
    assert!(!waiting.has_started());
    running.sh("cat $gate/grant");
    sh("systemctl start buildgovernor.service");
    running.finish();
    waiting.finish();
}

fn hung_agent_delays_a_sandbox_and_is_replaced() {
    agent::offer(USUAL_OFFER);
    let (running, waiting) =
        (Nix.running("running", "mem:512M"), Nix.waiting("waiting", "mem:512M"));
    let hung = agent::process("daemon").unwrap();
    let freezer = format!("/sys/fs/cgroup{}/cgroup.freeze", cgroups::of_process(hung));
    sh(&format!("echo 1 >{freezer}"));
    let mut new = Nix.running("new", "mem:512M");
    new.attempt("cat $gate/grant").failed();
    new.finish();

    wait_until("it ends", || agent::process("daemon") != Some(hung));
    let _ = std::fs::write(freezer, "0");
    running.finish();
    waiting.finish();
    // Its own alarm came before systemd's watchdog, as it would under any other init.
    sh("journalctl --sync; journalctl --unit buildgovernor.service --since -1min | grep ALRM");
}
