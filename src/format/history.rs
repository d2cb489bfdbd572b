//! Finished builds: the rows of the database, and the public JSON of `history --json`.

use governor::history::Outcome;
use serde::{Deserialize, Serialize};

use super::{Stores, converted, stored};

mod live {
    pub use governor::history::{Entry, JobSample, Point, Sample, Shape, Shortages, Spell};
    pub use governor::tool::Call;
}

const PAGE_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub version: u32,
    pub builds: Vec<Entry>,
}

/// A part of an export. `next` is where the next begins, and is `newest` in the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    #[serde(flatten)]
    pub page: Page,
    pub next: u64,
    pub newest: u64,
}

stored! { Entry for Entry {
    id: u64, name: String, package: String, source: String, user: u32, ended_ms: u64, wait_ms: u64,
    granted_bytes: u64, was_declared: bool, offered_bytes: u64, offered_cores: u64,
    #[serde(flatten)] sample: Sample,
    profile: Vec<(u64, u64, u64)>,
    #[serde(default)] variant: u32,
    #[serde(default)] learned_from: String,
    #[serde(default)] jobs: Vec<Job>,
    #[serde(default)] observed: Option<Shortages>,
}}

stored! { Shortages for Shortages { memory: Vec<Spell>, cores: Vec<Spell> }}
stored! { Spell for Spell { from_ms: u64, to_ms: u64, total: u64, own: u64 }}

stored! { Job for JobSample {
    #[serde(flatten)] call: Call, #[serde(flatten)] shape: Shape, #[serde(default)] is_complete: bool,
}}
stored! { Call for Call { program: String, output: String }}
stored! { Shape for Shape { peak_bytes: u64, half_way_bytes: u64, cpu_ms: u64 }}

stored! { Sample for Sample {
    peak_bytes: u64, tmpfs_bytes: u64, largest_process_bytes: u64, large_processes: u64,
    #[serde(default)] floor_bytes: u64, #[serde(default)] job_bytes: u64,
    #[serde(default)] build_directory_bytes: u64, #[serde(default)] output_bytes: u64,
    #[serde(default)] vms: u64, #[serde(default)] alone_ms: u64,
    was_thinned = took_turns: bool,
    cores: u64, cpu_ms: u64, duration_ms: u64, frozen_ms: u64, outcome: String,
}}

impl Page {
    pub fn of(builds: Vec<live::Entry>) -> Self {
        Self { version: PAGE_VERSION, builds: Stores::of(builds) }
    }

    /// For JSON from elsewhere, whose builds are still to be made safe.
    pub fn parse(json: &str) -> anyhow::Result<Vec<live::Entry>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let wrong = |error: serde_json::Error| {
            let why = governor::text::label(&error.to_string());
            anyhow::anyhow!("it is not what `history --export` prints: {why}")
        };
        let json = json.trim_start_matches('\u{feff}');
        let Versioned { version } = serde_json::from_str(json).map_err(wrong)?;
        anyhow::ensure!(
            version == PAGE_VERSION,
            "it has version {version}, and this program reads {PAGE_VERSION}; upgrade it"
        );
        Ok(serde_json::from_str::<Self>(json).map_err(wrong)?.builds.live())
    }
}

converted! { (u64, u64, u64) as live::Point: |it| (it.0, it.1, it.2), |it| live::Point(it.0, it.1, it.2) }
converted! { String as Outcome: |outcome| outcome.name().to_owned(), |name| Outcome::named(&name) }

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_exports() {
        governor::fuzz::text(&[include_str!("../../tests/data/history-1/page.json")], |json| {
            let entries = Page::parse(json);
            for entry in entries.iter().flatten().filter_map(|it| it.clone().made_safe(1 << 41)) {
                governor::fuzz::assert_plain(&entry.package);
            }
            governor::fuzz::accepted(entries)
        });
    }
}
