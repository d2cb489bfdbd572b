//! What one build used, and how it ended.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    /// The most memory that could not be reclaimed.
    pub peak_bytes: u64,
    /// The most that it used outside its jobs, and its largest job. With no job, the first is unused.
    pub floor_bytes: u64,
    pub job_bytes: u64,
    /// At about the floor's peak: what was in a tmpfs, the largest process, and how many were large.
    pub tmpfs_bytes: u64,
    pub largest_process_bytes: u64,
    pub large_processes: u64,
    /// Whether some of those were frozen before they had their full size.
    /// Only rows from history of format 1 can have it.
    pub took_turns: bool,
    /// The most that it held in its build directory and in its outputs.
    pub build_directory_bytes: u64,
    pub output_bytes: u64,
    /// The most VMs that it had at once.
    pub vms: u64,
    /// The cores that it was given.
    pub cores: u64,
    /// Without what rewinds threw away, which the next build need not do.
    pub cpu_ms: u64,
    /// From admission to the end, and the part of that in which it was frozen.
    pub duration_ms: u64,
    pub frozen_ms: u64,
    /// How long it would have taken with the host to itself, or 0 if that was not measured.
    pub alone_ms: u64,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    Failed,
    OutOfMemory,
    /// For want of memory or disk. Its next try is another build.
    Restarted,
    /// Cancelled, or killed for another reason.
    Stopped,
    /// It left the line: it was cancelled or refused there, or its client gave up.
    NeverStarted,
    /// The kernel did not say how, as when a daemon kills a build and collects it at once.
    #[default]
    Ended,
}

impl Outcome {
    pub const ALL: [Self; 7] = [
        Self::Succeeded,
        Self::Failed,
        Self::OutOfMemory,
        Self::Restarted,
        Self::Stopped,
        Self::NeverStarted,
        Self::Ended,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Outcome::Succeeded => "succeeded",
            Outcome::Failed => "failed",
            Outcome::OutOfMemory => "out-of-memory",
            Outcome::Restarted => "restarted",
            Outcome::Stopped => "stopped",
            Outcome::NeverStarted => "never-started",
            Outcome::Ended => "ended",
        }
    }

    /// A name from a later version is an end of unknown kind.
    pub fn named(name: &str) -> Self {
        Self::ALL.into_iter().find(|outcome| outcome.name() == name).unwrap_or_default()
    }
}

impl Sample {
    /// Only a success is. Any other build may have been cut short before its peak.
    pub fn is_complete(&self) -> bool {
        self.outcome == Outcome::Succeeded
    }

    /// The same sample, with only the memory that it used outside its jobs.
    pub fn floor(&self) -> Self {
        Self {
            peak_bytes: if self.job_bytes > 0 { self.floor_bytes } else { self.peak_bytes },
            ..*self
        }
    }

    pub fn time_alone_ms(&self) -> u64 {
        if self.alone_ms > 0 {
            self.alone_ms
        } else {
            self.duration_ms.saturating_sub(self.frozen_ms)
        }
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.outcome == Outcome::OutOfMemory
    }
}
