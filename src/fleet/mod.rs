//! Informing the dispatchers that a farm already has. Each builder's agent stays the authority:
//! what is known here only says whom to ask first, and a reservation settles it.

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
mod patience;
mod roster;
mod service;

pub use builder::Builder;
pub use link::Transport;
pub use machines::Machine;
pub use menu::Menu;
pub use roster::{Pick, Roster};
pub use service::serve;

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
