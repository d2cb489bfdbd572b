//! A grant ends when its processes do, however they end.

use rustix::process::Signal;

use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::{MIB, Status, cases, sh};

cases![
    killed_builder(Nix).also(Old),
    killed_builder(Run),
    cancelled_while_running(Nix, Run),
    cancelled_while_waiting(Nix).also(Old),
    cancelled_while_waiting(Run),
    client_killed_while_waiting(Nix, Run),
    grant_lasts_until_the_last_process_ends,
];

fn killed_builder(via: Via) {
    agent::offer(USUAL_OFFER);
    let victim = via.running("victim", "mem:512M cpu:2");
    let next = Run.waiting("next", "mem:512M cpu:2");
    victim.kill();
    next.finish();
}

fn cancelled_while_running(via: Via) {
    agent::offer(USUAL_OFFER);
    let build = via.running("cancelled", "mem:512M cpu:2");
    assert_eq!(agent::status().remaining["mem"], 0);
    build.client.signal(Signal::TERM);
    agent::wait_for("everything is returned", Status::is_idle);
    build.outcome().failed();
}

fn cancelled_while_waiting(via: Via) {
    leaves_the_queue(via, Signal::INT);
}

fn client_killed_while_waiting(via: Via) {
    leaves_the_queue(via, Signal::KILL);
}

fn leaves_the_queue(via: Via, signal: Signal) {
    agent::offer(USUAL_OFFER);
    let holder = Run.running("holder", "mem:384M");
    let mut leaver = via.waiting("leaver", "mem:256M");
    leaver.client.signal(signal);
    agent::wait_for("only the holder is left", |status| {
        status.grants.len() == 1 && status.waiting == 0 && status.remaining["mem"] == 128 * MIB
    });
    holder.finish();
    assert!(!leaver.has_started());
    leaver.outcome().failed();
}

fn grant_lasts_until_the_last_process_ends() {
    agent::offer(USUAL_OFFER);
    let mut parent = Run.running("parent", "mem:512M");
    let orphan = parent.sh("probe hold 1");
    parent.finish();
    let next = Run.waiting("next", "mem:512M");
    sh(&format!("kill {orphan}"));
    next.finish();
}
