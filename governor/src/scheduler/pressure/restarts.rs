//! Which build gives all of its memory back, and begins again, when the pool runs out.
//!
//! It is the one that loses the least work. The one that would lose the most goes on, unless builds
//! that cannot be restarted have the memory that it needs.

use super::track::Member;
use super::{Recourse, Restart};

/// However fast builds grow, none is restarted while this part of the pool is left.
const WIDEST_MARGIN: u64 = 8;
/// A build under this part of the pool frees too little to be the first choice.
const SMALL_PART: u64 = 64;

/// Past its tripwire the kernel slows a pool's builds down, which leaves time to act before it kills.
pub fn tripwire(pool_bytes: u64) -> u64 {
    pool_bytes - pool_bytes / 32
}

/// The pool, during one look.
pub(super) struct Shortage<'a> {
    pub members: &'a [Member],
    pub bytes: u64,
    pub room: u64,
    /// What declared builds will return to the pool.
    pub guaranteed: u64,
    /// While the kernel makes room by swapping, only the tripwire counts.
    pub can_swap: bool,
}

impl Shortage<'_> {
    /// Those that would be restarted before any other is frozen or killed, first choice first.
    pub fn yielding(&self) -> Vec<&Member> {
        let mut willing: Vec<&Member> = self.with(&[Recourse::Restart, Recourse::LastRestart]);
        willing.sort_by_key(|it| (it.usage.recourse == Recourse::LastRestart, it.work));
        let kept = willing.pop();
        willing.sort_by_key(|it| self.is_small(it));
        let mut others = self.with(&[Recourse::Freeze, Recourse::None]);
        others.extend(self.returning().into_iter().filter(|_| self.is_too_late()));
        let theirs = self.guaranteed + others.iter().map(|it| it.size).sum::<u64>();
        let is_in_company = theirs > self.bytes / 32;
        willing.extend(kept.filter(|it| it.usage.recourse == Recourse::Restart && is_in_company));
        willing
    }

    /// Whether there is anything to do at the tripwire.
    pub fn has_remedy(&self) -> bool {
        !(self.yielding().is_empty() && self.returning().is_empty()) || self.too_wide().is_some()
    }

    pub fn restart(&self) -> Option<Restart> {
        let last_room = self.last_room();
        let returning = self.returning().into_iter().filter(|_| !self.is_too_late());
        let room = self.room + returning.map(|it| it.usage.resident).sum::<u64>();
        let growth: u64 = self.members.iter().map(|it| it.growth).sum();
        // Just short of the tripwire there is no room for program text, and builds only thrash.
        let is_out = room < last_room / 2 + if self.can_swap { 0 } else { last_room };
        let is_closing = !self.can_swap && room < growth.min(self.bytes / WIDEST_MARGIN);
        // One that was given the whole pool may need it.
        let is_early_choice = |it: &Member| !self.is_small(it) && it.estimate < self.bytes / 8 * 7;
        match self.yielding().first() {
            Some(first) if is_out || (is_closing && is_early_choice(first)) => {
                Some(Restart::Later(first.id))
            }
            None if is_out => self.too_wide().map(|it| Restart::Narrower(it.id)),
            _ => None,
        }
    }

    pub fn returning(&self) -> Vec<&Member> {
        self.with(&[Recourse::Restarting])
    }

    fn last_room(&self) -> u64 {
        self.bytes - tripwire(self.bytes)
    }

    /// Whether memory that is still on its way back can no longer be counted on.
    fn is_too_late(&self) -> bool {
        self.room <= self.last_room() / 4
    }

    fn too_wide(&self) -> Option<&Member> {
        self.members.iter().find(|it| it.usage.can_narrow && it.size > self.bytes / 2)
    }

    fn with(&self, recourses: &[Recourse]) -> Vec<&Member> {
        self.members.iter().filter(|it| recourses.contains(&it.usage.recourse)).collect()
    }

    fn is_small(&self, member: &Member) -> bool {
        member.size < self.bytes / SMALL_PART
    }
}
