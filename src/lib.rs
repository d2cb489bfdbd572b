//! Admits, confines and reports the builds of a Nix or Guix host by what they need.
//!
//! This library is the inside of the `buildgovernor` program, and [`main`] is all that it exports.
//! Other programs use the command line or the D-Bus interface.

mod agent;
mod caretaker;
mod cgroup;
mod cli;
mod config_file;
mod daemon;
mod dbus;
mod device;
mod enforcer;
mod fleet;
mod format;
mod freezer;
mod gate;
mod history;
mod holder;
mod host;
mod job;
mod jobserver;
mod message;
mod metrics;
mod rate;
mod sampler;
mod sandbox;
mod state;

pub use cli::main;
