//! The agent goes on answering while its work is blocked.

use rustix::process::{Signal, kill_process};
use test_kit::Via::Run;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::cases;

cases![status_does_not_wait_for_the_gate];

/// An agent that waited for the gate would answer only once it had given up and replaced it.
fn status_does_not_wait_for_the_gate() {
    agent::offer(USUAL_OFFER);
    let gate = agent::process("gate").unwrap();
    kill_process(gate, Signal::STOP).unwrap();
    let build = Run.submit("admitted", "mem:64M");
    agent::wait_for("it is listed", |status| status.grants.len() == 1);
    agent::status();
    assert!(agent::processes("gate").contains(&gate), "the answer waited for a new gate");
    kill_process(gate, Signal::CONT).unwrap();
    build.finish();
}
