//! Amounts: how they are written, and sums of them by name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::word::Flaw;
use super::{DISK, MEM};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Both leave room to add up thousands of amounts, and fit the kernel's signed limits.
const MAX_BYTES: u64 = 1 << 52;
const MAX_COUNT: u64 = 1_000_000_000;

pub fn counts_bytes(name: &str) -> bool {
    name == MEM || is_disk(name)
}

/// In the ledger, a file system that `disk` does not stand for goes by its mount point.
pub fn is_mount_point(name: &str) -> bool {
    name.starts_with('/')
}

pub fn is_disk(name: &str) -> bool {
    name == DISK || is_mount_point(name)
}

/// Reads what follows the colon. Sizes come back in bytes.
pub fn parse_amount(name: &str, text: &str) -> Result<u64, Flaw> {
    let malformed = if counts_bytes(name) { Flaw::NotASize } else { Flaw::NotANumber };
    let (digits, suffix) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let scale: u64 = match (counts_bytes(name), suffix.to_ascii_lowercase().as_str()) {
        _ if text.is_empty() => return Err(Flaw::NoAmount),
        _ if digits.is_empty() => return Err(malformed),
        (false, "") => 1,
        (true, "k" | "kb" | "kib") => 1 << 10,
        (true, "m" | "mb" | "mib") => MIB,
        (true, "" | "g" | "gb" | "gib") => GIB,
        (true, "t" | "tb" | "tib") => 1 << 40,
        _ => return Err(malformed),
    };
    let most = if counts_bytes(name) { MAX_BYTES } else { MAX_COUNT };
    match digits.parse::<u64>().ok().and_then(|number| number.checked_mul(scale)) {
        Some(0) => Err(Flaw::Zero),
        Some(amount) if amount <= most => Ok(amount),
        _ => Err(Flaw::TooLarge { most: spell_amount(name, most) }),
    }
}

/// The shortest spelling that `parse_amount` reads back. Sizes round down to a KiB.
pub fn spell_amount(name: &str, amount: u64) -> String {
    match amount {
        _ if !counts_bytes(name) => amount.to_string(),
        _ if amount % GIB == 0 => (amount / GIB).to_string(),
        _ if amount % MIB == 0 => format!("{}M", amount / MIB),
        _ => format!("{}K", amount >> 10),
    }
}

/// For measured sizes, of which nobody wants to read more than whole MiB.
pub fn spell_rounded(name: &str, amount: u64) -> String {
    spell_amount(name, if counts_bytes(name) { amount - amount % MIB } else { amount })
}

/// Amounts by name. A name that is absent counts as zero, and arithmetic saturates.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Amounts(BTreeMap<String, u64>);

impl Amounts {
    pub fn get(&self, name: &str) -> u64 {
        self.stated(name).unwrap_or(0)
    }

    /// Tells a zero from a name that is absent.
    pub fn stated(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied()
    }

    pub fn set(&mut self, name: &str, amount: u64) {
        match self.0.get_mut(name) {
            Some(known) => *known = amount,
            None => drop(self.0.insert(name.to_owned(), amount)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    pub fn add(&mut self, other: &Amounts) {
        for (name, amount) in other.iter() {
            self.set(name, self.get(name).saturating_add(amount));
        }
    }

    /// Adds no names, so what is unlimited in `self` stays so.
    pub fn subtract(&mut self, other: &Amounts) {
        for (name, amount) in other.iter() {
            if let Some(known) = self.0.get_mut(name) {
                *known = known.saturating_sub(amount);
            }
        }
    }

    /// The names of which there is more here than in `limits`. What `limits` omits is unlimited.
    pub fn exceeding<'a>(&'a self, limits: &'a Amounts) -> impl Iterator<Item = &'a str> {
        let exceeds = |name, amount| limits.stated(name).is_some_and(|limit| amount > limit);
        self.iter().filter_map(move |(name, amount)| exceeds(name, amount).then_some(name))
    }

    pub fn fits_in(&self, limits: &Amounts) -> bool {
        self.exceeding(limits).next().is_none()
    }

    pub fn clamp_to(&mut self, limits: &Amounts) {
        for (name, amount) in &mut self.0 {
            *amount = limits.stated(name).map_or(*amount, |limit| limit.min(*amount));
        }
    }

    pub fn raise_to(&mut self, other: &Amounts) {
        other.iter().for_each(|(name, amount)| self.set(name, self.get(name).max(amount)));
    }

    pub fn only(mut self, is_kept: impl Fn(&str) -> bool) -> Self {
        self.0.retain(|name, _| is_kept(name));
        self
    }

    /// Without the mount points, which are the ledger's own and are not shown to clients.
    pub fn of_features(self) -> Self {
        self.only(|name| !is_mount_point(name))
    }

    pub fn words(&self) -> impl Iterator<Item = String> {
        self.iter().map(|(name, amount)| format!("{name}:{}", spell_amount(name, amount)))
    }
}

impl<Name: Into<String>> FromIterator<(Name, u64)> for Amounts {
    fn from_iter<I: IntoIterator<Item = (Name, u64)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, amount)| (name.into(), amount)).collect())
    }
}
