//! The FUSE gate: the doorbell that sandboxes ring, and a directory for each grant.
//!
//! `server` is a process of its own, so that the mount and the files open in it outlive a restart
//! of the agent. `link` is the agent's end. The server decides nothing: it shows what it is told
//! to, and reports what builds do.

mod helpers;
mod link;
mod protocol;
mod server;

pub use helpers::Helper;
pub use link::Gate;
pub use protocol::{Directory, Entrance, Report};
pub use server::{detach, is_served, serve, stand_in};

pub const FILE_SYSTEM_TYPE: &str = "fuse.buildgovernor";

/// Where a sandbox has its own directory.
pub const SANDBOX_PATH: &str = "/dev/buildgovernor";

/// An empty directory, for Nix to bind into every sandbox.
pub const DOORBELL: &str = "doorbell";
/// The same for Guix, which can bind nothing extra: a stand-in for its daemon's /dev/full.
pub const FULL: &str = "full";
pub const GRANTS: &str = "grants";

// In a grant's directory.
pub const GRANT_FILE: &str = "grant";
pub const DEVICES: &str = "dev";
pub const JOBS: &str = "jobs";
pub const JOBSERVER: &str = "jobserver";
pub const GROUPS: &str = "groups";
