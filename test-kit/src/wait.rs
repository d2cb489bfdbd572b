//! Waiting on a condition, which is how the cases synchronise.

use std::thread;
use std::time::{Duration, Instant};

/// Far more than anything takes under emulation, so that only a real failure reaches it.
pub const PATIENCE: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    loop {
        let asked = Instant::now();
        if condition() {
            return;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        // A costly or distant condition is asked less often, to leave the cores to other work.
        let pause = (started.elapsed() / 25).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        thread::sleep(asked.elapsed() + pause);
    }
}
