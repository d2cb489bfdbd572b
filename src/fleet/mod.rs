//! Tells Nix, Hydra, Guix and distcc which builders have room. What is known here may be out of
//! date, so it only says which builder to ask first. That builder's agent decides.

mod address;
pub mod bazel;
mod builder;
mod control;
mod directory;
pub mod formats;
pub mod hook;
mod link;
pub mod machines;
mod menu;
mod roster;
mod search;
mod service;
mod sharing;

pub use builder::Builder;
pub use directory::{DIRECTORY, is_served};
pub use machines::Machine;
pub use menu::Menu;
pub use roster::Roster;
pub use search::NoRoom;
pub use service::serve;

pub const MACHINES: &str = "/etc/buildgovernor/machines";

/// As Nix and Guix name the system that this program was built for.
pub fn own_system() -> String {
    let processor = match std::env::consts::ARCH {
        "x86" => "i686",
        "arm" => "armv7l",
        "powerpc64" if cfg!(target_endian = "little") => "powerpc64le",
        other => other,
    };
    format!("{processor}-linux")
}
