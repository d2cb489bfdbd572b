//! `report`: finished builds against capacity, as one HTML file with no script.

mod charts;
mod series;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use governor::history::{Entry, JobSample, Outcome};
use governor::text::{briefly, join, size};

use super::history::{Figures, finished_within, longest_wait, moment};
use super::verdict::{self, verdict};
use crate::cli::{arguments, complain, locate};
use crate::host::AtPath;
use series::{Series, Span};

const FILE_FOR_A_TERMINAL: &str = "buildgovernor-report.html";
const MOST_LISTED: usize = 10;
const BUILD_COLUMNS: &str =
    "<th>Peak<th>Granted<th>CPU time<th>Took<th>Waited<th>Frozen<th>Outcome";
const JOB_COLUMNS: &str = "<th>Its largest<th>Peak<th>Its longest<th>CPU time";
/// A sandbox takes some of this to be set up, even if it is admitted at once.
const LEAST_WAIT_LISTED_MS: u64 = 1000;
/// A browser is slow beyond this many bars.
const MOST_BARS: usize = 5000;

pub async fn report(arguments: &arguments::Report) -> Result<()> {
    let agent = locate::connect().await?;
    let mut entries = finished_within(&agent, Some(arguments.since)).await?;
    entries.retain(|entry| entry.learned_from.is_empty());
    let page = render(&entries, agent.status().await?.is_observing());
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

fn render(entries: &[Entry], is_observing: bool) -> String {
    let nothing = "<p>No build finished in this time. <code>--since</code> goes further back.</p>";
    let body =
        Span::of(entries).map_or(nothing.to_owned(), |it| sections(entries, it, is_observing));
    format!(include_str!("page.html"), style = include_str!("style.css"), body = body.trim_end())
}

fn sections(entries: &[Entry], span: Span, is_observing: bool) -> String {
    let series = Series::of(entries, span);
    let whole = |number: f64| format!("{number:.0}");
    let memory = [("used", &series.bytes[..]), ("granted", &series.granted_bytes)];
    let ran = || entries.iter().filter(|entry| entry.has_run());
    let omission = (ran().count() > MOST_BARS).then(|| format!(", the {MOST_BARS} longest"));
    let waiters = entries.iter().filter(|entry| entry.wait_ms >= LEAST_WAIT_LISTED_MS);
    let waiters = highest(waiters, MOST_LISTED, |entry| entry.wait_ms);
    let largest = highest(ran(), MOST_LISTED, |entry| entry.sample.peak_bytes);
    let with_jobs = ran().filter(|entry| !entry.jobs.is_empty());
    let with_jobs = highest(with_jobs, MOST_LISTED, |entry| entry.sample.job_bytes);
    let waiting = match waiters.is_empty() {
        true => "<p>No build waited as long as a second.</p>".to_owned(),
        false => charts::areas(span, &[("waiting", &series.waiting)], &[], whole),
    };
    format!(
        include_str!("sections.html"),
        start = moment(span.start_ms),
        end = moment(span.end_ms),
        headlines = headlines(entries, &series),
        verdict = verdict_box(&verdict(entries, is_observing)),
        memory = charts::areas(span, &memory, &series.offered_bytes, |bytes| size(bytes as u64)),
        cores = charts::areas(span, &[("used", &series.cores)], &series.offered_cores, whole),
        waiting = waiting,
        omission = omission.unwrap_or_default(),
        bars = charts::bars(span, highest(ran(), MOST_BARS, |entry| entry.sample.duration_ms)),
        largest = table("Largest", BUILD_COLUMNS, build_cells, &largest),
        jobs = table("Largest compilers and linkers", JOB_COLUMNS, job_cells, &with_jobs),
        waiters = table("Longest in line", BUILD_COLUMNS, build_cells, &waiters),
    )
}

fn headlines(entries: &[Entry], series: &Series) -> String {
    let with = |outcome: Outcome| entries.iter().filter(move |it| it.sample.outcome == outcome);
    let lost = with(Outcome::Restarted).fold(0, |sum, it| it.sample.cpu_ms.saturating_add(sum));
    let restarts = format!("restarted ({} of CPU lost)", briefly(lost));
    let sum = |values: &[f64]| values.iter().fold(0.0, |sum, value| sum + value);
    let used = 100.0 * sum(&series.cores) / sum(&series.offered_cores).max(1.0);
    let builds = entries.iter().filter(|entry| entry.is_last_try()).count();
    let mut figures = vec![(builds.to_string(), if builds == 1 { "build" } else { "builds" })];
    for (outcome, title) in [
        (Outcome::Failed, "failed"),
        (Outcome::OutOfMemory, "out of memory"),
        (Outcome::Stopped, "stopped"),
        (Outcome::NeverStarted, "never started"),
        (Outcome::Restarted, &restarts),
    ] {
        let count = with(outcome).count();
        let is_always_shown = matches!(outcome, Outcome::Failed | Outcome::OutOfMemory);
        figures.extend((count > 0 || is_always_shown).then(|| (count.to_string(), title)));
    }
    figures.extend([
        (format!("{used:.0}%"), "of the cores used"),
        (longest_wait(entries), "longest wait"),
    ]);
    join(figures.iter().map(|(figure, title)| format!("<li><b>{figure}</b>{title}")), "")
}

fn verdict_box(points: &[verdict::Point]) -> String {
    let Some((heading, points)) = points.split_first() else { return String::new() };
    let point = |verdict::Point(sentence, lines): &verdict::Point| {
        let lines = join(lines.iter().map(|line| format!("<dd>{}", escape(line))), "");
        format!("<dt>{}{lines}", escape(sentence))
    };
    let (heading, points) = (escape(&heading.0), join(points.iter().map(point), "\n"));
    format!("<section><h2>{heading}</h2><dl>{points}</dl></section>")
}

fn highest<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    count: usize,
    measure: fn(&Entry) -> u64,
) -> Vec<&'a Entry> {
    let mut entries: Vec<&Entry> = entries.collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(measure(entry)));
    entries.truncate(count);
    entries
}

