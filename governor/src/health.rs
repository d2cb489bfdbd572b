//! Whether dispatchers should send work here. It is advice: local admission does not read it.

use std::collections::BTreeMap;

use crate::config::Health;
use crate::feature::MIB;

/// Coarse figures, so that noise signals no change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vitals {
    /// As `normalise_load` gives it.
    pub load: f64,
    /// In the fullest store, or on the root file system of a host that has none.
    pub free_disk: u64,
    /// The share of the last ten seconds that was lost. Empty if the kernel keeps no account.
    pub pressure: BTreeMap<String, f64>,
    /// Whether each build daemon that has a socket here listens on it.
    pub daemons: BTreeMap<&'static str, bool>,
}

impl Vitals {
    pub(crate) fn stopped_daemons(&self) -> Vec<String> {
        let stopped = self.daemons.iter().filter(|(_, listens)| !**listens);
        stopped.map(|(name, _)| name.to_string()).collect()
    }
}

pub fn describe_stopped(daemon: &str) -> String {
    format!("{daemon} is not running")
}

/// The one-minute load over the cores, at most 1, in hundredths.
pub fn normalise_load(load: f64, cores: usize) -> f64 {
    ((load / cores.max(1) as f64).min(1.0) * 100.0).round() / 100.0
}

pub(crate) fn is_overloaded(limits: &Health, load: f64) -> bool {
    limits.overload_threshold.is_some_and(|threshold| load >= threshold)
}

/// The objections that a person should look into. A host whose cores are busy is doing its job.
pub(crate) fn troubles(limits: &Health, vitals: &Vitals) -> Vec<String> {
    objections(&Health { overload_threshold: None, ..limits.clone() }, vitals, false)
}

/// None of them means that the host is accepting.
pub(crate) fn objections(limits: &Health, vitals: &Vitals, drained: bool) -> Vec<String> {
    let load = vitals.load;
    let mut objections: Vec<String> = Vec::from_iter(drained.then(|| "drained".to_owned()));
    // A host that has both may be meant to run only one.
    if !vitals.daemons.values().any(|listens| *listens) {
        objections.extend(vitals.daemons.keys().map(|daemon| describe_stopped(daemon)));
    }
    if let Some(threshold) = limits.overload_threshold.filter(|_| is_overloaded(limits, load)) {
        objections.push(format!("overloaded (load {load:.2}, and the threshold is {threshold})"));
    }
    if vitals.free_disk < limits.minimum_free_disk {
        let (free, least) = (vitals.free_disk / MIB, limits.minimum_free_disk.div_ceil(MIB));
        objections.push(format!("short of disk ({free}M free, and the minimum is {least}M)"));
    }
    for (name, max) in &limits.max_pressure {
        if let Some(share) = vitals.pressure.get(*name).filter(|share| *share >= max) {
            objections.push(format!("stalled on {name} ({share:.2}, and the limit is {max})"));
        }
    }
    objections
}

#[cfg(test)]
mod tests {
    use super::*;

    fn well() -> Vitals {
        let daemons = [("nix-daemon", true), ("guix-daemon", false)].into();
        Vitals {
            load: 0.0,
            free_disk: 100 * MIB,
            pressure: [("cpu".to_owned(), 0.99)].into(),
            daemons,
        }
    }

    #[test]
    fn load_is_judged_against_the_cores() {
        let judge = |limits: &Health, load, cores| {
            objections(limits, &Vitals { load: normalise_load(load, cores), ..well() }, false)
        };
        let usual = Health::default();
        assert_eq!(judge(&usual, 8.0, 64), [""; 0]);
        assert_eq!(judge(&usual, 2.0, 2), ["overloaded (load 1.00, and the threshold is 0.8)"]);
        assert_eq!(judge(&usual, 9.0, 2), judge(&usual, 2.0, 2));
        assert_eq!(judge(&Health { overload_threshold: None, ..usual }, 9.0, 2), [""; 0]);
    }

    #[test]
    fn every_objection_is_given_with_its_numbers() {
        let vitals = Vitals {
            load: 0.0,
            free_disk: 99 * MIB,
            pressure: [("memory".to_owned(), 0.5)].into(),
            daemons: [("nix-daemon", false)].into(),
        };
        assert_eq!(
            objections(&Health::default(), &vitals, true),
            [
                "drained",
                "nix-daemon is not running",
                "short of disk (99M free, and the minimum is 100M)",
                "stalled on memory (0.50, and the limit is 0.5)"
            ]
        );
    }
}
