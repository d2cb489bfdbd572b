//! Whether dispatchers should send work here. It is advice: local admission does not read it.

use std::time::Duration;

use governor::config::Health;
use governor::feature::MIB;

use super::Agent;
use crate::host::{self, Vitals};

/// Each change is a signal to every dispatcher. This is just under the idle agent's tick.
const READING_LASTS: Duration = Duration::from_secs(4);

pub(super) struct Reading {
    pub vitals: Vitals,
    taken: Duration,
}

impl Reading {
    pub fn take() -> Self {
        Self { vitals: Vitals::read(), taken: host::now() }
    }
}

impl Agent {
    pub(super) fn read_vitals(&mut self) {
        if host::now() >= self.reading.taken + READING_LASTS {
            self.reading = Reading::take();
        }
    }
}

pub(super) fn is_overloaded(limits: &Health, load: f64) -> bool {
    limits.overload_threshold.is_some_and(|threshold| load >= threshold)
}

/// None of them means that the host is accepting.
pub(super) fn objections(
    limits: &Health,
    load: f64,
    vitals: &Vitals,
    drained: bool,
) -> Vec<String> {
    let mut objections: Vec<String> = Vec::from_iter(drained.then(|| "drained".to_owned()));
    if let Some(threshold) = limits.overload_threshold.filter(|_| is_overloaded(limits, load)) {
        objections.push(format!("overloaded (load {load:.2}, and the threshold is {threshold})"));
    }
    if vitals.free_disk < limits.minimum_free_disk {
        objections.push(format!(
            "short of disk ({}M free, and the minimum is {}M)",
            vitals.free_disk / MIB,
            limits.minimum_free_disk.div_ceil(MIB)
        ));
    }
    for (resource, max) in &limits.max_pressure {
        if let Some(pressure) = vitals.pressure.get(*resource).filter(|pressure| *pressure >= max) {
            objections
                .push(format!("stalled on {resource} ({pressure:.2}, and the limit is {max})"));
        }
    }
    objections
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::normalise_load;

    fn well() -> Vitals {
        Vitals { free_disk: 100 * MIB, pressure: [("cpu".to_owned(), 0.99)].into() }
    }

    #[test]
    fn load_is_judged_against_the_cores() {
        let judge = |limits: &Health, load, cores| {
            objections(limits, normalise_load(load, cores), &well(), false)
        };
        let usual = Health::default();
        assert_eq!(judge(&usual, 8.0, 64), [""; 0]);
        assert_eq!(judge(&usual, 2.0, 2), ["overloaded (load 1.00, and the threshold is 0.8)"]);
        assert_eq!(judge(&usual, 9.0, 2), judge(&usual, 2.0, 2));
        assert_eq!(judge(&Health { overload_threshold: None, ..usual }, 9.0, 2), [""; 0]);
    }

    #[test]
    fn every_objection_is_given_with_its_numbers() {
        let vitals = Vitals { free_disk: 99 * MIB, pressure: [("memory".to_owned(), 0.5)].into() };
        assert_eq!(
            objections(&Health::default(), 0.0, &vitals, true),
            [
                "drained",
                "short of disk (99M free, and the minimum is 100M)",
                "stalled on memory (0.50, and the limit is 0.5)"
            ]
        );
    }
}
