//! `history`: what finished builds used, and what follows from it.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use governor::history::{Entry, Key, Outcome};
use governor::text::{briefly, join, size};
use wildmatch::WildMatch;

use super::exchange;
use super::suggestions::suggest_rules;
use super::table::table;
use super::verdict::verdict;
use crate::cli::{arguments, locate};
use crate::dbus::Client;
use crate::format::history::Page;
use crate::host;

const BUILD_COLUMNS: [&str; 11] = [
    "ENDED", "NAME", "FROM", "OUTCOME", "PEAK", "GRANTED", "CPU", "CORES", "TOOK", "WAITED",
    "FROZEN",
];
const PACKAGE_COLUMNS: [&str; 10] =
    ["PACKAGE", "FROM", "BUILDS", "KILLED", "RESTARTED", "PEAK", "CPU", "TOOK", "MAX-WAIT", "LAST"];

/// Its builds, oldest first. There is at least one.
pub(super) struct Package<'a> {
    pub key: Key,
    pub builds: Vec<&'a Entry>,
    pub last: &'a Entry,
}

/// One build's figures, as `history` and `report` both spell them.
pub(super) struct Figures {
    pub peak: String,
    pub granted: String,
    pub cpu: String,
    pub cores: String,
    pub took: String,
    pub waited: String,
    pub frozen: String,
}

impl Figures {
    pub fn of(entry: &Entry) -> Self {
        let Entry { sample, granted_bytes, was_declared, .. } = entry;
        let when = |is_so: bool, figure: String| if is_so { figure } else { "-".to_owned() };
        let (has_run, mark) = (entry.has_run(), if *was_declared { "" } else { "~" });
        Self {
            peak: when(has_run, size(sample.peak_bytes)),
            granted: when(*granted_bytes > 0, format!("{mark}{}", size(*granted_bytes))),
            cpu: when(has_run, briefly(sample.cpu_ms)),
            cores: when(has_run, sample.cores.to_string()),
            took: when(has_run, briefly(sample.duration_ms)),
            waited: briefly(entry.wait_ms),
            frozen: when(sample.frozen_ms > 0, briefly(sample.frozen_ms)),
        }
    }
}

pub async fn finished_within(agent: &Client, time: Option<Duration>) -> Result<Vec<Entry>> {
    let milliseconds = u64::try_from(time.unwrap_or(Duration::MAX).as_millis()).unwrap_or(u64::MAX);
    agent.history(host::unix_milliseconds().saturating_sub(milliseconds)).await
}

pub fn longest_wait<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> String {
    briefly(entries.into_iter().map(|entry| entry.wait_ms).max().unwrap_or(0))
}

/// For a sentence, in UTC.
pub fn moment(unix_ms: u64) -> String {
    timestamp(unix_ms).trim_end_matches('Z').replace('T', " ")
}

fn timestamp(unix_ms: u64) -> String {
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
    let agent = locate::connect().await?;
    let all = finished_within(&agent, arguments.since).await?;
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
    let own = chosen.iter().copied().filter(|it| it.learned_from.is_empty() && it.has_run());
    let rules = suggest_rules(
        &packages(&Vec::from_iter(own), |entry| entry.variant),
        &all,
        &agent.call(|agent| agent.rules()).await?,
    );
    if arguments.rules && rules.is_empty() {
        crate::cli::complain("there is no rule to suggest");
        return Ok(());
    }
    let is_overview = !arguments.rules && arguments.name.is_none();
    let has_verdict = is_overview && agent.status().await?.is_observing();
    let verdict = if has_verdict { join(verdict(&all, true), "\n") } else { String::new() };
    let listing = match &arguments.name {
        _ if arguments.rules => String::new(),
        _ if chosen.is_empty() => "no such build has finished yet".to_owned(),
        Some(_) => table(BUILD_COLUMNS, chosen.iter().copied().map(build_row)),
        None => table(PACKAGE_COLUMNS, packages(&chosen, |_| 0).iter().map(Package::row)),
    };
    let sections = [listing, rules, verdict].into_iter().filter(|section| !section.is_empty());
    print_line!("{}", join(sections, "\n\n"));
    Ok(())
}

/// Largest first. A command that was run with no name is listed under its program's.
pub(super) fn packages<'a>(
    entries: &[&'a Entry],
    variant_of: fn(&Entry) -> u32,
) -> Vec<Package<'a>> {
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

fn build_row(entry: &Entry) -> [String; 11] {
    let Figures { peak, granted, cpu, cores, took, waited, frozen } = Figures::of(entry);
    let (ended, outcome) = (timestamp(entry.ended_ms), entry.sample.outcome.name().to_owned());
    let name = entry.name.clone();
    [ended, name, source(entry), outcome, peak, granted, cpu, cores, took, waited, frozen]
}

fn source(entry: &Entry) -> String {
    match entry.learned_from.as_str() {
        "" => entry.source.clone(),
        elsewhere => format!("{} ({elsewhere})", entry.source),
    }
}

impl Package<'_> {
    pub fn peak_bytes(&self) -> u64 {
        self.builds.iter().map(|entry| entry.sample.peak_bytes).max().unwrap_or(0)
    }

    fn row(&self) -> [String; 10] {
        let all = || self.builds.iter().copied();
        let [killed, restarted] = [Outcome::OutOfMemory, Outcome::Restarted]
            .map(|outcome| all().filter(|it| it.sample.outcome == outcome).count().to_string());
        let builds = all().filter(|entry| entry.is_last_try()).count().to_string();
        let Figures { cpu, took, .. } =
            Figures::of(all().rfind(|it| it.has_run()).unwrap_or(self.last));
        let largest = all().max_by_key(|it| (it.has_run(), it.sample.peak_bytes));
        let peak = Figures::of(largest.unwrap_or(self.last)).peak;
        let (package, waited) = (self.key.package.clone(), longest_wait(all()));
        let outcome = self.last.sample.outcome.name().to_owned();
        [package, source(self.last), builds, killed, restarted, peak, cpu, took, waited, outcome]
    }
}
