//! How well the time that `status` gave for a batch came true.

use std::fmt;

/// The seconds left that were predicted, each with the second of the batch at which that was.
#[derive(Clone, Debug, Default)]
pub struct Forecasts {
    pub made: Vec<(f64, Option<u64>)>,
    pub end: f64,
}

impl fmt::Display for Forecasts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.made.iter().find(|(at, _)| *at >= self.end / 4.0) {
            Some((at, Some(left))) => {
                let ratio = *left as f64 / (self.end - at);
                write!(out, "; at a quarter it foretold {left} s more, {ratio:.2} times the truth")
            }
            Some((_, None)) => write!(out, "; at a quarter it foretold nothing"),
            None => Ok(()),
        }
    }
}
