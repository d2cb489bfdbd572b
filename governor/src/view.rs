//! The governor's state as others see it. `Status` and `GrantFile` are public JSON formats, so their
//! names are fixed, and nothing that decides is built on them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::feature::Amounts;
use crate::{Id, ONLY_OBSERVING, Source};

pub const FORMAT: u32 = 1;

/// Names a grant's directory to a command under `run`.
pub const DIRECTORY_VARIABLE: &str = "BUILDGOVERNOR_DIR";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Waiting,
    Granted,
    Ended,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            State::Waiting => "waiting",
            State::Granted => "granted",
            State::Ended => "ended",
        }
    }
}

/// What a build is doing, where `State` says only whether it has its grant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    #[default]
    Running,
    Starting,
    Ending,
    /// A lease or a reservation, which has no processes.
    Holding,
    Restarting,
    /// For want of memory or disk.
    Frozen,
    Paused,
    Waiting,
}

impl fmt::Display for Activity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostView {
    pub capacity: Amounts,
    pub remaining: Amounts,
    /// Those that are offered without a count.
    pub features: Vec<String>,
    /// The totals, whatever is set, drained or missing for now.
    pub offer: Vec<String>,
    pub groups: Vec<String>,
    pub running: u32,
    pub waiting: u32,
    pub load: f64,
    pub overload_threshold: Option<f64>,
    pub overloaded: bool,
    pub free_disk: u64,
    pub minimum_free_disk: u64,
    pub pressure: BTreeMap<String, f64>,
    pub speed: f64,
    pub accepting: bool,
    /// Why it is not accepting.
    pub reason: String,
    pub drained: bool,
    /// By `pause` with no name, from root.
    pub paused: bool,
    pub stopped_daemons: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantView {
    pub id: Id,
    pub name: String,
    pub source: Source,
    pub uid: u32,
    /// Who asked for it, where `uid` may be a daemon's.
    #[serde(default)]
    pub user: u32,
    pub state: State,
    #[serde(default)]
    pub activity: Activity,
    pub age_seconds: u64,
    pub needs: Vec<String>,
    pub held: Amounts,
    pub estimated: Vec<String>,
    pub groups: Vec<String>,
    pub units: BTreeMap<String, Vec<u32>>,
    pub handles: BTreeMap<String, u32>,
    /// Its job slots; 0 if it has no running processes.
    pub jobs: u64,
    pub paused: bool,
    pub overrides: Vec<String>,
    pub reason: String,
    /// What it waits for, in a word or two.
    #[serde(default)]
    pub cause: String,
    pub environment: BTreeMap<String, String>,
    /// 1 for the first in line; 0 once it is admitted.
    #[serde(default)]
    pub place: u32,
    /// Of its earlier tries.
    #[serde(flatten)]
    pub restarts: RestartsView,
    /// Absent unless it has running processes.
    #[serde(default)]
    pub usage: Option<UsageView>,
    /// Absent unless it is in line.
    #[serde(default)]
    pub wait: Option<WaitView>,
}

impl GrantView {
    pub fn seconds_left(&self) -> Option<u64> {
        let of_waiter = self.wait.as_ref().and_then(|wait| wait.seconds_left);
        of_waiter.or_else(|| self.usage.as_ref()?.seconds_left)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitView {
    pub wanted: Amounts,
    pub seconds_to_start: Option<u64>,
    /// Until it has ended.
    pub seconds_left: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RestartsView {
    #[serde(rename = "restarts")]
    pub count: u64,
    pub lost_cpu_seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageView {
    pub memory_bytes: u64,
    pub peak_bytes: u64,
    pub cores: f64,
    pub running_seconds: u64,
    /// By its history, and what runs beside it.
    pub seconds_left: Option<u64>,
    /// For want of memory or disk.
    pub frozen: bool,
    #[serde(default)]
    pub running_jobs: usize,
    #[serde(default)]
    pub held_jobs: usize,
    #[serde(default)]
    pub disk_bytes: u64,
    #[serde(default)]
    pub vms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnitView {
    pub feature: String,
    pub index: usize,
    pub nodes: Vec<PathBuf>,
    pub state: String,
    pub holder: Option<Id>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    #[serde(flatten)]
    pub host: HostView,
    pub overrides: Vec<String>,
    /// Since the agent started.
    #[serde(flatten)]
    pub restarts: RestartsView,
    pub daemon_uids: Vec<u32>,
    /// Those who have paused all of their own builds.
    #[serde(default)]
    pub paused_users: Vec<u32>,
    pub unenforced: Vec<String>,
    /// What is wrong with the host.
    #[serde(default)]
    pub troubles: Vec<String>,
    /// Until all that runs and waits has ended, with a guess for those that have no history.
    #[serde(default)]
    pub seconds_left: Option<u64>,
    #[serde(default)]
    pub without_history: usize,
    pub units: Vec<UnitView>,
    pub grants: Vec<GrantView>,
}

impl Status {
    pub fn is_observing(&self) -> bool {
        self.unenforced.iter().any(|warning| warning == ONLY_OBSERVING)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantFile {
    pub version: u32,
    pub id: Id,
    pub name: String,
    pub needs: Vec<String>,
    pub held: Amounts,
    pub groups: Vec<String>,
    pub devices: BTreeMap<String, Vec<PathBuf>>,
    pub environment: BTreeMap<String, String>,
    /// It is not held to its needs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observed: bool,
}

/// What has been said about one build.
#[derive(Clone, Debug, PartialEq)]
pub struct Story {
    pub id: Id,
    pub name: String,
    pub state: State,
    pub lines: Vec<String>,
}
