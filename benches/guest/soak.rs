//! The long version of the chaos test.

use crate::harness::{Guest::Current, cases};
use crate::kit::chaos;

cases![five_hundred_builds.only(Current).timeout_secs(3600)];

fn five_hundred_builds() {
    chaos::run(500);
}
