//! `report`: finished builds against capacity, as one HTML file with no script.

mod charts;
mod series;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use governor::scheduler::Outcome;
use governor::text::{briefly, join, size};

use super::history::{finished_within, timestamp};
use crate::cli::{arguments, complain};
use crate::history::Entry;
use crate::host::AtPath;
use series::{Series, Span};

const FILE_FOR_A_TERMINAL: &str = "buildgovernor-report.html";
const LARGEST_LISTED: usize = 15;
/// A browser is slow beyond this many bars.
const MOST_BARS: usize = 5000;

pub async fn report(arguments: &arguments::Report) -> Result<()> {
    let page = render(&finished_within(Some(arguments.since)).await?);
    let usual = || std::io::stdout().is_terminal().then(|| PathBuf::from(FILE_FOR_A_TERMINAL));
    match arguments.output.clone().or_else(usual) {
        Some(path) => {
            std::fs::write(&path, page).at(&path)?;
            complain(format_args!("wrote {}", path.display()));
        }
        None => print_line!("{page}"),
    }
    Ok(())
}

/// Every name goes through this, since builds choose their own.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn render(entries: &[Entry]) -> String {
    let body = match Span::of(entries) {
        Some(span) => sections(entries, span),
        None => "<p>No build finished in this time. <code>--since</code> goes further back.</p>"
            .to_owned(),
    };
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width\">\n<title>buildgovernor report</title>\n\
         <style>\n{}</style>\n<h1>Builds against capacity</h1>\n{body}\n</html>",
        include_str!("style.css")
    )
}

fn sections(entries: &[Entry], span: Span) -> String {
    let series = Series::of(entries, span);
    let count =
        |outcome: Outcome| entries.iter().filter(|entry| entry.sample.outcome == outcome).count();
    let longest_wait = entries.iter().map(|entry| entry.wait_ms).max().unwrap_or(0);
    let sum = |values: &[f64]| values.iter().sum::<f64>();
    let figures = [
        (entries.len().to_string(), "builds"),
        (count(Outcome::Failed).to_string(), "failed"),
        (count(Outcome::OutOfMemory).to_string(), "out of memory"),
        (
            format!("{:.0}%", 100.0 * sum(&series.cores) / sum(&series.offered_cores).max(1.0)),
            "of the cores used",
        ),
        (briefly(longest_wait), "longest wait"),
    ];
    let mut longest: Vec<&Entry> = entries.iter().collect();
    longest.sort_by_key(|entry| std::cmp::Reverse(entry.sample.duration_ms));
    longest.truncate(MOST_BARS);
    let omission = if entries.len() > MOST_BARS {
        format!(", the {MOST_BARS} longest")
    } else {
        String::new()
    };
    let key = |marks: &[(&str, &str)]| {
        join(
            marks
                .iter()
                .map(|(class, words)| format!("<small><i class=\"{class}\"></i>{words}</small>")),
            "",
        )
    };
    [
        format!("<p>{} to {}</p>", timestamp(span.start_ms), timestamp(span.end_ms)),
        format!(
            "<ul>{}</ul>",
            join(figures.map(|(figure, words)| format!("<li><b>{figure}</b>{words}</li>")), "")
        ),
        format!(
            "<h2>Memory{}</h2>",
            key(&[("used", "in use"), ("granted", "granted"), ("offered", "offered")])
        ),
        charts::areas(
            span,
            &[("granted", &series.granted_bytes), ("used", &series.bytes)],
            &series.offered_bytes,
            |bytes| size(bytes as u64),
        ),
        "<h2>Cores</h2>".to_owned(),
        charts::areas(span, &[("used", &series.cores)], &series.offered_cores, |cores| {
            format!("{cores:.0}")
        }),
        "<h2>Waiting</h2>".to_owned(),
        charts::areas(span, &[("waiting", &series.waiting)], &[], |builds| format!("{builds:.0}")),
        format!(
            "<h2>Builds{omission}{}</h2>",
            key(&[
                ("succeeded", "ran to its end"),
                ("failed", "failed"),
                ("out-of-memory", "out of memory"),
                ("stopped", "stopped")
            ])
        ),
        charts::bars(span, longest),
        "<h2>Largest</h2>".to_owned(),
        largest(entries),
    ]
    .join("\n")
}

fn largest(entries: &[Entry]) -> String {
    let mut entries: Vec<&Entry> = entries.iter().collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.sample.peak_bytes));
    let row = |Entry { name, granted_bytes, wait_ms, sample, .. }: &Entry| {
        let times = [sample.cpu_ms, sample.duration_ms, *wait_ms, sample.frozen_ms].map(briefly);
        let cells =
            [escape(name), size(sample.peak_bytes), size(*granted_bytes)].into_iter().chain(times);
        format!("<tr><td>{}<td>{}", join(cells, "<td>"), sample.outcome.name())
    };
    format!(
        "<table><tr><th>Build<th>Peak<th>Granted<th>CPU time<th>Took<th>Waited<th>Frozen<th>Outcome\n{}</table>",
        join(entries.into_iter().take(LARGEST_LISTED).map(row), "\n")
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::history::Point;
    use governor::scheduler::Sample;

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
                ..Entry::default()
            };
            let page = render(&numbers.into_iter().map(entry).collect::<Vec<_>>());
            prop_assert!(!page.contains("<script") && !page.contains("NaN") && !page.contains("inf"));
        }
    }
}
