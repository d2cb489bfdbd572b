//! Sharing the cores that no build has declared, as job slots.
//!
//! Those that want more share whatever the others leave, by weight. A build that uses less than
//! its share keeps the right to it, so the shares may add up to more than there is: when it does
//! take them, the next round takes them back from the borrowers.

/// How many slots a build would use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appetite {
    /// It leaves slots unused.
    Uses(u64),
    Hungry,
}

impl Default for Appetite {
    fn default() -> Self {
        Appetite::Uses(1)
    }
}

/// Each appetite comes with a weight, which is not zero. Every build gets at least the one slot that
/// it runs in. Older builds get the odd ones.
pub fn share_slots(cores: u64, builds: &[(Appetite, u64)]) -> Vec<u64> {
    let used = |&(appetite, weight): &(Appetite, u64)| match appetite {
        Appetite::Uses(slots) => Some((slots.max(1), weight)),
        Appetite::Hungry => None,
    };
    let mut modest: Vec<(u64, u64)> = builds.iter().filter_map(used).collect();
    modest.sort_unstable_by_key(|(used, weight)| used.saturating_mul(1000) / weight);
    let all: u64 = builds.iter().map(|(_, weight)| weight).sum();
    let (mut left, mut weights) = (cores, all);
    for (used, weight) in modest {
        if used <= left.saturating_mul(weight) / weights {
            (left, weights) = (left - used, weights - weight);
        }
    }
    let level = |weight: u64| left.saturating_mul(weight).checked_div(weights).unwrap_or(cores);
    let content = |build: &(Appetite, u64)| used(build).filter(|(used, it)| *used <= level(*it));
    let levels = builds.iter().filter(|it| content(it).is_none()).map(|(_, it)| level(*it));
    let mut odd = left.saturating_sub(levels.sum());
    let share = |build: &(Appetite, u64)| match content(build) {
        // One more than it uses, which is how it can show that it has grown hungry.
        Some((used, weight)) => (cores.saturating_mul(weight) / all).max(used + 1),
        None if odd > 0 => {
            odd -= 1;
            level(build.1) + 1
        }
        None => level(build.1),
    };
    builds.iter().map(share).map(|slots| slots.max(1)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Appetite::{Hungry, Uses};
    use super::*;

    fn share_slots(cores: u64, appetites: &[Appetite]) -> Vec<u64> {
        super::share_slots(cores, &Vec::from_iter(appetites.iter().map(|it| (*it, 1))))
    }

    #[test]
    fn weights_share_what_the_modest_leave() {
        assert_eq!(super::share_slots(8, &[(Hungry, 1), (Hungry, 3)]), [2, 6]);
        assert_eq!(super::share_slots(9, &[(Hungry, 1), (Hungry, 3), (Uses(1), 5)]), [2, 6, 5]);
    }

    #[test]
    fn a_lone_build_gets_every_core_and_rivals_share() {
        assert_eq!(share_slots(8, &[Uses(1)]), [8]);
        assert_eq!(share_slots(8, &[Hungry, Hungry, Hungry]), [3, 3, 2]);
        assert_eq!(share_slots(8, &[Uses(1), Hungry]), [4, 7]);
        assert_eq!(share_slots(0, &[Hungry, Uses(3)]), [1, 1]);
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        /// Each build runs as many jobs as it has, up to its slots, and we see only whether it took them all.
        #[test]
        fn the_shares_settle_with_no_core_idle_and_none_overfull(cores in 1..40u64, jobs in prop::collection::vec(1..30u64, 1..8)) {
            let mut slots = share_slots(cores, &vec![Uses(1); jobs.len()]);
            let running = |slots: &[u64]| jobs.iter().zip(slots).map(|(jobs, slots)| *jobs.min(slots)).collect::<Vec<_>>();
            let mut recent = Vec::new();
            for round in 0..60 {
                let seen: Vec<_> = jobs.iter().zip(&slots).map(|(jobs, slots)| if jobs >= slots { Hungry } else { Uses(*jobs) }).collect();
                slots = share_slots(cores, &seen);
                recent.extend((round >= 56).then(|| running(&slots)));
            }
            for running in recent {
                let total: u64 = running.iter().sum();
                prop_assert!(total <= cores.max(jobs.len() as u64), "overfull: {running:?}");
                prop_assert_eq!(total.min(cores), cores.min(jobs.iter().sum()), "idle: {:?}", &running);
                let held_back = running.iter().zip(&jobs).filter(|(running, jobs)| running < jobs).map(|(running, _)| *running).min();
                prop_assert!(held_back.is_none_or(|least| running.iter().all(|other| *other <= least + 1)), "unfair: {running:?}");
            }
        }
    }
}
