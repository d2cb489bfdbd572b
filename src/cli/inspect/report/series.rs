//! Adding builds up over time. Each column has the mean over its slice.

use governor::feature::MIB;

use crate::history::{Entry, Point};

pub const COLUMNS: usize = 300;

#[derive(Clone, Copy)]
pub struct Span {
    pub start_ms: u64,
    pub end_ms: u64,
}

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

    fn add(self, columns: &mut [f64], from_ms: u64, to_ms: u64, value: f64) {
        let (from, to) =
            (self.fraction(from_ms) * COLUMNS as f64, self.fraction(to_ms) * COLUMNS as f64);
        for (index, column) in
            columns.iter_mut().enumerate().take(to.ceil() as usize).skip(from as usize)
        {
            *column += value * (to.min(index as f64 + 1.0) - from.max(index as f64)).max(0.0);
        }
    }
}

impl Series {
    /// `entries` are in the order of their ends.
    pub fn of(entries: &[Entry], span: Span) -> Self {
        let [
            mut bytes,
            mut granted_bytes,
            mut offered_bytes,
            mut cores,
            mut offered_cores,
            mut waiting,
        ] = std::array::from_fn(|_| vec![0.0; COLUMNS]);
        let mut offer_known_until = span.start_ms;
        for entry in entries {
            let started = entry.started_ms();
            span.add(&mut waiting, entry.arrived_ms(), started, 1.0);
            span.add(&mut granted_bytes, started, entry.ended_ms, entry.granted_bytes as f64);
            span.add(
                &mut offered_bytes,
                offer_known_until,
                entry.ended_ms,
                entry.offered_bytes as f64,
            );
            span.add(
                &mut offered_cores,
                offer_known_until,
                entry.ended_ms,
                entry.offered_cores as f64,
            );
            offer_known_until = offer_known_until.max(entry.ended_ms);
            let earlier = [&Point(0, 0, 0)].into_iter().chain(&entry.profile);
            for (from, to) in earlier.zip(&entry.profile).filter(|(from, to)| to.0 > from.0) {
                let (start, end) = (started.saturating_add(from.0), started.saturating_add(to.0));
                span.add(&mut bytes, start, end, (from.1 as f64 + to.1 as f64) / 2.0 * MIB as f64);
                span.add(
                    &mut cores,
                    start,
                    end,
                    to.2.saturating_sub(from.2) as f64 / (to.0 - from.0) as f64,
                );
            }
        }
        Self { bytes, granted_bytes, offered_bytes, cores, offered_cores, waiting }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use governor::scheduler::Sample;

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
