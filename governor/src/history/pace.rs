//! How long a build would take with the host to itself.
//!
//! Its duration has the waits for other builds in it, and the next time it will have other company.

use std::time::Duration;

/// What a build has had since its admission.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    pub age: Duration,
    pub cpu_time: Duration,
    /// The same, with the time in which it waited for a core or for room for a job.
    pub demand: Duration,
    pub is_frozen: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pace {
    last: Progress,
    alone: Duration,
    /// The CPU time that rewinds have thrown away.
    pub rewound: Duration,
}

impl Pace {
    /// `width` is how many of its present jobs could run at once, if it were alone.
    pub fn note(&mut self, now: Progress, width: u64) {
        let last = std::mem::replace(&mut self.last, now);
        let passed = now.age.saturating_sub(last.age);
        let busy = now.cpu_time.saturating_sub(last.cpu_time).div_f64(width.max(1) as f64);
        let idle = passed.saturating_sub(now.demand.saturating_sub(last.demand));
        let idle = if now.is_frozen || last.is_frozen { Duration::ZERO } else { idle };
        self.alone += passed.min(busy + idle);
    }

    /// For a build that has ended at this age. A job is rewound when few fit, so each counts whole.
    pub fn time_alone(&self, age: Duration) -> Duration {
        (self.alone + age.saturating_sub(self.last.age)).saturating_sub(self.rewound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of ten seconds, in each of which it had and wanted these seconds of CPU time.
    fn alone(had: f64, wanted: f64, width: u64, is_frozen: bool) -> f64 {
        let mut pace = Pace::default();
        for age in (1..=10).map(Duration::from_secs) {
            let (cpu_time, demand) = (age.mul_f64(had), age.mul_f64(wanted));
            pace.note(Progress { age, cpu_time, demand, is_frozen }, width);
        }
        pace.time_alone(Duration::from_secs(10)).as_secs_f64()
    }

    #[test]
    fn only_what_others_cost_it_is_taken_off() {
        assert_eq!(alone(0.0, 0.0, 0, false), 10.0, "a download");
        assert_eq!(alone(4.0, 4.0, 0, false), 10.0, "a test suite on four cores");
        assert_eq!(alone(0.5, 1.0, 0, false), 5.0, "a script that shares its core");
        assert_eq!(alone(1.0, 1.0, 4, false), 2.5, "three of four compilers are held");
        assert_eq!(alone(0.0, 0.0, 0, true), 0.0, "it is frozen");
    }
}
