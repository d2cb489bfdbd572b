//! What the cases are written with. All of it runs in the guest, and panics when it fails.

pub mod agent;
mod build;
pub mod bus;
pub mod cgroups;
pub mod chaos;
pub mod drm;
pub mod farm;
pub mod fixture;
pub mod guix;
mod jobs;
pub mod mix;
pub mod nix;
mod process;
mod shell;
pub mod sources;
mod status;
mod terminal;
mod wait;

pub use build::{Build, Via};
pub use jobs::Project;
pub use process::{Outcome, Process, as_user, attempt, command_lines, sh};
pub use shell::{SHARED_DIRECTORY, Shell, TOOLS};
pub use status::Status;
pub use terminal::Terminal;
pub use wait::wait_until;

pub const MIB: u64 = 1 << 20;

/// What the cgroup device filter answers. A node's own mode gives "Permission denied".
pub const DENIED: &str = "Operation not permitted";

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}
