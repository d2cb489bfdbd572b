//! The short version of the soak in benches/guest.

use test_kit::cases;
use test_kit::chaos;

cases![forty_builds.timeout_secs(400)];

fn forty_builds() {
    chaos::run(40);
}
