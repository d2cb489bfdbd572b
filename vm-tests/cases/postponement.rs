//! The build hook on a host with no remote builders.

use test_kit::Via::Run;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::nix::{self, Derivation};
use test_kit::{Shell, cases, wait_until};

cases![waiting_builds_leave_a_job_slot_to_one_that_fits];

/// Nix starts builds in the order of their names, so without the hook two would wait in both slots.
fn waiting_builds_leave_a_job_slot_to_one_that_fits() {
    agent::configure(&format!("{USUAL_OFFER} licence:1"), "nix_build_hook = true");
    let holder = Run.running("holder", "licence:1");
    let mut licensed = Vec::from(["a", "b"].map(Shell::listen));
    let mut plain = Shell::listen("z");
    let [a, b] = ["a", "b"].map(|name| Derivation::new(name, "licence:1"));
    let mut client = nix::build(
        &[&a, &b, &Derivation::new("z", "mem:64M")],
        "-j2 --option build-poll-interval 1",
    );

    plain.release();
    client.wait_for_log("is postponed: it would be waiting for licence (needs 1;");
    agent::wait_for("only one waits in a sandbox", |status| status.waiting == 1);
    holder.finish();
    while !licensed.is_empty() {
        wait_until("one starts", || licensed.iter_mut().any(Shell::has_started));
        let index = licensed.iter_mut().position(Shell::has_started).unwrap();
        licensed.remove(index).release();
    }
    client.wait().succeeded();
}
