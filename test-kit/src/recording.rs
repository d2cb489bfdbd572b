//! What the jobs of one real build did. The package benchmark writes these, and the simulator plays them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub struct Batch {
    pub name: &'static str,
    pub packages: &'static [&'static str],
}

pub const BATCHES: [Batch; 4] = [
    Batch { name: "one-large", packages: &["zlib", "hello", "spdlog", "bzip2", "libyaml", "lz4"] },
    Batch { name: "several-large", packages: &["libjsoncpp", "spdlog", "ninja-build", "pugixml"] },
    Batch {
        name: "narrow",
        packages: &["hello", "pugixml", "tinyxml2", "zlib", "libyaml", "bzip2", "lz4"],
    },
    // The policy is never tuned on these.
    Batch { name: "unseen", packages: &["yaml-cpp", "rust-hexyl", "cjson"] },
];

/// The sizes of memory to try, each in tenths of a batch's largest job.
pub const SIZES: [(&str, u64); 3] = [("ample", 200), ("tight", 15), ("scarce", 11)];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recording {
    /// In the order of their starts.
    #[serde(skip)]
    pub jobs: Vec<Job>,
    /// After the last job's start.
    pub other_ms: u64,
    pub floor_mib: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub program: String,
    pub output: String,
    pub can_repeat: bool,
    /// The index of the job that started it, and the CPU time that this one had had by then.
    pub parent: Option<(usize, u64)>,
    /// How many jobs had ended before its start, and how many had once it had.
    pub after: usize,
    pub end_rank: usize,
    /// The CPU time outside jobs since the start of the job before it, and the most memory there.
    pub other_ms: u64,
    pub floor_mib: u64,
    pub cpu_ms: u64,
    /// The most that it has had, after each equal part of its CPU time.
    pub mib: Vec<u64>,
}

impl Batch {
    pub fn mebibytes(&self, tenths: u64) -> u64 {
        let jobs = self.packages.iter().flat_map(|name| Recording::read(name).jobs);
        jobs.map(|job| job.peak_mib()).max().unwrap_or(0) * tenths / 10
    }
}

impl Job {
    fn peak_mib(&self) -> u64 {
        self.mib.last().copied().unwrap_or(0)
    }
}

/// A file has one line for the build, and then one for each job.
fn path_of(package: &str) -> PathBuf {
    format!("{}/../benches/recordings/{package}.jsonl", env!("CARGO_MANIFEST_DIR")).into()
}

impl Recording {
    pub fn read(package: &str) -> Self {
        let text = std::fs::read_to_string(path_of(package)).expect("it has been recorded");
        let (first, rest) = text.split_once('\n').unwrap();
        let jobs = rest.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        Self { jobs, ..serde_json::from_str(first).unwrap() }
    }

    pub fn write(&self, package: &str) {
        let jobs = self.jobs.iter().map(serde_json::to_string);
        let lines = [serde_json::to_string(self)].into_iter().chain(jobs);
        std::fs::write(path_of(package), String::from_iter(lines.map(|it| it.unwrap() + "\n")))
            .unwrap();
    }
}
