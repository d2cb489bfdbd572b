//! `history`: what finished builds used, and the rules that follow from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use governor::feature::{GIB, MEM, MIB, spell_amount};
use governor::history::{
    Entry, Key, Outcome, Role, Sample, add_sample, estimate_memory, had_all, pattern_for,
};
use governor::text::{briefly, join, size};
use wildmatch::WildMatch;

use super::exchange;
use super::status::table;
use crate::cli::{arguments, locate};
use crate::format::history::Page;
use crate::host;

/// No rule is suggested for a build under this fraction of the offer, since its estimate will do.
const SHARE_WORTH_A_RULE: u64 = 8;
const OTHERS_NAMED: usize = 3;
const BUILD_COLUMNS: [&str; 10] =
    ["ENDED", "NAME", "FROM", "OUTCOME", "PEAK", "GRANTED", "CPU", "CORES", "TOOK", "WAITED"];
const PACKAGE_COLUMNS: [&str; 10] =
    ["PACKAGE", "FROM", "BUILDS", "KILLED", "RESTARTED", "PEAK", "CPU", "TOOK", "WAITED", "LAST"];

/// Its builds, oldest first. There is at least one.
struct Package<'a> {
    key: Key,
    builds: Vec<&'a Entry>,
    last: &'a Entry,
}

pub async fn finished_within(time: Option<Duration>) -> Result<Vec<Entry>> {
    let milliseconds = u64::try_from(time.unwrap_or(Duration::MAX).as_millis()).unwrap_or(u64::MAX);
    locate::connect().await?.history(host::unix_milliseconds().saturating_sub(milliseconds)).await
}

pub fn timestamp(unix_ms: u64) -> String {
    // The year 9999, past which it cannot be written.
    let time = UNIX_EPOCH + Duration::from_secs((unix_ms / 1000).min(253_402_300_799));
    humantime::format_rfc3339_seconds(time).to_string()
}

pub async fn history(arguments: &arguments::History) -> Result<()> {
    if arguments.export {
        return exchange::export().await;
    } else if let Some(path) = &arguments.import {
        return exchange::import(path).await;
    }
    let all = finished_within(arguments.since).await?;
    let wanted = arguments.name.as_deref().unwrap_or_default();
    let pattern = WildMatch::new(wanted);
    let is_wanted = |entry: &&Entry| entry.name.contains(wanted) || pattern.matches(&entry.name);
    let chosen: Vec<&Entry> = all.iter().filter(is_wanted).collect();
    if arguments.json {
        let page = Page::of(chosen.into_iter().cloned().collect());
        print_line!("{}", serde_json::to_string_pretty(&page)?);
        return Ok(());
    }
    // A rule is fitted to this host's offer.
    let own = Vec::from_iter(chosen.iter().copied().filter(|it| it.learned_from.is_empty()));
    let rules = suggest_rules(&packages(&own, |entry| entry.variant), &all);
    let listing = match &arguments.name {
        _ if arguments.rules => String::new(),
        _ if chosen.is_empty() => "no such build has finished yet".to_owned(),
        Some(_) => table(BUILD_COLUMNS, chosen.iter().copied().map(build_row)),
        None => table(PACKAGE_COLUMNS, packages(&chosen, |_| 0).iter().map(Package::row)),
    };
    print_line!("{}", join([listing, rules].iter().filter(|section| !section.is_empty()), "\n\n"));
    Ok(())
}

/// Largest first. A command that was run with no name is listed under its program's.
fn packages<'a>(entries: &[&'a Entry], variant_of: fn(&Entry) -> u32) -> Vec<Package<'a>> {
    let mut builds: BTreeMap<Key, Vec<&Entry>> = BTreeMap::new();
    for entry in entries {
        let unnamed = || Key::new(&entry.source, entry.user, &format!("({})", entry.name));
        let key = Key { variant: variant_of(entry), ..entry.key().unwrap_or_else(unnamed) };
        builds.entry(key).or_default().push(entry);
    }
    let package =
        |(key, builds): (Key, Vec<&'a Entry>)| Some(Package { key, last: builds.last()?, builds });
    let mut packages: Vec<Package<'a>> = builds.into_iter().filter_map(package).collect();
    packages.sort_by_key(|package| std::cmp::Reverse(package.peak_bytes()));
    packages
}

fn build_row(entry: &Entry) -> [String; 10] {
    let sample = &entry.sample;
    [
        timestamp(entry.ended_ms),
        entry.name.clone(),
        match entry.learned_from.as_str() {
            "" => entry.source.clone(),
            elsewhere => format!("{} ({elsewhere})", entry.source),
        },
        sample.outcome.name().to_owned(),
        size(sample.peak_bytes),
        format!("{}{}", if entry.was_declared { "" } else { "~" }, size(entry.granted_bytes)),
        briefly(sample.cpu_ms),
        sample.cores.to_string(),
        briefly(sample.duration_ms),
        briefly(entry.wait_ms.saturating_add(sample.frozen_ms)),
    ]
}

