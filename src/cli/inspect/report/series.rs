//! Adding builds up over time. Each column has the mean over its slice.

use governor::feature::MIB;
use governor::history::{Entry, Point};

pub const COLUMNS: usize = 300;

#[derive(Clone, Copy)]
pub struct Span {
    pub start_ms: u64,
    pub end_ms: u64,
}

/// One that nothing was added to has no columns.
#[derive(Default)]
pub struct Series {
    pub bytes: Vec<f64>,
    pub granted_bytes: Vec<f64>,
    pub offered_bytes: Vec<f64>,
    pub cores: Vec<f64>,
    pub offered_cores: Vec<f64>,
    pub waiting: Vec<f64>,
}

impl Span {
    pub fn of(entries: &[Entry]) -> Option<Self> {
        let start_ms = entries.iter().map(Entry::arrived_ms).min()?;
        Some(Self { start_ms, end_ms: entries.iter().map(|entry| entry.ended_ms).max()? })
    }

    /// From 0 at its start to 1 at its end.
    pub fn fraction(self, time_ms: u64) -> f64 {
        (time_ms.saturating_sub(self.start_ms) as f64 / (self.end_ms - self.start_ms).max(1) as f64)
            .min(1.0)
    }

    fn add(self, columns: &mut Vec<f64>, during_ms: [u64; 2], value: f64) {
        columns.resize(COLUMNS, 0.0);
        let [from, to] = during_ms.map(|time_ms| self.fraction(time_ms) * COLUMNS as f64);
        let touched = columns.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize);
        for (index, column) in touched {
            *column += value * (to.min(index as f64 + 1.0) - from.max(index as f64)).max(0.0);
        }
    }
}

impl Series {
    /// `entries` are in the order of their ends.
    pub fn of(entries: &[Entry], span: Span) -> Self {
        let mut series = Self::default();
        let mut offer_known_until = span.start_ms;
        for entry in entries {
            let (started, ended) = (entry.started_ms(), entry.ended_ms);
            span.add(&mut series.waiting, [entry.arrived_ms(), started], 1.0);
            span.add(&mut series.granted_bytes, [started, ended], entry.granted_bytes as f64);
            let since_last = [offer_known_until, ended];
            span.add(&mut series.offered_bytes, since_last, entry.offered_bytes as f64);
            span.add(&mut series.offered_cores, since_last, entry.offered_cores as f64);
            offer_known_until = offer_known_until.max(ended);
            let earlier = [&Point(0, 0, 0)].into_iter().chain(&entry.profile);
            for (from, to) in earlier.zip(&entry.profile).filter(|(from, to)| to.0 > from.0) {
                let during = [from.0, to.0].map(|time_ms| started.saturating_add(time_ms));
                let bytes = (from.1 as f64 + to.1 as f64) / 2.0 * MIB as f64;
                let cores = to.2.saturating_sub(from.2) as f64 / (to.0 - from.0) as f64;
                span.add(&mut series.bytes, during, bytes);
                span.add(&mut series.cores, during, cores);
            }
        }
        series
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use governor::history::Sample;

    #[test]
    fn builds_that_overlap_add_up() {
        let entry = |ended_ms, wait_ms| Entry {
            ended_ms,
            wait_ms,
            granted_bytes: 10,
            sample: Sample { duration_ms: 2000, ..Sample::default() },
            profile: vec![Point(2000, 0, 1000)],
            ..Entry::default()
        };
        let entries = [entry(2000, 0), entry(3000, 1000)];
        let series = Series::of(&entries, Span::of(&entries).unwrap());
        let thirds = |values: &[f64]| [50, 150, 250].map(|column| values[column]);
        assert_eq!(thirds(&series.granted_bytes), [10.0, 20.0, 10.0]);
        assert_eq!(thirds(&series.cores), [0.5, 1.0, 0.5]);
        assert_eq!(thirds(&series.waiting), [1.0, 0.0, 0.0]);
    }
}
