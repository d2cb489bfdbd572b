//! Tests that need a whole system, each run inside a QEMU guest. See docs/testing.md.

mod cases;
mod harness;
mod kit;

fn main() -> std::process::ExitCode {
    harness::main(cases::all())
}
