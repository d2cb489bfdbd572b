//! Admits, confines and reports the builds of a Nix or Guix host by what they need.
//!
//! This library is the inside of the `buildgovernor` program, and [`main`] is all that it exports.
//! Other programs use the command line or the D-Bus interface.

mod agent;
mod cgroup;
mod cli;
mod config_file;
mod dbus;
mod device;
mod fleet;
mod gate;
mod history;
mod host;
mod jobserver;
mod metrics;
mod rate;
mod sandbox;

pub use cli::main;
