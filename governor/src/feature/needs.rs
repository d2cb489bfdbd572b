//! What one build asks for.

use std::collections::BTreeMap;
use std::fmt;

use super::word::Flaw;
use super::{Amounts, Feature, FeatureError, MAX_WORDS, Offer, split_list};
use crate::text::{join, label};

/// Names with their amounts. A bare name has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand(pub BTreeMap<String, Option<u64>>);

impl Demand {
    pub fn amount(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied().flatten()
    }

    pub fn names(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn counted(&self) -> Amounts {
        self.0.iter().filter_map(|(name, amount)| Some((name.clone(), (*amount)?))).collect()
    }

    pub fn set(&mut self, name: &str, amount: Option<u64>) {
        self.0.insert(name.to_owned(), amount);
    }

    pub fn features(&self) -> impl Iterator<Item = Feature> {
        self.0.iter().map(|(name, &amount)| Feature { group: None, name: name.clone(), amount })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Needs {
    /// Held from admission to the end.
    pub base: Demand,
    /// Added while the build is inside each group.
    pub groups: BTreeMap<String, Demand>,
}

type Parsed = Result<Needs, FeatureError>;

impl Needs {
    /// Each of `lists` may have several words.
    pub fn parse(lists: &[impl AsRef<str>], groups: &[String]) -> Parsed {
        Self::parse_for(lists, groups, None)
    }

    /// As `parse`, for a derivation, whose list also has words that only its daemon understands.
    /// A word that we cannot read is an error only if it counts something that we offer.
    pub fn parse_declared(lists: &[impl AsRef<str>], groups: &[String], offer: &Offer) -> Parsed {
        Self::parse_for(lists, groups, Some(offer))
    }

    fn parse_for(lists: &[impl AsRef<str>], groups: &[String], offer: Option<&Offer>) -> Parsed {
        let must_parse =
            |word| offer.is_none_or(|it| it.names(&Feature::split(word, groups).0.name));
        let mut needs = Self::default();
        for (index, word) in lists.iter().flat_map(|list| split_list(list.as_ref())).enumerate() {
            if index == MAX_WORDS {
                return Err(FeatureError { word: label(word), flaw: Flaw::TooMany });
            }
            match Feature::parse(word, groups) {
                Ok(feature) => needs.insert(feature),
                Err(error) if must_parse(word) => return Err(error),
                Err(_) => {}
            }
        }
        Ok(needs)
    }

    /// A name that is there already keeps the larger amount.
    pub fn insert(&mut self, feature: Feature) {
        let amount = self.slot(feature.group, feature.name);
        *amount = feature.amount.max(*amount);
    }

    /// Takes from `weaker` every resource for which `self` states no amount.
    pub fn fill_from(&mut self, weaker: &Needs) {
        for feature in weaker.features() {
            let amount = self.slot(feature.group, feature.name);
            *amount = amount.or(feature.amount);
        }
    }

    /// The needs of a build that is inside `group` from start to end.
    pub fn always_inside(&self, group: &str) -> Option<Needs> {
        let mut folded = self.clone();
        for (name, extra) in folded.groups.remove(group)?.0 {
            let amount = folded.slot(None, name);
            *amount = extra.map(|extra| extra.saturating_add(amount.unwrap_or(0))).or(*amount);
        }
        Some(folded)
    }

    /// The base, with the most that any one group adds.
    pub fn peak(&self) -> Amounts {
        let mut peak = self.base.counted();
        for extra in self.groups.values().map(Demand::counted) {
            for (name, amount) in extra.iter() {
                let inside = amount.saturating_add(self.base.amount(name).unwrap_or(0));
                peak.set(name, peak.get(name).max(inside));
            }
        }
        peak
    }

    pub fn has(&self, group: Option<&str>, name: &str) -> bool {
        let demand = group.map_or(Some(&self.base), |group| self.groups.get(group));
        demand.is_some_and(|demand| demand.names(name))
    }

    pub fn features(&self) -> impl Iterator<Item = Feature> {
        let grouped = self.groups.iter().flat_map(|(group, demand)| {
            demand.features().map(|feature| Feature { group: Some(group.clone()), ..feature })
        });
        self.base.features().chain(grouped)
    }

    pub fn words(&self) -> Vec<String> {
        self.features().map(|feature| feature.to_string()).collect()
    }

    fn slot(&mut self, group: Option<String>, name: String) -> &mut Option<u64> {
        let demand = match group {
            Some(group) => self.groups.entry(group).or_default(),
            None => &mut self.base,
        };
        demand.0.entry(name).or_default()
    }
}

impl FromIterator<Feature> for Needs {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        let mut needs = Self::default();
        features.into_iter().for_each(|feature| needs.insert(feature));
        needs
    }
}

impl fmt::Display for Needs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&join(self.features(), ","))
    }
}

#[cfg(any(test, feature = "testing"))]
impl Needs {
    pub fn of(list: &str) -> Self {
        Self::parse(&[list], &["test".to_owned(), "bench".to_owned()]).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_requested_twice_takes_the_larger_amount() {
        assert_eq!(Needs::of("mem:512M, kvm:1\tmem:2\nmem:1 kvm").to_string(), "kvm:1,mem:2");
    }

    #[test]
    fn a_group_adds_to_the_base() {
        let needs = Needs::of("mem:1 cpu:1 test.mem:2 test.gpu:1 test.cpu");
        assert_eq!(needs.always_inside("test").unwrap().to_string(), "cpu:1,gpu:1,mem:3");
        assert_eq!(needs.always_inside("bench"), None);
    }

    #[test]
    fn a_derivation_may_list_words_that_are_not_ours() {
        let offer = Offer::of("mem:4");
        let declared = |list| Needs::parse_declared(&[list], &[], &offer);
        assert_eq!(declared("cuda:sm_86 a/b mem:1").unwrap().to_string(), "mem:1");
        assert_eq!(declared("mem:lots").unwrap_err().flaw, Flaw::NotASize);
    }

    #[test]
    fn an_endless_list_is_refused() {
        let error = Needs::parse(&["a ".repeat(MAX_WORDS + 1)], &[]).unwrap_err();
        assert_eq!(error.flaw, Flaw::TooMany);
    }

    #[test]
    fn fuzz_needs() {
        let parse = |list: &str| Needs::parse(&[list], &["test".to_owned()]);
        crate::fuzz::text(&["mem:4,cpu=2 test.mem:512MiB kvm gccarch-armv8.2-a disk:1T"], |list| {
            if let Ok(needs) = parse(list) {
                assert_eq!(parse(&needs.to_string()).as_ref(), Ok(&needs));
                crate::fuzz::accepted(Offer::of("mem:4 cpu:2 kvm").check(&needs));
                assert!(
                    needs.always_inside("test").is_none_or(|inside| inside.peak() == needs.peak())
                );
            }
            crate::fuzz::accepted(parse(list))
        });
    }
}
