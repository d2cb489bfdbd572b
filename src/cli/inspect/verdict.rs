//! The verdict on a time of observing, in the words that `history` and `report` share.

use std::cmp::Reverse;
use std::fmt;

use governor::history::{Entry, Episode, Findings};
use governor::text::{at_most, briefly, counted, join, size};

use super::history::moment;

const MOST_LISTED: usize = 5;
const MOST_NAMED: usize = 3;

/// A sentence, and the lines that bear it out.
pub struct Point(pub String, pub Vec<String>);

/// The first is its heading. There is none for a host that has not observed.
pub fn verdict(entries: &[Entry], is_observing: bool) -> Vec<Point> {
    let Some(findings) = Findings::of(entries) else {
        let none = "There is no verdict yet, since no observed build has finished in this time.";
        return Vec::from_iter(is_observing.then(|| Point(none.to_owned(), Vec::new())));
    };
    let (builds, from, to) = (
        counted(findings.builds, "observed build"),
        moment(findings.from_ms),
        moment(findings.to_ms),
    );
    let cores =
        |it: &Episode<'_>| format!("{} on {}", it.used, counted(it.offered as usize, "core"));
    let memory = |it: &Episode<'_>| {
        let others = if it.used < it.offered / 2 { ", beside other programs" } else { "" };
        format!("builds had {} of {}{others}", size(it.used), size(it.offered))
    };
    let mut points = vec![
        Point(format!("Verdict on {builds}, from {from} to {to} UTC"), Vec::new()),
        shortages(["The host was", "short of memory"], &findings.short_of_memory, memory, size),
        shortages(
            ["There were", "more compilers than cores"],
            &findings.short_of_cores,
            cores,
            |it| it.to_string(),
        ),
        kills(&findings.killed),
    ];
    points.extend(caps(&findings.past_their_caps));
    points.extend(is_observing.then(|| advice(&findings)));
    points
}

fn shortages(
    [subject, state]: [&str; 2],
    episodes: &[Episode<'_>],
    extent: impl Fn(&Episode<'_>) -> String,
    spell: impl Fn(u64) -> String,
) -> Point {
    let times = match episodes.len() {
        0 => return Point(format!("{subject} never {state}."), Vec::new()),
        1 => "once".to_owned(),
        count => format!("{count} times"),
    };
    let lasted = lasting(episodes.iter().map(Episode::length_ms).fold(0, u64::saturating_add));
    let mut longest = Vec::from_iter(episodes);
    longest.sort_by_key(|episode| Reverse(episode.length_ms()));
    longest.truncate(MOST_LISTED);
    longest.sort_by_key(|episode| episode.from_ms);
    let line = |it: &&Episode<'_>| {
        let causes = it.causes.iter().map(|(package, own)| format!("{package} {}", spell(*own)));
        let (start, lasted, causes) = (moment(it.from_ms), lasting(it.length_ms()), a_few(causes));
        format!("{start}, for {lasted}: {} ({causes})", extent(it))
    };
    let mut lines = Vec::from_iter(longest.iter().map(line));
    if episodes.len() > MOST_LISTED {
        let usual = a_few(Episode::usual_causes(episodes).into_iter().map(str::to_owned));
        lines.push(format!("Those were the longest. Over all, the causes were {usual}."));
    }
    Point(format!("{subject} {state} {times}, for {lasted}."), lines)
}

fn kills(killed: &[&Entry]) -> Point {
    let who = match killed.len() {
        0 => "No build was".to_owned(),
        1 => "1 build was".to_owned(),
        count => format!("{count} builds were"),
    };
    let line = |it: &&Entry| {
        format!("{}: {} at {}", moment(it.ended_ms), it.name, size(it.sample.peak_bytes))
    };
    Point(format!("{who} killed for want of memory."), listed(killed.iter().rev().map(line)))
}

fn caps(passed: &[&Entry]) -> Option<Point> {
    let line = |it: &&Entry| {
        let [peak, cap] = [it.sample.peak_bytes, it.granted_bytes].map(size);
        format!("{} used {peak}, and its mem is {cap}", it.name)
    };
    let packages = counted(passed.len(), "package");
    let sentence = format!("{packages} used more than the declared mem, which will be a cap.");
    (!passed.is_empty()).then(|| Point(sentence, listed(passed.iter().map(line))))
}

fn advice(findings: &Findings<'_>) -> Point {
    let raise =
        "Raise the mem that is too low. For the amounts, run: buildgovernor history --rules";
    let govern = match findings.was_ever_short() {
        true => {
            "Take observe_only out of the configuration. Builds and compilers will then wait until they fit."
        }
        false => {
            "Governing would have changed little. Observe a heavier batch, or take observe_only out of the configuration to be ready for one."
        }
    };
    let steps = (!findings.past_their_caps.is_empty()).then_some(raise).into_iter().chain([govern]);
    Point("What to do next:".to_owned(), steps.map(str::to_owned).collect())
}

fn lasting(milliseconds: u64) -> String {
    if milliseconds < 1000 { "a moment".to_owned() } else { briefly(milliseconds) }
}

fn a_few(names: impl ExactSizeIterator<Item = String>) -> String {
    join(at_most(MOST_NAMED, names), ", ")
}

fn listed(lines: impl ExactSizeIterator<Item = String>) -> Vec<String> {
    at_most(MOST_LISTED, lines)
}

impl fmt::Display for Point {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.0)?;
        self.1.iter().try_for_each(|line| write!(out, "\n  {line}"))
    }
}

