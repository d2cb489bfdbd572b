//! The bare words with which packages in nixpkgs ask for a GPU.

use super::{Device, Inventory, Unit};
use crate::config::Vendor;
use crate::feature::{Feature, Needs};

const WORDS: [(&str, Option<Vendor>); 4] = [
    ("cuda", Some(Vendor::Nvidia)),
    ("nvidia-gpu", Some(Vendor::Nvidia)),
    ("opengl", None),
    ("gpu", None),
];

pub(crate) fn asks_for_card(name: &str) -> bool {
    WORDS.iter().any(|(word, _)| *word == name)
}

impl Inventory {
    /// Adds a card for each such word, unless `needs` counts that device's units itself.
    pub(crate) fn with_cards(&self, needs: Needs) -> Needs {
        let asked = WORDS.into_iter().filter(|(word, _)| needs.base.names(word));
        let cards = asked.filter_map(|(word, vendor)| self.card_for(word, vendor));
        let cards = cards.filter(|card| needs.peak().get(&card.name) == 0);
        needs.features().chain(cards).collect()
    }

    /// The words for which this host has a card.
    pub fn words_for_cards(&self) -> impl Iterator<Item = &'static str> {
        WORDS.into_iter().filter_map(|(word, vendor)| self.card_for(word, vendor).map(|_| word))
    }

    fn card_for(&self, word: &str, vendor: Option<Vendor>) -> Option<Feature> {
        let one_of = |name: &str, amount: usize| {
            Some(Feature { group: None, name: name.to_owned(), amount: Some(amount as u64) })
        };
        if let Some(device) = self.devices.get(word) {
            return one_of(word, 1).filter(|_| !device.units().is_empty());
        }
        let suits = |name: &str, unit: &Unit| match vendor {
            Some(vendor) => unit.gpu.as_ref().is_some_and(|gpu| gpu.vendor == vendor),
            None => unit.gpu.is_some() || name == "gpu",
        };
        // Any units may be handed out, so it takes one more than there are of other vendors.
        let count = |(name, device): (&String, &Device)| {
            let others = device.units().iter().filter(|unit| !suits(name, unit)).count();
            one_of(name, others + 1).filter(|_| others < device.units().len())
        };
        self.devices.iter().filter_map(count).min_by_key(|card| card.amount)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Gpu;
    use Vendor::{Amd, Intel, Nvidia};

    fn needs_on(devices: &[(&str, &[Vendor])], declared: &str) -> String {
        let unit = |vendor: &Vendor| Unit {
            key: String::new(),
            nodes: Vec::new(),
            gpu: Some(Gpu { vendor: *vendor, nodes: Vec::new(), uuid: None }),
        };
        let device = |(name, vendors): &(&str, &[Vendor])| {
            let units = Some(vendors.iter().map(unit).collect());
            (name.to_string(), Device { units, ..Device::default() })
        };
        let inventory = Inventory { devices: devices.iter().map(device).collect() };
        inventory.with_cards(Needs::of(declared)).to_string()
    }

    #[test]
    fn each_word_gets_a_card_that_can_serve_it() {
        let two = [("gpu", &[Nvidia, Nvidia][..])];
        assert_eq!(needs_on(&two, "gpu"), "gpu:1");
        assert_eq!(needs_on(&two, "cuda opengl nvidia-gpu"), "cuda,gpu:1,nvidia-gpu,opengl");
        assert_eq!(needs_on(&two, "cuda gpu:2"), "cuda,gpu:2");
        assert_eq!(needs_on(&two, "gpu test.gpu:1"), "gpu,test.gpu:1");
        assert_eq!(needs_on(&[("gpu", &[Amd])], "cuda"), "cuda");
        assert_eq!(needs_on(&[("gpu", &[Intel, Nvidia])], "cuda"), "cuda,gpu:2");
        assert_eq!(needs_on(&[("a", &[Intel]), ("b", &[Nvidia])], "cuda"), "b:1,cuda");
    }

    #[test]
    fn such_a_build_waits_while_the_agent_is_away() {
        let text = b"[devices.card]\ndiscover = true";
        let config = crate::config::Config::parse("c".as_ref(), text).unwrap();
        let missing = |needs| crate::absence::missing_device(&Needs::of(needs), &config, |_| false);
        assert_eq!([missing("cuda"), missing("big-parallel")], [Some("cuda".into()), None]);
    }
}
