//! Runs one case in the guest, between the fixture's preparation and its check for leaks.

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{fs, panic};

use super::Case;
use crate::fixture;

/// Exists from a case's start until it passes. Whoever finds it must reset the guest, so a failure
/// leaves its state to be looked at.
pub const DIRTY_MARK: &str = "/run/vm-tests.dirty";

/// The exit status when the guest could not be reset, and the case has not begun.
pub const GUEST_UNUSABLE: u8 = 99;

pub fn run(cases: &[Case], name: &str) -> ExitCode {
    // The cases rewrite system configuration, which must never happen to a real machine.
    assert!(
        Path::new("/opt/vm-tests/provisioned").exists(),
        "--inside is for the test guests only"
    );
    let case = cases.iter().find(|case| case.name == name);
    let case = case.expect("the runner names a case of this same executable");

    if Path::new(DIRTY_MARK).exists() && panic::catch_unwind(fixture::reset).is_err() {
        return GUEST_UNUSABLE.into();
    }
    fs::write(DIRTY_MARK, name).unwrap();
    show_status_on_panic();
    fixture::prepare();
    (case.body)();
    fixture::check_nothing_leaked();
    fs::remove_file(DIRTY_MARK).unwrap();
    ExitCode::SUCCESS
}

/// Unwinding ends the case's builds, so the status is worth having only before that.
fn show_status_on_panic() {
    let print_message = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print_message(panic);
        println!("--- buildgovernor status, at the failure");
        let _ = Command::new("timeout").args(["10", "buildgovernor", "status"]).status();
    }));
}
