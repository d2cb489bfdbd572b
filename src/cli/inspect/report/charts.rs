//! Drawing in SVG. Every chart has the same time axis.

use governor::history::Entry;
use governor::text::{briefly, join, size};

use super::escape;
use super::series::{COLUMNS, Span};
use crate::cli::inspect::history::timestamp;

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
    let shapes = placed.iter().map(|(it, lane)| bar(span, it, TOP + *lane as f64 * height, height));
    frame(span, height * lane_ends.len() as f64, &join(shapes, "\n"))
}

fn bar(span: Span, entry: &Entry, y: f64, height: f64) -> String {
    let (sample, x) = (&entry.sample, LEFT + span.fraction(entry.started_ms()) * WIDTH);
    let width = (LEFT + span.fraction(entry.ended_ms) * WIDTH - x - 1.0).max(1.0);
    let letters = if height < LANE_HEIGHT { 0 } else { ((width - 6.0) / LETTER_WIDTH) as usize };
    let label: String = entry.name.chars().take(if letters < 3 { 0 } else { letters }).collect();
    let (outcome, Entry { name, source, .. }) = (sample.outcome.name(), entry);
    let [peak, granted] = [sample.peak_bytes, entry.granted_bytes].map(size);
    let [waited, took, frozen, cpu] =
        [entry.wait_ms, sample.duration_ms, sample.frozen_ms, sample.cpu_ms].map(briefly);
    let details = escape(&format!(
        "{name} ({source}): {outcome}\npeak {peak}, granted {granted}\nwaited {waited}, took {took}, frozen for {frozen}, CPU time {cpu}"
    ));
    let (height, label, label_x, label_y) = (height * 0.9, escape(&label), x + 4.0, y + 13.0);
    format!(
        "<g><title>{details}</title><rect class=\"{outcome}\" x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.1}\" height=\"{height:.1}\" rx=\"2\"/>\
         <text class=\"name\" x=\"{label_x:.1}\" y=\"{label_y:.1}\">{label}</text></g>"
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
    let (width, height) = (LEFT + WIDTH + 44.0, TOP + height + 22.0);
    let ticks = join((0..=TICKS).map(tick), "\n");
    format!("<svg viewBox=\"0 0 {width} {height:.0}\">\n{ticks}\n{shapes}\n</svg>")
}
