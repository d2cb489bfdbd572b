//! What a host offers.

use std::fmt;

use super::amount::counts_bytes;
use super::{Demand, Feature, GIB, MIB, Needs, spell_amount};
use crate::text::join;

/// Nix compares features as strings, so each amount is a word in its settings. These bound the list.
const MAX_ADVERTISED: u64 = 4096;
const MAX_ADVERTISED_WHEN_UNLIMITED: u64 = 16;
const ADVERTISED_SIZE_STEP: u64 = 64 * MIB;

/// The largest demand that a host can meet. A bare name is unlimited.
pub type Offer = Demand;

/// Why a request can never fit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Misfit {
    #[error("it needs {wanted}, which this host does not offer; {}", .offer.advice_on(&.wanted.name))]
    NotOffered { wanted: Feature, offer: Offer },
    #[error("it needs {wanted}{}, and this host offers {offered}; ask for less, or raise `features`", .group.as_ref().map_or(String::new(), |group| format!(" inside its group `{group}`")))]
    TooMuch { wanted: String, group: Option<String>, offered: String },
    #[error(
        "it needs {wanted}, and the limit of {whose} is {most}; ask for less, or have root raise that limit"
    )]
    OverLimit { wanted: String, whose: String, most: String },
}

impl Offer {
    /// Compares the base, and the base with each group, with the totals.
    pub fn check(&self, needs: &Needs) -> Result<(), Misfit> {
        for wanted in needs.features() {
            if !self.names(&wanted.name) {
                return Err(Misfit::NotOffered { wanted, offer: self.clone() });
            }
            let Feature { group, name, amount } = wanted;
            let Some((offered, amount)) = self.amount(&name).zip(amount) else { continue };
            let total =
                amount.saturating_add(group.as_ref().and(needs.base.amount(&name)).unwrap_or(0));
            if total > offered {
                let word = |amount: u64| format!("{name}:{}", spell_amount(&name, amount));
                return Err(Misfit::TooMuch { wanted: word(total), offered: word(offered), group });
            }
        }
        Ok(())
    }

    pub(crate) fn advice_on(&self, unknown: &str) -> String {
        let names = || self.features().map(|feature| feature.name);
        let distance =
            |name: &String| strsim::osa_distance(&name.to_lowercase(), &unknown.to_lowercase());
        let nearest = names().min_by_key(distance).filter(|it| distance(it) <= unknown.len() / 3);
        match nearest {
            Some(name) => format!("write `{name}` if you meant that, or add it to `features`"),
            None => format!("choose among {}, or add it to `features`", join(names(), ",")),
        }
    }

    /// Every word that a derivation may use here, for a daemon that matches them literally.
    pub fn advertised(&self, groups: &[String]) -> Vec<String> {
        let mut words: Vec<String> = Vec::new();
        for Feature { name, amount: offered, .. } in self.features() {
            words.push(name.clone());
            for amount in advertised_amounts(&name, offered).map(|it| spell_amount(&name, it)) {
                words.extend([format!("{name}:{amount}"), format!("{name}={amount}")]);
            }
        }
        let grouped =
            groups.iter().flat_map(|it| words.iter().map(move |word| format!("{it}.{word}")));
        words.iter().cloned().chain(grouped).collect()
    }
}

fn advertised_amounts(name: &str, offered: Option<u64>) -> impl Iterator<Item = u64> {
    let unit: u64 = if counts_bytes(name) { GIB } else { 1 };
    let most = offered.unwrap_or(MAX_ADVERTISED_WHEN_UNLIMITED * unit);
    let fractions = (1..unit / ADVERTISED_SIZE_STEP).map(|step| step * ADVERTISED_SIZE_STEP);
    let wholes = (1..=MAX_ADVERTISED).map(move |count| count * unit);
    fractions.chain(wholes).take_while(move |amount| *amount <= most)
}

impl fmt::Display for Offer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&join(self.features(), ","))
    }
}

#[cfg(any(test, feature = "testing"))]
impl Offer {
    pub fn of(list: &str) -> Self {
        Needs::of(list).base
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_offer_is_unlimited_and_a_bare_need_is_free() {
        assert_eq!(Offer::of("kvm gpu:1").check(&Needs::of("kvm:99 gpu test.gpu")), Ok(()));
    }

    #[test]
    fn a_misfit_gives_the_numbers() {
        let refusal =
            |needs| Offer::of("mem:512M").check(&Needs::of(needs)).unwrap_err().to_string();
        assert!(refusal("mem:4").starts_with("it needs mem:4, and this host offers mem:512M;"));
        assert!(
            refusal("mem:512M test.mem:512M")
                .starts_with("it needs mem:1 inside its group `test`,")
        );
        assert!(
            refusal("test.gpu").starts_with("it needs test.gpu, which this host does not offer")
        );
    }

    #[test]
    fn advertising_stops_at_the_offer() {
        let words = Offer::of("mem:2 gpu:2").advertised(&["test".to_owned()]);
        let has = |word: &str| words.iter().any(|known| known == word);
        for word in
            ["mem", "mem:64M", "mem:960M", "mem:1", "mem=2", "gpu:2", "test.gpu", "test.gpu:1"]
        {
            assert!(has(word), "{word}");
        }
        for word in ["mem:3", "mem:1024M", "gpu:3", "gpu:0", "test.mem:3"] {
            assert!(!has(word), "{word}");
        }
        assert_eq!(Offer::of("mem:100M").advertised(&[]), ["mem", "mem:64M", "mem=64M"]);
        assert_eq!(Offer::of("bandwidth:1000000").advertised(&[]).len(), 1 + 2 * 4096);
    }
}