#[cfg(test)]
mod tests {
    use governor::feature::{GIB, MIB};
    use governor::history::{Outcome, Sample, Shortages, Spell, package_of};

    use super::*;

    fn observed(name: &str, memory: &[Spell], cores: &[Spell]) -> Entry {
        Entry {
            name: name.into(),
            package: package_of(name),
            ended_ms: 600_000,
            offered_bytes: 4 * GIB,
            offered_cores: 2,
            sample: Sample { duration_ms: 600_000, peak_bytes: 3 * GIB, ..Sample::default() },
            observed: Some(Shortages { memory: memory.into(), cores: cores.into() }),
            ..Entry::default()
        }
    }

    #[test]
    fn it_says_when_and_who_and_what_to_do() {
        let spell = |total, own| [Spell { from_ms: 60_000, to_ms: 90_000, total, own }];
        let mut llvm = observed("llvm-19", &spell(5 * GIB, 3 * GIB), &spell(9, 8));
        llvm.sample.outcome = Outcome::OutOfMemory;
        let mut gcc = observed("gcc-14", &spell(5 * GIB, 2 * GIB), &spell(9, 1));
        (gcc.was_declared, gcc.granted_bytes) = (true, 512 * MIB);
        let entries = [llvm, gcc];
        let expected = "\
Verdict on 2 observed builds, from 1970-01-01 00:00:00 to 1970-01-01 00:10:00 UTC
The host was short of memory once, for 30s.
  1970-01-01 00:01:00, for 30s: builds had 5G of 4G (llvm 3G, gcc 2G)
There were more compilers than cores once, for 30s.
  1970-01-01 00:01:00, for 30s: 9 on 2 cores (llvm 8)
1 build was killed for want of memory.
  1970-01-01 00:10:00: llvm-19 at 3G
1 package used more than the declared mem, which will be a cap.
  gcc-14 used 3G, and its mem is 512M";
        assert_eq!(join(verdict(&entries, false), "\n"), expected);
        let advice = verdict(&entries, true).pop().unwrap().1;
        assert!(advice[0].starts_with("Raise") && advice[1].starts_with("Take observe_only out"));
    }

    #[test]
    fn it_stays_short_however_much_went_wrong() {
        let entry = |number: u64| {
            let (from_ms, to_ms) = (number * 60_000, number * 60_100);
            let spell = [Spell { from_ms, to_ms, total: 9, own: 9 }];
            observed(&format!("p{number}x-1"), &spell, &spell)
        };
        let text = join(verdict(&Vec::from_iter((0..300).map(entry)), true), "\n");
        assert!(
            text.lines().count() < 20 && text.contains("p299x, p298x, p297x, and 297 more"),
            "{text}"
        );
    }
}
