//! Admits, confines and reports the builds of a Nix or Guix host by what they need.
//!
//! This library is the inside of the `buildgovernor` program, and [`main`] is all that it exports.
//! Other programs use the command line or the D-Bus interface.

mod agent;
mod cgroup;
mod cli;
mod config;
mod dbus;
mod device;
mod feature;
mod fleet;
#[cfg(test)]
mod fuzz;
mod gate;
mod history;
mod host;
mod jobserver;
mod rate;
mod sandbox;
mod scheduler;
mod text;

pub use cli::main;

/// Property tests use a fixed seed, so that a failure repeats.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
