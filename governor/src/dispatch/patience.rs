//! Keeping a postponed build from starving.
//!
//! A postponed build holds no place in any line, so others can take each opening before it is
//! asked about again. It therefore puts up with a line that is one longer each time its wait
//! doubles. That passes any line in the end, always favours the older build, and lengthens a line
//! only by the logarithm of the wait. Once in an agent's line, it cannot starve.

use std::collections::BTreeMap;
use std::time::Duration;

/// A build that has been postponed for this long may be sent to wait in an empty line.
const FIRST_STEP: Duration = Duration::from_secs(60);
/// Nix asks every 5 s, so a build that is not asked about for this long was given up.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Patience {
    /// When each build was first asked about, and last.
    asked: BTreeMap<String, (Duration, Duration)>,
    swept: Duration,
}

impl Patience {
    /// How many more may be ahead of this build than of a new one.
    pub fn tolerance(&mut self, build: &str, now: Duration) -> u32 {
        if now > self.swept + FORGOTTEN_AFTER {
            self.asked.retain(|_, (_, last)| *last + FORGOTTEN_AFTER > now);
            self.swept = now;
        }
        let (first, last) = self.asked.entry(build.to_owned()).or_insert((now, now));
        *last = now;
        let steps = now.saturating_sub(*first).as_secs() / FIRST_STEP.as_secs();
        steps.checked_ilog2().map_or(0, |doublings| doublings + 1)
    }

    pub fn forget(&mut self, build: &str) {
        self.asked.remove(build);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tolerance_grows_with_each_doubling_of_the_wait() {
        let mut patience = Patience::default();
        let mut at = |build, seconds| patience.tolerance(build, Duration::from_secs(seconds));
        let seen = [0, 59, 60, 119, 120, 240, 479, 480].map(|seconds| at("old", seconds));
        assert_eq!(seen, [0, 0, 1, 1, 2, 3, 3, 4]);
        assert_eq!(at("new", 480), 0);
        assert_eq!(at("old", 9000), 0, "one that was given up starts afresh");
    }
}
