//! What must outlive the agent. The program stores these in formats of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use crate::feature::{Amounts, MEM, Needs};
use crate::history::Key;
use crate::scheduler::{Holding, Overrides, Ticket};
use crate::{Id, Source};

/// One build, as the next governor needs to know it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub origin: Origin,
    /// Absent while a sandbox is being set up.
    pub ticket: Option<Ticket>,
    /// Present once it is admitted.
    pub holding: Option<Holding>,
    pub terms: Terms,
    pub sharers: Vec<Sharer>,
}

/// Where a build came from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub id: Id,
    pub name: String,
    /// Its name in history, if it is sized from that.
    pub package: Option<String>,
    pub variant: u32,
    pub source: Source,
    /// The caller's, or the daemon's.
    pub uid: u32,
    pub arrived: Duration,
    /// Its first process. Absent for a grant that only counts.
    pub process: Option<ProcessIdentity>,
    pub daemon_limits: DaemonLimits,
    /// For a `uid-range` build, which manages cgroups of its own: the ids of its root user.
    pub cgroup_owner: Option<(u32, u32)>,
    /// The secret that claims a reservation.
    pub token: Option<String>,
    /// Whether its daemon checks its output against a hash, and so lets it use the network.
    pub is_download: bool,
    /// What was found in its sandbox that keeps it from being restarted.
    pub restart_obstacle: Option<String>,
    /// Absent on its first try.
    pub retry: Option<Retry>,
    /// Only a sandbox has one, since only its files are all its own.
    pub workplace: Option<Workplace>,
}

/// Where a sandbox writes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workplace {
    /// As the sandbox sees it.
    pub build_directory: PathBuf,
    /// The host's mount points of the file systems that have that and its outputs. They may be one.
    pub disks: [String; 2],
}

/// What a build that was restarted brings to its next try.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Retry {
    pub restarts: u64,
    pub lost_cpu_time: Duration,
    /// What the last try had, and the least estimate for this one.
    pub reached_bytes: u64,
    pub least_bytes: u64,
    pub most_cores: Option<u64>,
    /// In the order of `Workplace::disks`.
    pub least_disk_bytes: [u64; 2],
    /// Its place in line.
    pub rank: i64,
}

/// What has been promised or done to a build since it was admitted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    /// The largest offer of memory. A smaller one later takes nothing from it.
    pub memory_offered: Option<u64>,
    /// Its needs before any override was added to them.
    pub asked: Option<Needs>,
    pub overrides: Overrides,
    pub set_by: Option<u32>,
    pub paused_by: Option<u32>,
}

/// Another sandbox that shares a build's grant.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sharer {
    pub process: ProcessIdentity,
    pub source: Source,
    /// Whether a user other than the grant's asked for it.
    pub is_anothers: bool,
    /// Its daemon's limit on processes and threads.
    pub most_tasks: Option<u64>,
}

/// What an operator has done to the offer, and who has paused all builds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    pub drained: bool,
    pub paused: bool,
    pub paused_users: BTreeSet<u32>,
    pub drained_units: BTreeSet<String>,
    pub overrides: Overrides,
}

/// Enough to find the same process again after a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessIdentity {
    pub pid: u32,
    pub start_ticks: u64,
}

/// What binds a build's daemon, and so must bind the build.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DaemonLimits {
    /// The cgroups around it that have limits, outermost first.
    pub cgroups: Vec<PathBuf>,
    /// Empty if it may run on all of ours.
    pub cores: Vec<u32>,
    /// Whether anything binds it but what systemd gives to every service.
    pub is_restricted: bool,
    /// Why the build must stay in the daemon's cgroup.
    pub obstacle: Option<String>,
    /// The `cpu` and `mem` of each of `cgroups`, by name.
    pub amounts: BTreeMap<String, Amounts>,
    pub most_tasks: Option<u64>,
}

/// Where a build's cgroup is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Location {
    Lobby,
    /// Beside the pool.
    Own,
    Pool,
    /// Back in its daemon's cgroup, which is not ours.
    Daemon,
}

impl Record {
    pub fn location(&self) -> Option<Location> {
        self.origin.location(self.holding.as_ref().and(self.ticket.as_ref()))
    }
}

impl Origin {
    /// `granted` is its ticket, once it is admitted. A client's process is not ours before that.
    pub fn location(&self, granted: Option<&Ticket>) -> Option<Location> {
        match granted {
            _ if self.process.is_none() => None,
            // It cannot move later, since its cgroup becomes the root of its cgroup namespace.
            _ if self.cgroup_owner.is_some() => Some(Location::Own),
            None => self.source.is_sandbox().then_some(Location::Lobby),
            Some(_) if self.daemon_limits.obstacle.is_some() => Some(Location::Daemon),
            Some(ticket) if ticket.needs.base.amount(MEM).is_some() => Some(Location::Own),
            Some(_) => Some(Location::Pool),
        }
    }

    /// `user` asked for it.
    pub fn key(&self, user: u32) -> Option<Key> {
        let key = Key::new(self.source.name(), user, self.package.as_ref()?);
        Some(Key { variant: self.variant, ..key })
    }

    pub fn has_token(&self, offered: &str) -> bool {
        self.token.as_ref().is_some_and(|own| crate::text::is_same_secret(own, offered))
    }
}

impl DaemonLimits {
    pub const FIREWALL: &str = "the firewall may have rules for its daemon's cgroup";
}
