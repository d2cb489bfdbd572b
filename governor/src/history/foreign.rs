//! Builds that another host says it has finished.

use super::{Entry, JOBS_KEPT, JobSample, Role, Sample};
use crate::Source;
use crate::text::label;

/// Each leaves room to add and multiply, and fits SQLite's signed numbers.
const MOST_BYTES: u64 = 1 << 48;
const MOST_MS: u64 = 1 << 36;
const MOST_COUNT: u64 = 1 << 14;
/// A build from further ahead would stay the newest of its package for too long.
const MOST_CLOCK_ERROR_MS: u64 = 3_600_000;

impl Entry {
    /// With every text made plain, and every number possible. Nothing, if it cannot have happened.
    pub fn made_safe(self, now_ms: u64) -> Option<Self> {
        let sources = [Source::Nix, Source::Guix, Source::Client];
        sources.iter().find(|source| source.name() == self.source)?;
        let name = label(&self.name);
        let package = match self.package.is_empty() {
            true => String::new(),
            false => label(&Role::of_package(&self.package).package(&name)),
        };
        let from = if self.learned_from.is_empty() { "a file" } else { &self.learned_from };
        (self.ended_ms <= now_ms.saturating_add(MOST_CLOCK_ERROR_MS)).then(|| Self {
            id: 0,
            name,
            package,
            learned_from: label(from),
            wait_ms: self.wait_ms.min(MOST_MS),
            granted_bytes: self.granted_bytes.min(MOST_BYTES),
            offered_bytes: self.offered_bytes.min(MOST_BYTES),
            offered_cores: self.offered_cores.min(MOST_COUNT),
            sample: possible(self.sample),
            profile: Vec::new(),
            observed: None,
            jobs: self.jobs.into_iter().take(JOBS_KEPT).map(possible_job).collect(),
            ..self
        })
    }

    /// Whether it could size a build on another host. A client's names are its own.
    pub fn is_worth_sharing(&self) -> bool {
        self.key().is_some_and(|key| key.owner.is_none()) && self.sample.is_telling()
    }
}

fn possible(it: Sample) -> Sample {
    Sample {
        peak_bytes: it.peak_bytes.min(MOST_BYTES),
        floor_bytes: it.floor_bytes.min(MOST_BYTES),
        job_bytes: it.job_bytes.min(MOST_BYTES),
        tmpfs_bytes: it.tmpfs_bytes.min(MOST_BYTES),
        largest_process_bytes: it.largest_process_bytes.min(MOST_BYTES),
        large_processes: it.large_processes.min(MOST_COUNT),
        took_turns: it.took_turns,
        build_directory_bytes: it.build_directory_bytes.min(MOST_BYTES),
        output_bytes: it.output_bytes.min(MOST_BYTES),
        vms: it.vms.min(MOST_COUNT),
        cores: it.cores.min(MOST_COUNT),
        cpu_ms: it.cpu_ms.min(MOST_MS),
        duration_ms: it.duration_ms.min(MOST_MS),
        frozen_ms: it.frozen_ms.min(MOST_MS),
        alone_ms: it.alone_ms.min(MOST_MS),
        outcome: it.outcome,
    }
}

fn possible_job(JobSample { mut call, mut shape, is_complete }: JobSample) -> JobSample {
    (call.program, call.output) = (label(&call.program), label(&call.output));
    shape.peak_bytes = shape.peak_bytes.min(MOST_BYTES);
    shape.half_way_bytes = shape.half_way_bytes.min(shape.peak_bytes);
    shape.cpu_ms = shape.cpu_ms.min(MOST_MS);
    JobSample { call, shape, is_complete }
}