impl Package<'_> {
    fn peak_bytes(&self) -> u64 {
        self.builds.iter().map(|entry| entry.sample.peak_bytes).max().unwrap_or(0)
    }

    fn row(&self) -> [String; 10] {
        let [killed, restarted] = [Outcome::OutOfMemory, Outcome::Restarted].map(|outcome| {
            self.builds.iter().filter(|it| it.sample.outcome == outcome).count().to_string()
        });
        let [_, _, source, outcome, _, _, cpu, _, took, waited] = build_row(self.last);
        let builds = self.builds.len().to_string();
        let (package, peak) = (self.key.package.clone(), size(self.peak_bytes()));
        [package, source, builds, killed, restarted, peak, cpu, took, waited, outcome]
    }

    /// A rule is a cap, so it has a quarter more than the estimate.
    fn suggested_needs(&self) -> Option<Vec<String>> {
        let telling = self.builds.iter().map(|entry| entry.sample).filter(Sample::is_telling);
        let mut samples: Vec<Sample> = Vec::new();
        telling.for_each(|sample| add_sample(&mut samples, sample));
        let last_success = samples.iter().find(|sample| sample.is_complete());
        let (offered, cores) = (self.last.offered_bytes, last_success.or(samples.first())?.cores);
        let estimate = estimate_memory(&samples, cores)?;
        let was_killed = samples.iter().any(|sample| sample.outcome == Outcome::OutOfMemory);
        let cap = estimate.saturating_add(estimate / 4).min(offered);
        let cap = cap.next_multiple_of(if cap > 4 * GIB { GIB } else { 64 * MIB }).min(offered);
        let mut unfinished = samples.iter().take_while(|sample| !sample.is_complete());
        let is_too_large =
            unfinished.any(|it| it.ran_out_of_memory() && had_all(it.peak_bytes, offered));
        let is_sized_already = self.last.was_declared && !self.last.sample.ran_out_of_memory();
        if is_too_large
            || is_sized_already
            || last_success.is_some_and(|sample| cap < sample.peak_bytes)
        {
            return None;
        }
        // A rule that declares mem also ends the lowering of its cores.
        let narrowed = (cores < self.last.offered_cores).then(|| format!("cpu:{cores}"));
        let needs = [format!("{MEM}:{}", spell_amount(MEM, cap))].into_iter().chain(narrowed);
        (!self.last.package.is_empty() && (was_killed || estimate >= offered / SHARE_WORTH_A_RULE))
            .then(|| needs.collect())
    }
}

fn suggest_rules(packages: &[Package<'_>], all: &[Entry]) -> String {
    let names: BTreeSet<(&str, &str)> =
        all.iter().map(|entry| (entry.name.as_str(), entry.package.as_str())).collect();
    let mut rules: Vec<(String, String)> = Vec::new();
    for package in packages {
        let Some(needs) = package.suggested_needs() else { continue };
        let pattern = pattern_for(&package.last.name);
        let matcher = WildMatch::new(&pattern);
        let is_sized = |name: &str, package: &str| {
            let role = Role::of_package(package).or_by_name(name);
            matcher.matches(name) && role.is_meant_by(&matcher, name)
        };
        // The largest variant comes first, and its rule holds the others.
        let is_known = rules.iter().any(|(known, _)| *known == pattern);
        if is_known || !is_sized(&package.last.name, &package.key.package) {
            continue;
        }
        let others = names.iter().filter(|it| it.1 != package.key.package && is_sized(it.0, it.1));
        let others = join(others.map(|(name, _)| name).take(OTHERS_NAMED), ", ");
        let caution = if others.is_empty() { "" } else { "; it also matches " };
        let (name, needs) = (toml::Value::from(pattern.as_str()), toml::Value::from(needs));
        let peak = size(package.peak_bytes());
        let text =
            format!("[[rule]] # peak {peak}{caution}{others}\nname = {name}\nneeds = {needs}");
        rules.push((pattern, text));
    }
    if rules.is_empty() {
        return String::new();
    }
    // The first rule that matches wins, so the narrower patterns go first.
    rules.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.len()));
    let heading = "# Suggested rules. Each guarantees its amounts, and caps the build at them.";
    join([heading].into_iter().chain(rules.iter().map(|(_, text)| text.as_str())), "\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use governor::history::package_of;

    #[test]
    fn large_and_killed_packages_get_rules_that_are_valid_toml() {
        let entry = |name: &str, peak_bytes, outcome| Entry {
            name: name.into(),
            package: package_of(name),
            offered_bytes: 32 * GIB,
            offered_cores: 8,
            sample: Sample { peak_bytes, cores: 8, outcome, ..Sample::default() },
            ..Entry::default()
        };
        let all = [
            entry("hello-2.12", 100 * MIB, Outcome::Succeeded),
            entry("llvm-19.1", 10 * GIB, Outcome::Succeeded),
            Entry { was_declared: true, ..entry("ruled-1", 10 * GIB, Outcome::Succeeded) },
            entry("too-large-1", 32 * GIB, Outcome::OutOfMemory),
            entry("llvm-src-19.1", MIB, Outcome::Succeeded),
            entry("llvm-19.1.tar.xz", MIB, Outcome::Succeeded),
            Entry { variant: 1, ..entry("llvm-19.1", 5 * GIB, Outcome::Succeeded) },
            Entry { package: "big (graft)".into(), ..entry("big-1", 9 * GIB, Outcome::Succeeded) },
            entry("\"'*]-1", 100 * MIB, Outcome::OutOfMemory),
        ];
        let text = suggest_rules(&packages(&all.each_ref(), |entry| entry.variant), &all);
        let expected = r#"rule = [{name = "llvm-*", needs = ["mem:15"]}, {name = "\"'?]-*", needs = ["mem:256M"]}]"#;
        assert_eq!(text.parse::<toml::Table>().unwrap(), expected.parse().unwrap());
        assert!(text.contains("it also matches llvm-src-19.1\n"), "{text}");
    }
}
