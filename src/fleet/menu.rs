//! What may be asked of a machine, and every spelling of that, since Nix and Guix match literally.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use governor::feature::{
    CPU, DISK, Feature, GIB, KVM, MAX_WORDS, MEM, Needs, Offer, counts_bytes, is_valid_name,
    split_list,
};
use serde::{Deserialize, Serialize};

const MAX_GROUPS: usize = 16;
const MAX_SPELLINGS: u64 = 100_000;

/// What an agent says that it offers in all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub offer: Vec<String>,
    pub groups: Vec<String>,
    /// The other features of its nix-daemon.
    #[serde(default)]
    pub of_nix: Vec<String>,
}

/// By URI.
pub type Offers = BTreeMap<String, Totals>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Menu {
    pub offer: Offer,
    pub groups: Vec<String>,
    /// Words that mean something only to the build daemon.
    literal: Vec<String>,
}

impl Menu {
    /// From the features of a machines line, in which `mem:32` is an offer.
    pub fn written(words: &[String], groups: &[String]) -> Result<Self> {
        let mut menu = Self { groups: groups.to_vec(), ..Self::default() };
        for word in words {
            match Feature::parse(word, groups) {
                Ok(Feature { group: None, name, amount }) => {
                    menu.offer.set(&name, amount.max(menu.offer.amount(&name)))
                }
                Err(error) if counts_a_built_in(word) => return Err(error.into()),
                _ => menu.literal.push(word.clone()),
            }
        }
        menu.bounded()
    }

    /// The agent's offer, less what the line holds back, and with the line's other words.
    pub fn agreed(words: &[String], totals: &Totals) -> Result<Self> {
        let Totals { offer, groups, of_nix } = totals;
        let has_valid_groups = groups.iter().all(|group| is_valid_name(group));
        ensure!(offer.len() <= MAX_WORDS && has_valid_groups, "its offer cannot be read");
        let line = Self::written(words, groups)?;
        let mut menu = Self { groups: groups.clone(), ..Self::default() };
        for word in offer {
            // A device that has no unit at present is offered with a count of 0.
            let Feature { name, amount, .. } = match word.strip_suffix(":0") {
                Some(name) => Feature { amount: Some(0), ..Feature::parse(name, &[])? },
                None => Feature::parse(word, &[])?,
            };
            menu.offer.set(&name, amount.into_iter().chain(line.offer.amount(&name)).min());
        }
        let names = line.offer.features().map(|feature| feature.name);
        menu.literal = names.filter(|name| !menu.offer.names(name)).collect();
        // The forms of a group follow from the offer.
        menu.literal
            .extend(line.literal.into_iter().filter(|word| Feature::parse(word, groups).is_err()));
        let is_new = |word: &&String| is_plain(word) && !menu.literal.contains(word);
        let more = BTreeSet::from_iter(of_nix.iter().take(MAX_WORDS).filter(is_new).cloned());
        menu.literal.extend(more);
        menu.bounded()
    }

    pub fn spellings(&self) -> Vec<String> {
        let words = self.offer.advertised(&self.groups);
        let known: BTreeSet<&String> = words.iter().collect();
        let more = self.literal.iter().filter(|word| !known.contains(word)).cloned().collect();
        [words, more].concat()
    }

    /// Whether the daemon or the agent knows each of the words.
    pub fn knows(&self, words: &[String]) -> bool {
        words.iter().flat_map(|list| split_list(list)).all(|word| {
            self.literal.iter().any(|known| known == word)
                || Feature::parse(word, &self.groups).is_ok_and(|it| self.offer.names(&it.name))
        })
    }

    /// What the agent will count of a derivation's features. Nothing, if it will refuse them.
    pub fn needs_of(&self, words: &[String]) -> Option<Needs> {
        let declared = Needs::parse_declared(words, &self.groups, &self.offer).ok()?;
        let needs: Needs = declared.features().filter(|feature| feature.amount.is_some()).collect();
        self.offer.check(&needs).is_ok().then_some(needs)
    }

    fn bounded(self) -> Result<Self> {
        let amounts = |feature: Feature| {
            let unit = if counts_bytes(&feature.name) { GIB } else { 1 };
            16 + (feature.amount.unwrap_or(0) / unit).min(4096)
        };
        let spellings = 2 * self.offer.features().map(amounts).sum::<u64>();
        ensure!(
            self.groups.len() <= MAX_GROUPS
                && spellings * (1 + self.groups.len() as u64) <= MAX_SPELLINGS,
            "its features have more than {MAX_SPELLINGS} spellings, or more than {MAX_GROUPS} groups; offer fewer"
        );
        Ok(self)
    }
}

/// Whether the word is safe to copy: it has no syntax of a machines file or of Scheme, and is no
/// amount of a built-in resource.
fn is_plain(word: &str) -> bool {
    !counts_a_built_in(word) && is_valid_name(&word.replace([':', '='], "-")) || word == KVM
}

/// `cuda:sm_86` is someone's own word, but `mem:lots` is a mistake.
fn counts_a_built_in(word: &str) -> bool {
    let name = word.split([':', '=']).next().unwrap_or(word);
    [CPU, MEM, DISK, KVM].iter().any(|known| known.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(list: &str) -> Vec<String> {
        split_list(list).map(str::to_owned).collect()
    }

    #[test]
    fn expanding_twice_changes_nothing() {
        let expand = |list: &[String]| Menu::written(list, &words("test")).unwrap().spellings();
        let once = expand(&words("MEM:2 gpu=1 cuda:sm_86 kvm"));
        for word in words("mem:512M mem=2 test.gpu:1 cuda:sm_86 kvm kvm:1") {
            assert!(once.contains(&word), "{word}");
        }
        assert!(!once.contains(&"mem:3".to_owned()));
        assert_eq!(expand(&once), once);
        assert!(Menu::written(&words("mem:lots"), &[]).is_err());
    }

    #[test]
    fn a_line_can_hold_back_but_not_add_to_what_the_agent_offers() {
        let totals = Totals { offer: words("cpu:8 mem:4 card:0"), ..Totals::default() };
        let menu = Menu::agreed(&words("cpu:2 mem:32 gpu:1 nixos-test"), &totals).unwrap();
        assert_eq!(menu.offer.to_string(), "card:0,cpu:2,mem:4");
        assert!(menu.spellings().ends_with(&words("mem=4 gpu nixos-test")));
    }

    #[test]
    fn only_plain_features_of_its_daemon_are_taken() {
        let of_nix = ["kvm", "big-parallel", "cuda:sm_86", "mem:99", "a b", "a;b", "\")(exit", ""];
        let totals = Totals { of_nix: of_nix.map(str::to_owned).into(), ..Totals::default() };
        let menu = Menu::agreed(&words("big-parallel"), &totals).unwrap();
        assert_eq!(menu.spellings(), words("big-parallel cuda:sm_86 kvm"));
    }

    #[test]
    fn a_hostile_offer_is_refused() {
        let vast: Vec<String> = (0..100).map(|index| format!("a{index}:4096")).collect();
        for offer in [vec!["a\nb".to_owned()], vec!["\")(exit".to_owned()], vast] {
            assert!(Menu::agreed(&[], &Totals { offer, ..Totals::default() }).is_err());
        }
    }
}
