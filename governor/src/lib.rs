//! The state and decisions of buildgovernor. Nothing here does I/O or reads a clock.

pub mod config;
pub mod feature;
#[cfg(any(test, feature = "testing"))]
pub mod fuzz;
pub mod scheduler;
pub mod text;

/// Property tests use a fixed seed, so that a failure repeats.
#[cfg(any(test, feature = "testing"))]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
