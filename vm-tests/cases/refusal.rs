//! A request that can never be met fails at once, with the numbers.

use crate::harness::{Guest::Current, cases};
use crate::kit::Via::{self, Nix, Run};
use crate::kit::agent::{self, USUAL_OFFER};
use crate::kit::attempt;

cases![
    too_large_by_rule(Nix, Run),
    too_large_for_run.only(Current),
    nix_refuses_an_amount_that_is_not_advertised,
    run_refuses_unknown_names.only(Current),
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

fn run_refuses_unknown_names() {
    agent::offer(USUAL_OFFER);
    for (needs, name) in [("matlab:1", "matlab"), ("teapot", "teapot"), ("mem:0", "mem:0")] {
        attempt(&format!("buildgovernor run --need {needs} -- true")).exited(125).said(name);
    }
}

fn sandbox_ignores_a_bare_name_of_the_daemons() {
    agent::offer(USUAL_OFFER);
    let build = Nix.running("parallel", "big-parallel mem:512M");
    assert_eq!(agent::status().remaining["mem"], 0);
    build.finish();
}
