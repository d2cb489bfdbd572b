//! The state and every decision of buildgovernor. Nothing here does I/O or reads a clock.
//!
//! [`Governor::step`] takes [`Input`]s and the time, and returns [`Effects`]: above all a
//! [`Target`] for each build that has changed, which says what should be true of it.
//! docs/architecture.md has the map and the glossary.

pub mod absence;
mod build;
pub mod config;
pub mod device;
pub mod dispatch;
mod effects;
pub mod feature;
#[cfg(any(test, feature = "testing"))]
pub mod fuzz;
mod governor;
pub mod health;
pub mod history;
mod host;
mod input;
mod record;
mod request;
pub mod scheduler;
mod target;
pub mod text;
pub mod tool;
mod totals;
mod view;

use build::{Build, Relief, Restarting, Run, Stage, Visit};
pub use effects::*;
use governor::Admitted;
pub use governor::{Governor, Holdings, REMINDER};
pub use host::*;
pub use input::*;
pub use record::*;
pub use request::*;
pub use scheduler::{Id, Reading, Readings};
pub use target::*;
pub use totals::*;
pub use view::*;

/// Property tests use a fixed seed, so that a failure repeats.
#[cfg(any(test, feature = "testing"))]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
