//! `report`: finished builds against capacity, as one HTML file with no script.

mod charts;
mod series;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use governor::history::{Entry, Outcome, Sample};
use governor::text::{briefly, join, size};

use super::history::{finished_within, timestamp};
use crate::cli::{arguments, complain};
use crate::host::AtPath;
use series::{Series, Span};

const FILE_FOR_A_TERMINAL: &str = "buildgovernor-report.html";
const LARGEST_LISTED: usize = 15;
/// A browser is slow beyond this many bars.
const MOST_BARS: usize = 5000;

pub async fn report(arguments: &arguments::Report) -> Result<()> {
    let mut entries = finished_within(Some(arguments.since)).await?;
    entries.retain(|entry| entry.learned_from.is_empty());
    let page = render(&entries);
    let usual = || std::io::stdout().is_terminal().then(|| PathBuf::from(FILE_FOR_A_TERMINAL));
    match arguments.output.clone().or_else(usual) {
        Some(path) => {
            std::fs::write(&path, page).at(&path)?;
            complain(format_args!("wrote {}", path.display()));
        }
        None => print_line!("{}", page.trim_end()),
    }
    Ok(())
}

/// Every name goes through this, since builds choose their own.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn render(entries: &[Entry]) -> String {
    let nothing = "<p>No build finished in this time. <code>--since</code> goes further back.</p>";
    let body = Span::of(entries).map_or(nothing.to_owned(), |span| sections(entries, span));
    format!(include_str!("page.html"), style = include_str!("style.css"), body = body.trim_end())
}

fn sections(entries: &[Entry], span: Span) -> String {
    let series = Series::of(entries, span);
    let count = |outcome: Outcome| entries.iter().filter(|it| it.sample.outcome == outcome).count();
    let restarted = entries.iter().filter(|it| it.sample.outcome == Outcome::Restarted);
    let sum = |values: &[f64]| values.iter().sum::<f64>();
    let whole = |number: f64| format!("{number:.0}");
    let memory = [("granted", &series.granted_bytes[..]), ("used", &series.bytes)];
    let omission = (entries.len() > MOST_BARS).then(|| format!(", the {MOST_BARS} longest"));
    let largest = highest(entries, LARGEST_LISTED, |sample| sample.peak_bytes);
    format!(
        include_str!("sections.html"),
        start = timestamp(span.start_ms),
        end = timestamp(span.end_ms),
        builds = entries.len(),
        failed = count(Outcome::Failed),
        killed = count(Outcome::OutOfMemory),
        restarted = count(Outcome::Restarted),
        lost = briefly(restarted.fold(0, |sum, it| it.sample.cpu_ms.saturating_add(sum))),
        used = 100.0 * sum(&series.cores) / sum(&series.offered_cores).max(1.0),
        longest_wait = briefly(entries.iter().map(|entry| entry.wait_ms).max().unwrap_or(0)),
        memory = charts::areas(span, &memory, &series.offered_bytes, |bytes| size(bytes as u64)),
        cores = charts::areas(span, &[("used", &series.cores)], &series.offered_cores, whole),
        waiting = charts::areas(span, &[("waiting", &series.waiting)], &[], whole),
        omission = omission.unwrap_or_default(),
        bars = charts::bars(span, highest(entries, MOST_BARS, |sample| sample.duration_ms)),
        largest = join(largest.into_iter().map(row), "\n"),
    )
}

fn highest(entries: &[Entry], count: usize, measure: fn(&Sample) -> u64) -> Vec<&Entry> {
    let mut entries: Vec<&Entry> = entries.iter().collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(measure(&entry.sample)));
    entries.truncate(count);
    entries
}

fn row(Entry { name, granted_bytes, wait_ms, sample, jobs, .. }: &Entry) -> String {
    let sizes = [sample.peak_bytes, *granted_bytes].map(size);
    let times = [sample.cpu_ms, sample.duration_ms, *wait_ms, sample.frozen_ms].map(briefly);
    let cells = join(sizes.iter().chain(&times), "<td>");
    let largest = jobs.iter().max_by_key(|job| job.shape.peak_bytes);
    let largest = largest.map(|job| format!("{}, {}", job.call, size(job.shape.peak_bytes)));
    let longest = jobs.iter().max_by_key(|job| job.shape.cpu_ms);
    let longest = longest.map(|job| format!("{}, {}", job.call, briefly(job.shape.cpu_ms)));
    let jobs = join([largest, longest].map(|job| escape(&job.unwrap_or_default())), "<td>");
    format!("<tr><td>{}<td>{cells}<td>{}<td>{jobs}", escape(name), sample.outcome.name())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use governor::history::{JobSample, Point};
    use governor::tool::Call;

    proptest! {
        #![proptest_config(governor::seeded(32))]

        #[test]
        fn any_history_draws_and_its_names_stay_text(numbers in prop::collection::vec(prop::array::uniform5(prop_oneof![0..3u64, 0..100_000u64, 0..1u64 << 63]), 0..6)) {
            let entry = |[ended_ms, duration_ms, wait_ms, bytes, at]: [u64; 5]| Entry {
                name: "</title><script>\"".into(),
                source: "<script>".into(),
                ended_ms,
                wait_ms,
                offered_bytes: bytes,
                sample: Sample { duration_ms, peak_bytes: bytes, ..Sample::default() },
                profile: vec![Point(at, bytes, wait_ms), Point(duration_ms, at, bytes)],
                jobs: vec![JobSample { call: Call::new("<script>".into(), &[]), ..JobSample::default() }],
                ..Entry::default()
            };
            let page = render(&numbers.into_iter().map(entry).collect::<Vec<_>>());
            prop_assert!(!page.contains("<script") && !page.contains("NaN") && !page.contains("inf"));
        }
    }
}
