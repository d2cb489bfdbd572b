//! Tests that need a whole system, each run inside a QEMU guest. See docs/testing.md.

mod cases;

fn main() -> std::process::ExitCode {
    test_kit::harness::main(env!("CARGO_BIN_EXE_buildgovernor"), cases::all())
}
