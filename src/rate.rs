//! Rate limits. Each action costs its party some time, and a party waits once it owes over `burst`.

use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Debug)]
pub struct Rates<Party> {
    /// When each will have paid for all that it has done.
    paid_up: BTreeMap<Party, Duration>,
    burst: Duration,
}

impl<Party: Ord> Rates<Party> {
    pub fn new(burst: Duration) -> Self {
        Self { paid_up: BTreeMap::new(), burst }
    }

    /// How long `party` must wait before it may do more.
    pub fn wait(&self, party: &Party, now: Duration) -> Duration {
        self.paid_up.get(party).map_or(Duration::ZERO, |due| due.saturating_sub(now + self.burst))
    }

    pub fn charge(&mut self, party: Party, cost: Duration, now: Duration) {
        if !self.paid_up.contains_key(&party) {
            self.paid_up.retain(|_, due| *due > now);
        }
        let due = self.paid_up.entry(party).or_default();
        *due = now.max(*due).saturating_add(cost);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(governor::seeded(128))]

        #[test]
        fn a_flood_gets_its_rate_and_costs_nobody_else(gaps in prop::collection::vec(0..4u64, 50..400)) {
            let (cost, burst) = (Duration::from_millis(10), Duration::from_millis(100));
            let (mut rates, mut now, mut served) = (Rates::new(burst), Duration::ZERO, 0);
            for gap in gaps {
                now += Duration::from_millis(gap);
                if rates.wait(&"flood", now).is_zero() {
                    rates.charge("flood", cost, now);
                    served += 1;
                }
                prop_assert!(rates.wait(&"other", now).is_zero());
                prop_assert!(cost * served <= now + burst + cost);
            }
            prop_assert!(cost * served >= now);
            rates.charge("other", cost, now + burst * 2);
            prop_assert_eq!(rates.paid_up.len(), 1);
        }
    }
}
