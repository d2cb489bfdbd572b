//! Runs plain Rust functions inside QEMU guests.
//!
//! One executable plays three parts. On the host it is the test runner. A copy in the guest serves
//! the runner's requests, and each case runs there in a fresh copy of its own.

mod cache;
mod case;
mod guest;
mod inside;
mod machine;
mod protocol;
mod qemu;
mod runner;
mod server;
mod share;

use std::process::ExitCode;

pub use case::Case;
pub use guest::Guest;

/// Plays whichever part the command line asks for. `program` is the one under test.
pub fn main(program: &str, cases: Vec<Case>) -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.as_slice() {
        [flag] if flag == "--serve" => server::serve(),
        [flag, name] if flag == "--inside" => inside::run(&cases, name),
        _ => runner::run(program.as_ref(), &cases),
    }
}
