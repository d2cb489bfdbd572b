//! A configured node that is missing, or is no device, spoils nothing else.

use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::{attempt, cases, drm};

cases![named_by_doctor_and_status, request_is_refused_and_others_work(Nix, Run)];

const BROKEN: [(&str, &str); 2] = [("absent", "/dev/absent0"), ("plain", "/etc/hostname")];

fn configure() {
    let tables = BROKEN.map(|(name, node)| format!("[devices.{name}]\nunits = [[{node:?}]]\n"));
    agent::configure(USUAL_OFFER, &(drm::config(1) + &tables.concat()));
}

fn named_by_doctor_and_status() {
    configure();
    attempt("buildgovernor doctor").exited(1).said(BROKEN[0].1).said(BROKEN[1].1);
    attempt("buildgovernor status").succeeded().said(BROKEN[0].1).said(BROKEN[1].1);
    // It judges the file alone.
    attempt("buildgovernor check-config").succeeded();
}

fn request_is_refused_and_others_work(via: Via) {
    configure();
    for (name, node) in BROKEN {
        via.submit(name, &format!("{name}:1")).refused().said("can never run here").said(node);
    }
    let mut build = via.running("sound", "gpu:1 mem:64M");
    build.sh("probe drm $gate/dev/gpu/*");
    build.finish();
}
