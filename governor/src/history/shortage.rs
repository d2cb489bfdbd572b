//! The times at which the host had too little, while a build was only observed.

/// A shortage that returns within this time has not ended.
pub(super) const LONGEST_LULL_MS: u64 = 3000;
/// Of each kind, for one build. The shortest go first.
const MOST_SPELLS: usize = 12;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shortages {
    /// In bytes.
    pub memory: Vec<Spell>,
    /// In compilers and linkers that wanted a core.
    pub cores: Vec<Spell>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spell {
    /// Since 1970.
    pub from_ms: u64,
    pub to_ms: u64,
    /// The most that all builds had together, and the most that this one had.
    pub total: u64,
    pub own: u64,
}

/// Adds one moment of shortage. A host that is very short takes few samples, so a spell that had
/// lasted until the sample before goes on, however long ago that was.
pub(crate) fn note_shortage(
    spells: &mut Vec<Spell>,
    [before_ms, now_ms]: [u64; 2],
    total: u64,
    own: u64,
) {
    let goes_on = |last: &&mut Spell| {
        last.to_ms == before_ms || now_ms.abs_diff(last.to_ms) <= LONGEST_LULL_MS
    };
    if let Some(last) = spells.last_mut().filter(goes_on) {
        (last.to_ms, last.total, last.own) =
            (last.to_ms.max(now_ms), last.total.max(total), last.own.max(own));
    } else if own > 0 {
        let shortest = (0..spells.len()).min_by_key(|at| spells[*at].to_ms - spells[*at].from_ms);
        if let Some(shortest) = shortest.filter(|_| spells.len() >= MOST_SPELLS) {
            spells.remove(shortest);
        }
        spells.push(Spell { from_ms: now_ms, to_ms: now_ms, total, own });
    }
}
