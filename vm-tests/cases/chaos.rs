//! The short version of the soak in benches/guest.

use crate::harness::{Guest::Current, cases};
use crate::kit::chaos;

cases![forty_builds.only(Current).timeout_secs(400)];

fn forty_builds() {
    chaos::run(40);
}