/// Nothing, if it has no rows.
fn table(title: &str, columns: &str, row: fn(&Entry) -> String, entries: &[&Entry]) -> String {
    let rows = entries.iter().map(|entry| format!("<tr><td>{}{}", escape(&entry.name), row(entry)));
    let rows = join(rows, "\n");
    let table =
        format!("<h2>{title}</h2>\n<div><table><tr><th>Build{columns}\n{rows}</table></div>");
    if entries.is_empty() { String::new() } else { table }
}

fn build_cells(entry: &Entry) -> String {
    let Figures { peak, granted, cpu, took, waited, frozen, .. } = Figures::of(entry);
    let cells = join([peak, granted, cpu, took, waited, frozen], "<td>");
    format!("<td>{cells}<td>{}", entry.sample.outcome.name())
}

fn job_cells(Entry { jobs, .. }: &Entry) -> String {
    let largest = jobs.iter().max_by_key(|job| job.shape.peak_bytes);
    let largest = largest.map(|job| (job, size(job.shape.peak_bytes)));
    let longest = jobs.iter().max_by_key(|job| job.shape.cpu_ms);
    let longest = longest.map(|job| (job, briefly(job.shape.cpu_ms)));
    let cells = |(job, figure): (&JobSample, String)| {
        format!("<td>{}<td>{figure}", escape(&job.call.to_string()))
    };
    largest.into_iter().chain(longest).map(cells).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use governor::history::{Point, Sample, Shortages, Spell};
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
                observed: Some(Shortages { memory: vec![Spell { from_ms: at, to_ms: ended_ms, total: bytes, own: bytes }], cores: Vec::new() }),
                ..Entry::default()
            };
            let page = render(&numbers.into_iter().map(entry).collect::<Vec<_>>(), true);
            prop_assert!(!page.contains("<script") && !page.contains("NaN") && !page.contains("inf"));
        }
    }
}
