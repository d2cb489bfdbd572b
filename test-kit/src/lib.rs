//! What the guest tests and the benchmarks are written with. See docs/testing.md.
//!
//! `harness` boots the guests. Most of the rest runs in a guest, and panics when it fails. Tests
//! and benchmarks on the host use `bus`, `compare`, `forecast`, `recording` and `wait_until`.

pub mod agent;
mod build;
pub mod bus;
pub mod cgroups;
pub mod chaos;
pub mod compare;
mod compilers;
pub mod drm;
pub mod farm;
mod fixture;
pub mod forecast;
pub mod guix;
pub mod harness;
mod head_start;
mod jobs;
pub mod mix;
pub mod nix;
mod process;
pub mod recording;
mod shell;
mod status;
mod terminal;
pub mod tries;
pub mod untidy;
mod wait;

pub use build::{Build, Via};
pub use compilers::median_runnable_compilers;
pub use harness::{Case, Guest};
pub use jobs::Project;
pub use process::{Outcome, Process, as_user, attempt, command_lines, sh};
pub use shell::{SHARED_DIRECTORY, Shell, TOOLS};
pub use status::Status;
pub use terminal::Terminal;
pub use wait::wait_until;

pub const MIB: u64 = 1 << 20;

/// Where a guest has the checkout's Nix and Scheme files.
pub const CHECKOUT: &str = "/opt/vm-tests/checkout";

/// A case that fills /run does so with this file, which a reset removes.
pub const RUN_FILLER: &str = "/run/vm-tests.filler";

/// What the cgroup device filter answers. A node's own mode gives "Permission denied".
pub const DENIED: &str = "Operation not permitted";

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}
