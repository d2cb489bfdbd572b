//! Drawing in SVG. Every chart has the same time axis.

use governor::text::{briefly, join, size};

use super::escape;
use super::series::{COLUMNS, Span};
use crate::cli::inspect::history::timestamp;
use crate::history::Entry;

const LEFT: f64 = 56.0;
const WIDTH: f64 = 900.0;
const TOP: f64 = 8.0;
const AREA_HEIGHT: f64 = 90.0;
const TICKS: u64 = 6;
const LANE_HEIGHT: f64 = 20.0;
/// Beyond this the lanes get narrower, and lose their labels.
const MOST_BARS_HEIGHT: f64 = 640.0;
const LETTER_WIDTH: f64 = 6.6;
const DAY_MS: u64 = 86_400_000;

/// Each of `layers` has a class and its columns.
pub fn areas(
    span: Span,
    layers: &[(&str, &[f64])],
    offered: &[f64],
    spell: impl Fn(f64) -> String,
) -> String {
    let values = layers.iter().flat_map(|(_, values)| *values).chain(offered);
    let most = values.fold(1.0, |most, value| value.max(most));
    let bottom = TOP + AREA_HEIGHT;
    let level = |value: f64| bottom - value / most * AREA_HEIGHT;
    let step = |(value, columns): (&f64, usize)| {
        format!("V{:.1}H{:.0}", level(*value), LEFT + columns as f64 * WIDTH / COLUMNS as f64)
    };
    let steps = |values: &[f64]| String::from_iter(values.iter().zip(1..).map(step));
    let area = |(class, values): &(&str, &[f64])| {
        format!("<path class=\"{class}\" d=\"M{LEFT} {bottom}{}V{bottom}Z\"/>", steps(values))
    };
    let line = |first: &f64| {
        format!("<path class=\"offered\" d=\"M{LEFT} {:.1}{}\"/>", level(*first), steps(offered))
    };
    let label = |value: f64| {
        let (x, y) = (LEFT - 6.0, level(value) + 4.0);
        format!("<text x=\"{x}\" y=\"{y:.0}\" text-anchor=\"end\">{}</text>", spell(value))
    };
    let labels = [0.0, offered.iter().copied().reduce(f64::max).unwrap_or(most)].map(label);
    let shapes = layers.iter().map(area).chain(offered.first().map(line)).chain(labels);
    frame(span, AREA_HEIGHT, &join(shapes, "\n"))
}

/// One bar for each build, from its admission to its end, in the first lane that is free.
pub fn bars(span: Span, mut entries: Vec<&Entry>) -> String {
    entries.sort_by_key(|entry| entry.started_ms());
    let mut lane_ends: Vec<u64> = Vec::new();
    let mut lanes: Vec<usize> = Vec::new();
    for entry in &entries {
        let lane =
            lane_ends.iter().position(|end| *end <= entry.started_ms()).unwrap_or(lane_ends.len());
        lane_ends.resize(lane_ends.len().max(lane + 1), 0);
        lane_ends[lane] = entry.ended_ms;
        lanes.push(lane);
    }
    let height = LANE_HEIGHT.min(MOST_BARS_HEIGHT / lane_ends.len().max(1) as f64);
    let draw = |(entry, lane)| bar(span, entry, TOP + lane as f64 * height, height);
    let shapes = entries.into_iter().zip(lanes).map(draw);
    frame(span, height * lane_ends.len() as f64, &join(shapes, "\n"))
}

fn bar(span: Span, entry: &Entry, y: f64, height: f64) -> String {
    let (sample, x) = (&entry.sample, LEFT + span.fraction(entry.started_ms()) * WIDTH);
    let width = (LEFT + span.fraction(entry.ended_ms) * WIDTH - x - 1.0).max(1.0);
    let letters = if height < LANE_HEIGHT { 0 } else { ((width - 6.0) / LETTER_WIDTH) as usize };
    let label: String = entry.name.chars().take(if letters < 3 { 0 } else { letters }).collect();
    let details = format!(
        "{} ({}): {}\npeak {}, granted {}\nwaited {}, took {}, frozen for {}, CPU time {}",
        entry.name,
        entry.source,
        sample.outcome.name(),
        size(sample.peak_bytes),
        size(entry.granted_bytes),
        briefly(entry.wait_ms),
        briefly(sample.duration_ms),
        briefly(sample.frozen_ms),
        briefly(sample.cpu_ms),
    );
    format!(
        "<g><title>{}</title><rect class=\"{}\" x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.1}\" height=\"{:.1}\" rx=\"2\"/>\
         <text class=\"name\" x=\"{:.1}\" y=\"{:.1}\">{}</text></g>",
        escape(&details),
        sample.outcome.name(),
        height * 0.9,
        x + 4.0,
        y + 13.0,
        escape(&label),
    )
}

fn frame(span: Span, height: f64, shapes: &str) -> String {
    let length = span.end_ms - span.start_ms;
    let tick = |index: u64| {
        let time = timestamp(span.start_ms + length / TICKS * index).replace('T', " ");
        let label = time.get(if length > DAY_MS { 5..16 } else { 11..19 }).unwrap_or_default();
        let x = LEFT + WIDTH * index as f64 / TICKS as f64;
        format!(
            "<path class=\"grid\" d=\"M{x} {TOP}v{height:.0}\"/><text x=\"{x}\" y=\"{:.0}\" text-anchor=\"middle\">{label}</text>",
            TOP + height + 16.0
        )
    };
    format!(
        "<svg viewBox=\"0 0 {} {:.0}\">\n{}\n{shapes}\n</svg>",
        LEFT + WIDTH + 44.0,
        TOP + height + 22.0,
        join((0..=TICKS).map(tick), "\n")
    )
}
