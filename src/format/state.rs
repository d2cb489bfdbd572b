//! The files under /run that outlive the agent.
//!
//! A field may be added if it has a default. Any other change needs a new `VERSION`, and a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use governor::Source;
use serde::{Deserialize, Serialize};

use super::{Stores, converted, stored};

mod live {
    pub use governor::feature::{Amounts, Demand, Needs};
    pub use governor::scheduler::{HeldUnit, Holding, Overrides, Prediction, Ticket, Turn};
    pub use governor::{
        DaemonLimits, Origin, ProcessIdentity, Record, Retry, Sharer, Steering, Terms, Workplace,
    };

    pub use crate::cgroup::{Branch, Cgroup, Tree};
    pub use crate::jobserver::{FifoIdentity, FifoRecord};
    pub use crate::sandbox::{Bind, LogIdentity};
    pub use crate::state::{Fittings, HostRecord};
}

pub const VERSION: u32 = 2;
/// Its records have times that count the host's sleep.
pub const FIRST_VERSION: u32 = 1;

type Amounts = BTreeMap<String, u64>;
type Demand = BTreeMap<String, Option<u64>>;

/// `ID.json`
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(flatten)]
    origin: Origin,
    request: Option<Ticket>,
    holding: Option<Holding>,
    #[serde(flatten)]
    terms: Terms,
    sharers: Vec<Sharer>,
    log: Option<LogIdentity>,
    mounts: Vec<Bind>,
    fifos: Vec<FifoRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sharer {
    #[serde(flatten)]
    sandbox: SharingSandbox,
    mounts: Vec<Bind>,
}

stored! { #[serde(default)] Origin for Origin {
    id: u64, name: String, package: Option<String>, variant: u32, source: String, uid: u32, arrived: Duration,
    process: Option<ProcessIdentity>, daemon_limits: DaemonLimits,
    cgroup_owner: Option<(u32, u32)>, token: Option<String>, is_download: bool,
    restart_obstacle: Option<String>, retry: Option<Retry>, workplace: Option<Workplace>,
}}
stored! { Workplace for Workplace { build_directory: PathBuf, disks: [String; 2] }}
stored! { #[serde(default)] Retry for Retry {
    restarts: u64, lost_cpu_time: Duration, reached_bytes: u64, least_bytes: u64,
    most_cores: Option<u64>, least_disk_bytes: [u64; 2], rank: i64,
}}
stored! { #[serde(default)] Terms for Terms {
    memory_offered: Option<u64>, asked: Option<Needs>, overrides: Overrides,
    set_by: Option<u32>, paused_by: Option<u32>,
}}
stored! { #[serde(default)] SharingSandbox for Sharer {
    process: ProcessIdentity, source: String, is_anothers: bool, most_tasks: Option<u64>,
}}
stored! { #[serde(default)] DaemonLimits for DaemonLimits {
    cgroups: Vec<PathBuf>, cores: Vec<u32>, is_restricted: bool, obstacle: Option<String>,
    amounts: BTreeMap<String, Amounts>, most_tasks: Option<u64>,
}}
stored! { #[serde(default)] Ticket for Ticket {
    needs: Needs, estimate: Amounts, expires: Option<Duration>, prediction: Option<Prediction>,
    turn: Turn, waived: Option<Needs>, parent: Option<u64>, awaited_by: Vec<u64>,
    shared_limits: BTreeMap<String, Amounts>, cores: Vec<u32>, may_be_trivial: bool, is_brief: bool,
    is_paused: bool, allowances: BTreeMap<String, Amounts>,
}}
stored! { Needs for Needs { base: Demand, groups: BTreeMap<String, Demand> }}
stored! { #[serde(default)] Prediction for Prediction {
    duration: Option<Duration>, cpu_time: Option<Duration>, time_alone: Option<Duration>,
    job_limit: Option<u64>, largest_job: u64, is_outgrown: bool,
}}
stored! { Turn for Turn {
    user: u32, #[serde(default)] weight: u32, priority: i32, arrived: Duration, rank: i64,
}}
stored! { Holding for Holding {
    groups: BTreeSet<String>, units: Vec<HeldUnit>, cores: Vec<u32>, since: Duration,
}}
stored! { HeldUnit for HeldUnit { feature: String, key: String, group: Option<String> }}
stored! { Overrides for Overrides { lasting: Amounts, passing: BTreeMap<String, (u64, Duration)> }}
stored! { ProcessIdentity for ProcessIdentity { pid: u32, start_ticks: u64 }}
stored! { LogIdentity for LogIdentity { device: u64, inode: u64 }}
stored! { Bind for Bind { source: PathBuf, target: PathBuf, read_only: bool }}
stored! { FifoRecord for FifoRecord { identity: FifoIdentity, issued: u64 }}
stored! { FifoIdentity for FifoIdentity { device: (u32, u32), inode: u64 }}

