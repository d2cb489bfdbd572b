//! A request that can never be met fails at once, with the numbers.

use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::cases;

cases![
    too_large_by_rule(Nix, Run),
    too_large_for_run,
    nix_refuses_an_amount_that_is_not_advertised,
    sandbox_ignores_a_bare_name_of_the_daemons,
];

const NEVER: &str = "can never run here: it needs mem:4, and this host offers mem:512M";

fn too_large_by_rule(via: Via) {
    agent::configure(USUAL_OFFER, "[[rule]]\nname = \"giant\"\nneeds = \"mem:4\"");
    via.submit("giant", "").refused().said(NEVER);
}

fn too_large_for_run() {
    agent::offer(USUAL_OFFER);
    Run.submit("giant", "mem:4").refused().exited(125).said(NEVER);
}

fn nix_refuses_an_amount_that_is_not_advertised() {
    agent::offer(USUAL_OFFER);
    let outcome = Nix.submit("giant", "mem:576M").refused().said("mem:576M").said("mem:512M");
    assert!(!outcome.stderr.contains("buildgovernor: "));
}

fn sandbox_ignores_a_bare_name_of_the_daemons() {
    agent::offer(USUAL_OFFER);
    let build = Nix.running("parallel", "big-parallel mem:512M");
    assert_eq!(agent::status().remaining["mem"], 0);
    build.finish();
}
