//! What should be true of the builds. The enforcer compares it with what is, and repairs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::device::{Access, GrantedNode};
use crate::{GrantFile, Id, Location, Record, Retry, Steering};

/// Those of one step. They are carried out in this order.
#[derive(Debug, Default, PartialEq)]
pub struct Orders {
    /// Only if it has changed.
    pub host: Option<HostTarget>,
    /// For the sandboxes' own logs.
    pub lines: Vec<(Id, String)>,
    /// For their clients as well, since `guix build` shows no log by default.
    pub reasons_for_kills: Vec<(Id, String)>,
    /// Builds that nothing should be left of.
    pub ended: Vec<Id>,
    /// Those that may have changed. One that gives something up is before one that takes it.
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// It is stored before the goal is acted on.
    pub record: Record,
    pub goal: Goal,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    /// The sandbox sets itself up, and stops before the builder's first instruction.
    Catch,
    /// A sandbox is frozen. A client waits by itself.
    Wait,
    /// It is granted, and has no processes.
    Count,
    Run(Box<Confinement>),
    /// The sandbox runs as a part of `parent`, or else in its daemon's cgroup.
    Join {
        parent: Id,
        stays_with_daemon: bool,
        build_cores: Option<u64>,
    },
    Kill,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Confinement {
    pub limits: Limits,
    pub access: Access,
    pub grant_file: GrantFile,
    /// The most that a sandbox's `NIX_BUILD_CORES` may be when it starts.
    pub build_cores: Option<u64>,
    /// Where the kernel must kill and could choose, it takes this one first.
    pub dies_first: bool,
    /// 0 until it has been given any.
    pub job_slots: u64,
    /// The answer to the latest visit to each group.
    pub entrances: BTreeMap<String, (u64, Entrance)>,
    pub left_groups: Vec<LeftGroup>,
    pub is_frozen: bool,
    pub is_swapped_out: bool,
    /// For a build that declares no memory. It leaves swap alone.
    pub kill_limit: Option<u64>,
    /// The governor kills it past this, so a quota only keeps it from going far in the meantime.
    pub disk_cap: Option<u64>,
    /// Its sandbox is to be made as new, and to arrive again with this.
    pub restart: Option<Retry>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    /// Empty if it may use all.
    pub allowed_cores: Vec<u32>,
    /// Those that it sees, if they are fewer. It may move to others, as test suites and MPI
    /// launchers do.
    pub cores: Vec<u32>,
    /// How many it may keep busy, whichever they are.
    pub cpu_quota: Option<u64>,
    /// Whether those are its own.
    pub owns_cores: bool,
    pub cpu_weight: u64,
    /// Processes and threads.
    pub tasks: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entrance {
    Inside,
    MustWait,
    Barred,
}

/// A group that the build has left. It keeps the group until it uses none of this.
#[derive(Clone, Debug, PartialEq)]
pub struct LeftGroup {
    pub name: String,
    pub visit: u64,
    /// For a proxied node, `handles` is how many may stay open.
    pub nodes: Vec<GrantedNode>,
    /// Its cap without the group, if that is lower.
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostTarget {
    pub steering: Steering,
    /// Absent while the pool is empty. It then keeps its old limit, which spares a declared build
    /// the wait for reclaim.
    pub pool: Option<Pool>,
    /// For each copy of a daemon's cgroup: where it is, and what it and those around it copy.
    pub copies: BTreeMap<(Location, Vec<PathBuf>), Tenants>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pool {
    pub memory_bytes: Option<u64>,
    /// Past this the kernel should slow its builds down. It is set only while one can be restarted.
    pub tripwire_bytes: Option<u64>,
    pub cpu_weight: u64,
}

/// What the builds in a copy have together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tenants {
    pub memory_bytes: u64,
    pub cpu_weight: u64,
    pub are_whole_pool: bool,
}
