//! Wording, and making untrusted text safe to show.

use std::time::Duration;

use crate::feature::{CPU, DISK, MEM, counts_bytes, is_disk};

const MAX_LABEL_CHARS: usize = 200;

/// Whether it could move a cursor, start a line or reorder one.
pub fn steers_display(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Bounds the length, and replaces whatever steers a display.
pub fn label(untrusted: &str) -> String {
    let characters = untrusted.chars().take(MAX_LABEL_CHARS);
    characters.map(|c| if steers_display(c) { '?' } else { c }).collect()
}

/// Takes as long wherever the first difference is.
pub fn is_same_secret(own: &str, offered: &str) -> bool {
    let pairs = own.bytes().zip(offered.bytes());
    own.len() == offered.len() && pairs.fold(0, |sum, (own, offered)| sum | (own ^ offered)) == 0
}

pub fn ordinal(number: usize) -> String {
    let suffix = match (number % 10, number % 100) {
        (_, 11..=13) => "th",
        (1, _) => "st",
        (2, _) => "nd",
        (3, _) => "rd",
        _ => "th",
    };
    format!("{number}{suffix}")
}

pub fn whole_seconds(duration: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(duration.as_secs()))
}

/// For a guess, which should not change with every second.
pub fn roughly(duration: Duration) -> String {
    match duration.as_secs() {
        0..50 => "under a minute".to_owned(),
        seconds @ 50..5970 => format!("about {} min", (seconds + 30) / 60),
        seconds @ 5970..36_000 => format!("about {} h", (seconds as f64 / 1800.0).round() / 2.0),
        seconds => format!("about {} h", seconds.saturating_add(1800) / 3600),
    }
}

/// In two units at most.
pub fn briefly(milliseconds: u64) -> String {
    match milliseconds / 1000 {
        0..10 => format!("{:.1}s", milliseconds as f64 / 1000.0),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// A measured size, always with its unit.
pub fn size(bytes: u64) -> String {
    match bytes >> 20 {
        mebibytes @ 0..1024 => format!("{mebibytes}M"),
        mebibytes => format!("{}G", (mebibytes as f64 / 102.4).round() / 10.0),
    }
}

/// An amount of a feature, for a sentence.
pub fn with_unit(name: &str, amount: u64) -> String {
    if counts_bytes(name) { size(amount) } else { amount.to_string() }
}

/// What people call a feature.
pub fn plain_name(name: &str) -> &str {
    match name {
        MEM => "memory",
        CPU => "cores",
        _ if is_disk(name) => DISK,
        _ => name,
    }
}

pub fn unknown_group(untrusted: &str) -> String {
    let name = label(untrusted);
    format!("there is no group `{name}` in this build's needs; ask for one, as in {name}.gpu:1")
}

pub fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

pub fn join<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<String>>().join(separator)
}

/// The first items, and then how many are left out.
pub fn at_most(most: usize, items: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    let rest = (items.len() > most).then(|| format!("and {} more", items.len() - most));
    items.take(most).chain(rest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_steer_a_terminal() {
        assert_eq!(label("a\x1b[2Jb\n@nix\u{202e}\u{9b}é"), "a?[2Jb?@nix??é");
        assert_eq!(label(&"x".repeat(5000)).len(), MAX_LABEL_CHARS);
    }

    #[test]
    fn ordinals() {
        let spelled = [1, 2, 3, 4, 11, 12, 21, 113].map(ordinal);
        assert_eq!(spelled, ["1st", "2nd", "3rd", "4th", "11th", "12th", "21st", "113th"]);
    }
}
