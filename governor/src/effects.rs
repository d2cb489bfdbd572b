//! What comes of one step.

use std::time::Duration;

use crate::history::{Entry, Key};
use crate::scheduler::JobGoal;
use crate::{Denial, GrantView, Id, Orders, ProcessIdentity};

#[derive(Debug, Default)]
pub struct Effects {
    pub orders: Orders,
    /// Only if it has changed.
    pub sampling: Option<Sampling>,
    pub job_goals: Vec<(ProcessIdentity, JobGoal)>,
    pub finished: Vec<Entry>,
    /// Builds that should hear of their packages' earlier jobs, which are too many to keep here.
    pub wanted_jobs: Vec<(Id, Key)>,
    pub changes: Vec<Change>,
    /// For the agent's own log.
    pub log: Vec<String>,
    /// One for each `Input::Called`, in their order.
    pub replies: Vec<Reply>,
}

pub type Reply = Result<Option<Issued>, Denial>;

/// What a command to acquire, reserve or renew gets.
#[derive(Clone, Debug, PartialEq)]
pub enum Issued {
    Grant(Id),
    Token(String),
}

/// For those who follow grants.
#[derive(Debug)]
pub enum Change {
    Added(GrantView),
    Updated(GrantView),
    Notice(Id, String),
    Removed(Id),
}

/// What the governor wants of the sampler.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampling {
    /// The longest pause between two checks, while builds of the pool run.
    pub pause: Option<Duration>,
    /// While the host has room, a check that finds the pool far from this size and little changed
    /// needs no sample.
    pub pool_bytes: Option<u64>,
    /// The longest pause between two samples, while there are jobs or a disk could fill.
    pub sample_pause: Option<Duration>,
    /// Builds' files are then worth measuring as often as that can be done.
    pub could_fill_disk: bool,
    /// A new process need be looked at only if it lasts.
    pub expects_tiny_jobs: bool,
    /// Whether something waits for what a build's end will free.
    pub is_room_awaited: bool,
    /// Whether to report `News::WantedBy`.
    pub seeks_other_users: bool,
}