stored! {
    /// `host.json`
    #[serde(default)]
    HostRecord for HostRecord {
        tree: Option<Tree>, remounting: bool, reconnecting: Vec<ProcessIdentity>,
        #[serde(flatten)] steering: Steering,
        ids_taken: u64,
    }
}
stored! { #[serde(default)] Steering for Steering {
    drained_units: BTreeSet<String>, drained: bool, overrides: Overrides,
    paused: bool, paused_users: BTreeSet<u32>,
}}
stored! { Tree for Tree { given: Cgroup, root: Cgroup }}
stored! { Cgroup for Cgroup { branches: Vec<Branch> }}
stored! { Branch for Branch {
    unified: bool, controllers: Vec<String>, mount_point: PathBuf, directory: PathBuf, name: PathBuf,
}}

impl Stores<(live::Record, live::Fittings)> for Record {
    fn of((mut record, fittings): (live::Record, live::Fittings)) -> Self {
        let live::Fittings { log, mut mounts, fifos, control_token } = fittings;
        let mut mounts_of = |process| Stores::of(mounts.remove(&process).unwrap_or_default());
        // Only a reservation has a token of the one kind, and only processes one of the other.
        record.origin.token = record.origin.token.or(control_token);
        Self {
            mounts: record.origin.process.map(&mut mounts_of).unwrap_or_default(),
            sharers: Vec::from_iter(record.sharers.into_iter().map(|sharer| Sharer {
                mounts: mounts_of(sharer.process),
                sandbox: Stores::of(sharer),
            })),
            origin: Stores::of(record.origin),
            request: Stores::of(record.ticket),
            holding: Stores::of(record.holding),
            terms: Stores::of(record.terms),
            log: Stores::of(log),
            fifos: Stores::of(fifos),
        }
    }

    fn live(self) -> (live::Record, live::Fittings) {
        let mut origin: live::Origin = self.origin.live();
        let (sharers, mounts): (Vec<live::Sharer>, Vec<Vec<live::Bind>>) =
            self.sharers.into_iter().map(|it| (it.sandbox.live(), it.mounts.live())).unzip();
        let own = origin.process.map(|process| (process, self.mounts.live()));
        let fittings = live::Fittings {
            log: self.log.live(),
            mounts: sharers.iter().map(|it| it.process).zip(mounts).chain(own).collect(),
            fifos: self.fifos.live(),
            control_token: origin.token.take_if(|_| origin.process.is_some()),
        };
        let (ticket, holding, terms) =
            (self.request.live(), self.holding.live(), self.terms.live());
        (live::Record { origin, ticket, holding, terms, sharers }, fittings)
    }
}

impl Record {
    /// From `FIRST_VERSION`, on a host that has `slept` this long since boot.
    pub fn migrate(&mut self, slept: Duration) {
        let mut moments: Vec<&mut Duration> = vec![&mut self.origin.arrived];
        moments.extend(self.holding.as_mut().map(|holding| &mut holding.since));
        if let Some(Ticket { turn, expires, .. }) = &mut self.request {
            turn.rank = turn.rank.saturating_sub_unsigned(slept.as_micros() as u64);
            moments.extend(expires.iter_mut().chain([&mut turn.arrived]));
        }
        moments.into_iter().for_each(|moment| *moment = moment.saturating_sub(slept));
    }
}

converted! { Demand as live::Demand: |demand| demand.0, |map| live::Demand(map) }
converted! { Amounts as live::Amounts:
    |amounts| amounts.iter().map(|(name, amount)| (name.to_owned(), amount)).collect(),
    |map| map.into_iter().collect()
}
converted! { String as Source:
    |source| source.name().to_owned(),
    |name| [Source::Nix, Source::Guix, Source::Reservation].into_iter().find(|it| it.name() == name).unwrap_or_default()
}
