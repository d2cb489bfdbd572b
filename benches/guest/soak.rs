//! The long version of the chaos test.

use test_kit::cases;
use test_kit::chaos;

cases![five_hundred_builds.timeout_secs(3600)];

fn five_hundred_builds() {
    chaos::run(500);
}
