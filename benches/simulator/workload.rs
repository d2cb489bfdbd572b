//! The builds: what each really needs, and what history says of it.

use governor::feature::GIB;
use governor::history::{Outcome, Sample};

const MOST_MEMORY: f64 = (64 * GIB) as f64;
/// The spread of history's error, as the sigma of a log-normal factor on each figure.
const HISTORY_ERROR: f64 = 0.2;

#[derive(Clone, Copy)]
pub struct Build {
    pub cpu_seconds: f64,
    pub cores: f64,
    pub peak_bytes: f64,
    /// The part of its work over which it grows to its peak, which it then keeps.
    pub ramp: f64,
    pub history: Option<Sample>,
}

impl Build {
    pub fn seconds_alone(&self) -> f64 {
        self.cpu_seconds / self.cores
    }
}

pub fn generate(seed: u64, count: usize) -> Vec<Build> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| one(&mut random)).collect()
}

fn one(random: &mut fastrand::Rng) -> Build {
    let mut build = Build {
        cpu_seconds: log_normal(random, 60.0, 1.5),
        peak_bytes: log_normal(random, GIB as f64, 1.3).min(MOST_MEMORY),
        cores: if random.bool() { 1.0 } else { f64::from(random.u32(2..=32)) },
        ramp: 0.02 + 0.48 * random.f64(),
        history: None,
    };
    let cpu_ms = log_normal(random, build.cpu_seconds * 1000.0, HISTORY_ERROR);
    let sample = Sample {
        peak_bytes: log_normal(random, build.peak_bytes, HISTORY_ERROR) as u64,
        cores: crate::CORES as u64,
        cpu_ms: cpu_ms as u64,
        duration_ms: (cpu_ms / build.cores) as u64,
        outcome: Outcome::Succeeded,
        ..Sample::default()
    };
    build.history = (random.u32(0..10) > 0).then_some(sample);
    build
}

fn log_normal(random: &mut fastrand::Rng, median: f64, sigma: f64) -> f64 {
    let (radius, angle) =
        ((-2.0 * (1.0 - random.f64()).ln()).sqrt(), std::f64::consts::TAU * random.f64());
    median * (sigma * radius * angle.cos()).exp()
}
