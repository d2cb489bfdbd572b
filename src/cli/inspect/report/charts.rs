//! Drawing in SVG. Every chart has the same time axis.
//!
//! Places along that axis are percentages, so that a chart fits any window and its text keeps its size.

use governor::history::Entry;
use governor::text::join;

use super::escape;
use super::series::{COLUMNS, Span};
use crate::cli::inspect::history::{Figures, moment};

const AREA_HEIGHT: f64 = 90.0;
const TICKS: u64 = 6;
/// A narrow window shows one label in this many.
const MAJOR_TICK: u64 = 3;
const LANE_HEIGHT: f64 = 20.0;
/// Beyond this the lanes get narrower, and lose their labels.
const MOST_BARS_HEIGHT: f64 = 640.0;
/// In percent. The first keeps a brief build in sight. The others have room for a few letters,
/// in a wide window and in a narrow one.
const LEAST_WIDTH: f64 = 0.2;
const LEAST_LABELLED_WIDTH: f64 = 3.0;
const LEAST_MAJOR_WIDTH: f64 = 12.0;
const DAY_MS: u64 = 86_400_000;

/// Each of `layers` has a class and its columns. The first is filled, and the others are lines.
pub fn areas(
    span: Span,
    layers: &[(&str, &[f64])],
    offered: &[f64],
    spell: impl Fn(f64) -> String,
) -> String {
    let highest = |values: &[f64]| values.iter().copied().fold(0.0, f64::max);
    let layers = [layers, &[("offered", offered)]].concat();
    let most = layers.iter().map(|(_, values)| highest(values)).fold(1.0, f64::max);
    let level = |value: f64| AREA_HEIGHT - value / most * AREA_HEIGHT;
    let path = |(index, (class, values)): (usize, &(&str, &[f64]))| {
        let steps = values.iter().map(|value| format!("V{:.1}h1", level(*value)));
        let (start, close) = match index {
            0 => (AREA_HEIGHT, format!("V{AREA_HEIGHT}Z")),
            _ => (level(*values.first()?), String::new()),
        };
        let shape = format!("M0 {start:.1}{}{close}", String::from_iter(steps));
        (highest(values) > 0.0).then(|| format!("<path class=\"{class}\" d=\"{shape}\"/>"))
    };
    let paths = join(layers.iter().enumerate().filter_map(path), "\n");
    let mut marks = vec![highest(offered)];
    // A label that would touch the offer's is left out.
    marks.extend([0.0, most].into_iter().filter(|it| (it - highest(offered)).abs() > most / 6.0));
    let label = |value: &f64| {
        let y = level(*value) + 4.0;
        format!("<text x=\"-6\" y=\"{y:.0}\" text-anchor=\"end\">{}</text>", spell(*value))
    };
    let shapes = format!(
        "<svg viewBox=\"0 0 {COLUMNS} {AREA_HEIGHT}\" preserveAspectRatio=\"none\" overflow=\"visible\">\n{paths}\n</svg>{}",
        join(marks.iter().map(label), "")
    );
    frame(span, AREA_HEIGHT, &shapes)
}

/// One bar for each build, from its admission to its end, in the first lane that is free.
pub fn bars(span: Span, mut entries: Vec<&Entry>) -> String {
    entries.sort_by_key(|entry| entry.started_ms());
    let mut lane_ends: Vec<u64> = Vec::new();
    let mut placed: Vec<(&Entry, usize)> = Vec::new();
    for entry in entries {
        let free = lane_ends.iter().position(|end| *end <= entry.started_ms());
        placed.push((entry, free.unwrap_or(lane_ends.len())));
        match free {
            Some(lane) => lane_ends[lane] = entry.ended_ms,
            None => lane_ends.push(entry.ended_ms),
        }
    }
    let height = LANE_HEIGHT.min(MOST_BARS_HEIGHT / lane_ends.len().max(1) as f64);
    // What went wrong is drawn last, so that no neighbour covers it.
    placed.sort_by_key(|(entry, _)| !entry.sample.is_complete());
    let shapes = placed.iter().map(|(it, lane)| bar(span, it, *lane as f64 * height, height));
    frame(span, height * lane_ends.len().max(1) as f64, &join(shapes, "\n"))
}

/// It is an `svg` of its own, which cuts its label off at its end.
fn bar(span: Span, entry: &Entry, y: f64, height: f64) -> String {
    let [x, end] = [entry.started_ms(), entry.ended_ms].map(|it| span.fraction(it) * 100.0);
    let width = (end - x - LEAST_WIDTH / 2.0).max(LEAST_WIDTH);
    let (outcome, Entry { name, source, .. }) = (entry.sample.outcome.name(), entry);
    let class = if width < LEAST_MAJOR_WIDTH { "name minor" } else { "name" };
    let has_label = height >= LANE_HEIGHT && width >= LEAST_LABELLED_WIDTH;
    let label = has_label
        .then(|| format!("<text class=\"{class}\" x=\"4\" y=\"13\">{}</text>", escape(name)));
    let Figures { peak, granted, cpu, took, waited, frozen, .. } = Figures::of(entry);
    let details = escape(&format!(
        "{name} ({source}): {outcome}\npeak {peak}, granted {granted}\nwaited {waited}, took {took}, frozen {frozen}, CPU time {cpu}"
    ));
    let (height, label) = (height * 0.9, label.unwrap_or_default());
    format!(
        "<svg x=\"{x:.2}%\" y=\"{y:.1}\" width=\"{width:.2}%\" height=\"{height:.1}\"><title>{details}</title>\
         <rect class=\"{outcome}\" width=\"100%\" height=\"100%\" rx=\"2\"/>{label}</svg>"
    )
}

fn frame(span: Span, height: f64, shapes: &str) -> String {
    let length = span.end_ms - span.start_ms;
    let tick = |index: u64| {
        let time = moment(span.start_ms + length / TICKS * index + length % TICKS * index / TICKS);
        let label = time.get(if length > DAY_MS { 5..16 } else { 11..19 }).unwrap_or_default();
        let (x, y) = (100.0 * index as f64 / TICKS as f64, height + 16.0);
        let class = if index % MAJOR_TICK == 0 { "major" } else { "minor" };
        let anchor = match index {
            0 => "start",
            TICKS => "end",
            _ => "middle",
        };
        format!(
            "<line x1=\"{x:.2}%\" x2=\"{x:.2}%\" y2=\"100%\"/><text class=\"{class}\" x=\"{x:.2}%\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{label}</text>"
        )
    };
    let ticks = join((0..=TICKS).map(tick), "\n");
    format!("<svg height=\"{height:.0}\">\n{ticks}\n{shapes}\n</svg>")
}
