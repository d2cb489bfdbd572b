//! What a time of observing has shown: when the host had too little, who took it, and who was lost.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::shortage::LONGEST_LULL_MS;
use super::{Entry, Shortages, Spell};

/// For a moment, even a make that keeps to the cores has an assembler beside its compilers.
const LEAST_CROWDING_MS: u64 = 2000;
/// A package with less than this part of what the largest had was only there at the time.
const PART_TO_BLAME: u64 = 4;

#[derive(Debug)]
pub struct Findings<'a> {
    pub builds: usize,
    pub from_ms: u64,
    pub to_ms: u64,
    /// Each is in the order of time.
    pub short_of_memory: Vec<Episode<'a>>,
    pub short_of_cores: Vec<Episode<'a>>,
    pub killed: Vec<&'a Entry>,
    /// The last build of each package, if it used more than the `mem` that would have been its cap.
    pub past_their_caps: Vec<&'a Entry>,
}

/// One shortage, as all the builds of that time saw it.
#[derive(Debug, PartialEq)]
pub struct Episode<'a> {
    pub from_ms: u64,
    pub to_ms: u64,
    pub used: u64,
    pub offered: u64,
    /// Packages, each with the most that one build of it had. The largest is first.
    pub causes: Vec<(&'a str, u64)>,
}

impl<'a> Findings<'a> {
    /// Nothing, unless some of `entries` were observed on this host. They are oldest first.
    pub fn of(entries: &'a [Entry]) -> Option<Self> {
        let is_observed = |it: &&Entry| it.observed.is_some() && it.learned_from.is_empty();
        let observed: Vec<&Entry> = entries.iter().filter(is_observed).collect();
        let mut short_of_cores = episodes(&observed, |it| &it.cores, |it| it.offered_cores);
        short_of_cores.retain(|episode| episode.length_ms() >= LEAST_CROWDING_MS);
        let last: BTreeMap<&str, &Entry> = observed.iter().map(|it| (it.known_as(), *it)).collect();
        Some(Self {
            builds: observed.len(),
            from_ms: observed.iter().map(|entry| entry.started_ms()).min()?,
            to_ms: observed.iter().map(|entry| entry.ended_ms).max()?,
            short_of_memory: episodes(&observed, |it| &it.memory, |it| it.offered_bytes),
            short_of_cores,
            killed: observed.iter().copied().filter(|it| it.sample.ran_out_of_memory()).collect(),
            past_their_caps: last.into_values().filter(|it| it.has_passed_its_cap()).collect(),
        })
    }

    pub fn was_ever_short(&self) -> bool {
        self.short_of_memory.len() + self.short_of_cores.len() + self.killed.len() > 0
    }
}

impl<'a> Episode<'a> {
    pub fn length_ms(&self) -> u64 {
        self.to_ms.saturating_sub(self.from_ms)
    }

    /// The causes of them all, with the one that was a cause for longest first.
    pub fn usual_causes(episodes: &[Self]) -> Vec<&'a str> {
        let mut times: BTreeMap<&str, u64> = BTreeMap::new();
        for episode in episodes {
            for (package, _) in &episode.causes {
                let time = times.entry(package).or_default();
                *time = time.saturating_add(episode.length_ms().max(1));
            }
        }
        largest_first(times).into_iter().map(|(package, _)| package).collect()
    }
}

fn episodes<'a>(
    entries: &[&'a Entry],
    kind: fn(&Shortages) -> &Vec<Spell>,
    offer: fn(&Entry) -> u64,
) -> Vec<Episode<'a>> {
    let spells_of =
        |&entry: &&'a Entry| entry.observed.iter().flat_map(kind).map(move |spell| (*spell, entry));
    let mut spells: Vec<(Spell, &Entry)> = entries.iter().flat_map(spells_of).collect();
    spells.sort_by_key(|(spell, _)| spell.from_ms);
    let mut episodes: Vec<Episode<'a>> = Vec::new();
    for (Spell { from_ms, to_ms, total, own }, entry) in spells {
        let (cause, offered) = ((entry.known_as(), own), offer(entry));
        match episodes.last_mut().filter(|it| from_ms.saturating_sub(it.to_ms) <= LONGEST_LULL_MS) {
            Some(last) => {
                (last.to_ms, last.used) = (last.to_ms.max(to_ms), last.used.max(total));
                last.causes.push(cause);
            }
            None => {
                episodes.push(Episode { from_ms, to_ms, used: total, offered, causes: vec![cause] })
            }
        }
    }
    episodes.iter_mut().for_each(|episode| episode.causes = to_blame(&episode.causes));
    episodes
}

fn to_blame<'a>(present: &[(&'a str, u64)]) -> Vec<(&'a str, u64)> {
    let mut most: BTreeMap<&str, u64> = BTreeMap::new();
    for (package, own) in present {
        most.entry(package).and_modify(|most| *most = (*own).max(*most)).or_insert(*own);
    }
    let largest = most.values().copied().max().unwrap_or(0);
    most.retain(|_, own| own.saturating_mul(PART_TO_BLAME) > largest);
    largest_first(most)
}

fn largest_first(amounts: BTreeMap<&str, u64>) -> Vec<(&str, u64)> {
    let mut amounts = Vec::from_iter(amounts);
    amounts.sort_by_key(|(_, amount)| Reverse(*amount));
    amounts
}
