//! Amounts that an operator has set, for good or for a while.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::feature::Amounts;
use crate::text::whole_seconds;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    pub lasting: Amounts,
    /// Each with its end. It then gives way to the lasting one, if there is one.
    pub passing: BTreeMap<String, (u64, Duration)>,
}

impl Overrides {
    /// No amounts at all clear every override.
    pub fn set(&mut self, amounts: &Amounts, until: Option<Duration>) {
        if amounts.iter().next().is_none() {
            *self = Self::default();
        }
        for (name, amount) in amounts.iter() {
            self.passing.remove(name);
            match until {
                Some(until) => self.passing.extend([(name.to_owned(), (amount, until))]),
                None => self.lasting.set(name, amount),
            }
        }
    }

    pub fn in_force(&self) -> Amounts {
        let passing = self.passing.iter().map(|(name, (amount, _))| (name.as_str(), *amount));
        self.lasting.iter().chain(passing).collect()
    }

    /// The names whose passing amounts have run out.
    pub fn expired(&self, now: Duration) -> Vec<String> {
        let over = self.passing.iter().filter(|(_, (_, until))| *until <= now);
        over.map(|(name, _)| name.clone()).collect()
    }

    pub fn end_passing(&mut self, name: &str) {
        self.passing.remove(name);
    }

    pub fn next_expiry(&self) -> Option<Duration> {
        self.passing.values().map(|(_, until)| *until).min()
    }

    pub fn describe(&self, now: Duration) -> Vec<String> {
        let in_force = self.in_force();
        let left =
            |end: Duration| whole_seconds(end.saturating_sub(now).max(Duration::from_secs(1)));
        let describe = |((name, _), word): ((&str, u64), String)| match self.passing.get(name) {
            Some((_, until)) => format!("{word} for {}", left(*until)),
            None => word,
        };
        in_force.iter().zip(in_force.words()).map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_passing_amount_gives_way_to_the_lasting_one() {
        let (cpu, second) = (|count| Amounts::from_iter([("cpu", count)]), Duration::from_secs);
        let mut overrides = Overrides::default();
        overrides.set(&cpu(4), None);
        overrides.set(&cpu(16), Some(second(60)));
        assert_eq!((overrides.in_force(), overrides.expired(second(59))), (cpu(16), vec![]));
        assert_eq!(overrides.describe(second(15)), ["cpu:16 for 45s"]);
        assert_eq!(overrides.describe(Duration::from_millis(59_900)), ["cpu:16 for 1s"]);
        overrides.end_passing(&overrides.expired(second(60))[0]);
        assert_eq!(overrides.in_force(), cpu(4));
        overrides.set(&Amounts::default(), None);
        assert_eq!(overrides, Overrides::default());
    }
}
