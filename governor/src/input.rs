//! Everything that can happen to the governor.

use std::sync::Arc;
use std::time::Duration;

use crate::config::Account;
use crate::health::Vitals;
use crate::history::{Entry, JobSample, Point, Recent, Role, Sample};
use crate::scheduler::{Appetite, Birth, Readings, Space};
use crate::{Caller, Command, DaemonLimits, Host, Id, Origin, ProcessIdentity, Source, Workplace};

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// Since boot, without the host's sleep, in which no build runs or idles.
    pub awake: Duration,
    /// With the sleep, as a person counts.
    pub uptime: Duration,
    pub unix_ms: u64,
}

#[derive(Debug)]
pub enum Input {
    /// Each gets one of `Effects::replies`.
    Called(Caller, Box<Command>),
    /// About once a second while there are builds.
    Tick,
    Surveyed(Arc<Host>),
    /// It comes before each of that user's requests.
    Identified(u32, Account),
    VitalsRead(Vitals),
    HistoryLoaded(Recent),
    /// Builds of other hosts that history did not have.
    Learned(Vec<Entry>),
    /// Replaces the warnings of that topic in `status`.
    Problems(Topic, Vec<String>),
    Sampled(Readings),
    /// What daemons' limits leave to the pool, while all of its builds are under them.
    PoolCapped(Option<u64>),
    /// Those who waited to enter a group have been told that the last gate is gone.
    GateReplaced,
    /// A sandbox has rung the doorbell.
    Arrived(Box<Origin>),
    Build(Id, News),
    /// By its pid.
    Job(u32, JobNews),
}

/// What can happen to one job.
#[derive(Debug)]
pub enum JobNews {
    Born(Id, Box<Birth>),
    /// Something else traces it, or it has a signal to answer.
    CannotBeHeld,
    /// With the CPU time that it had had by then. Nothing, if it is only held.
    Rewound(Option<Duration>),
    Ended,
}

/// What can happen to one build.
#[derive(Debug)]
pub enum News {
    /// Its sandbox has stopped before the builder's first instruction.
    Declared(Box<Declaration>),
    DaemonLimitsRead(Box<DaemonLimits>),
    /// These commands have asked their daemon for what this sandbox builds.
    Awaited(Vec<Id>),
    /// So have these users, through other clients than the one that it is built for.
    WantedBy(Vec<u32>),
    /// It is recorded, is in its cgroup, and has all that it was granted.
    Started,
    DaemonLimitsNotCopied(String),
    /// It cannot go on. This is the whole reason, for its log.
    Failed(String),
    /// A line for its log, unless that is among its last.
    Notice(String),
    /// A group, and the number of the visit. That lasts from its file's first open to the last close.
    Entering(String, u64),
    Left(String),
    /// It uses nothing more of a group that it has left.
    GroupUnused(String, u64),
    Appetite(Appetite),
    /// The answer to `Effects::wanted_jobs`.
    JobsRecalled(Vec<JobSample>),
    /// The kernel of cgroup v1 is about to kill one process, here or nearby. Until that is over the
    /// rest of the build must not run, or it could finish without that process.
    MemoryAlarm(bool),
    OutOfMemory(MemoryKill),
    /// With the reason. The build has not been touched.
    CannotBeRestarted(String),
    SharerEnded(ProcessIdentity),
    LeaseClosed,
    /// It has no processes left that are its own. With what it used, if it ran.
    Ended(Option<Box<(Sample, Vec<Point>)>>),
}

/// In the order in which `status` shows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Host,
    Strangers,
    Configuration,
    History,
}

#[derive(Clone, Debug, Default)]
pub struct Declaration {
    pub source: Source,
    pub needs: Vec<String>,
    /// Who asked the daemon for it.
    pub user: Option<u32>,
    /// The build that has the process which asked, or else the sandbox that has it.
    pub parent: Option<Id>,
    pub parent_sandbox: Option<ProcessIdentity>,
    pub is_recursive: bool,
    pub is_download: bool,
    pub role: Role,
    pub variant: u32,
    /// Whether it says that it is not worth sending to another host.
    pub is_brief: bool,
    pub restart_obstacle: Option<String>,
    /// With the space on each of its disks, which no sample may have had yet.
    pub workplace: Option<(Workplace, [Space; 2])>,
}

/// The process that a client wants confined.
#[derive(Clone, Debug, Default)]
pub struct ClientProcess {
    pub identity: ProcessIdentity,
    /// The build that it is a part of already.
    pub parent: Option<Id>,
    pub daemon_limits: DaemonLimits,
}

#[derive(Clone, Debug, Default)]
pub struct MemoryKill {
    pub victim: String,
    /// Whether the build's own limit was reached, and not the pool's or the host's.
    pub was_at_own_limit: bool,
    /// The kernel of cgroup v1 kills one process, and that of v2 the whole build.
    pub has_spared_first_process: bool,
    pub peak_bytes: u64,
    /// The limit of its daemon that was reached: the cgroup's name, and its memory.
    pub daemon_limit: Option<(String, u64)>,
}
