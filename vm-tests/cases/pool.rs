//! Builds that declare nothing share what the declared ones leave.

use test_kit::Guest::Old;
use test_kit::MIB;
use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::{cases, sh};

cases![
    hog_cannot_hurt_a_declared_build,
    hog_cannot_exceed_the_offer.also(Old),
    declared_build_waits_for_memory_in_use,
];

fn hog_cannot_hurt_a_declared_build() {
    agent::offer(USUAL_OFFER);
    let mut declared = Run.running("declared", "mem:384M");
    let mut hog = Nix.running("hog", "");
    // Otherwise the agent would give it 20 s to end and return its memory.
    sh("buildgovernor pause declared");
    // This fits in the offer, and in what is unused, but not beside the guarantee.
    hog.begin("probe allocate 256; exit");
    hog.outcome().failed().said("buildgovernor: out of memory");
    sh("buildgovernor resume declared");
    declared.sh("probe allocate 340");
    declared.finish();
}

fn hog_cannot_exceed_the_offer() {
    agent::offer(USUAL_OFFER);
    let mut hog = Nix.running("hog", "");
    // Many times its estimate, which is no cap.
    hog.sh("probe allocate 300");
    hog.begin("probe allocate 600; exit");
    hog.outcome().failed().said("buildgovernor: out of memory");
}

fn declared_build_waits_for_memory_in_use() {
    agent::offer(USUAL_OFFER);
    let mut hog = Nix.running("hog", "");
    let holder = hog.sh("probe hold 300");
    agent::wait_for("its use is charged", |status| status.grant("hog").held["mem"] >= 300 * MIB);
    let declared = Run.waiting("declared", "mem:384M");
    hog.sh(&format!("grep VmRSS /proc/{holder}/status"));
    hog.finish();
    declared.finish();
}
