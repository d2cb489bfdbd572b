//! The short version of the soak in benches/guest.

use test_kit::cases;
use test_kit::chaos;

cases![twenty_builds.timeout_secs(400)];

fn twenty_builds() {
    chaos::run(20);
}
