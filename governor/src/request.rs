//! What is asked of the governor, by whom, and the ways in which it says no.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::feature::FeatureError;
use crate::history::Role;
use crate::{ClientProcess, Id};

/// What a sandbox, a command or a reservation asks for, in the words that it came in.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub name: Option<String>,
    pub needs: Vec<String>,
    /// The needs are a derivation's features, some of which are only its daemon's business.
    pub is_derivation: bool,
    pub role: Role,
    /// Amounts to wait for, which never refuse or cap it.
    pub hints: Vec<String>,
    /// A group to be inside from start to end.
    pub group: Option<String>,
    /// The token of a reservation to claim.
    pub reservation: Option<String>,
    pub must_not_wait: bool,
    /// Set if its name is no guide to its size, so that history is neither used nor added to.
    pub must_not_learn: bool,
    /// Of a reservation. Asking again with the same key renews it, and takes no more.
    pub key: Option<String>,
    pub lifetime: Duration,
}

/// Everything that a client can have changed.
#[derive(Clone, Debug)]
pub enum Command {
    /// With the id for the new grant. With no process, that grant only counts.
    Acquire(Id, Request, Option<ClientProcess>),
    /// With its id, and a random secret to start its token.
    Reserve(Id, Request, String),
    /// Gives the reservation with this token a new id and lifetime. A lifetime of zero ends it.
    Renew(Id, String, Duration),
    /// Amounts, and how long they last. No amounts at all go back to the configuration.
    SetOffer(Vec<String>, Option<Duration>),
    /// The unit of this name, or else the whole host. False returns it to service.
    Drain(Option<String>, bool),
    /// As `SetOffer`, for one build.
    Resize(Id, Vec<String>, Option<Duration>),
    /// False resumes it.
    Pause(Id, bool),
    /// The caller's builds, or for the operator the host, with those that have yet to start.
    PauseAll(bool),
    Cancel(Id),
}

/// The serialised names are public, in `Status`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Nix,
    Guix,
    #[default]
    Client,
    Reservation,
}

/// As the kernel, the bus and the user database report it.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    /// Root, or whoever runs an agent that is not root's.
    pub is_operator: bool,
    /// In `acquire_group` or `acquire_users`.
    pub is_acquirer: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("can never run here: {0}")]
    Never(String),
    #[error("{0}")]
    Busy(String),
    #[error("there is no grant {0}")]
    NoSuchGrant(Id),
    #[error("{0}")]
    Failed(String),
    #[error("the agent is stopping")]
    Stopping,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Now,
    Later(String),
    Never(String),
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Source::Nix => "nix",
            Source::Guix => "guix",
            Source::Client => "client",
            Source::Reservation => "reservation",
        }
    }

    pub fn is_sandbox(self) -> bool {
        matches!(self, Source::Nix | Source::Guix)
    }
}

impl Caller {
    /// What has no `owner` is the operator's.
    pub(crate) fn may_steer(&self, owner: Option<u32>) -> Result<(), Denial> {
        if self.is_operator || owner == Some(self.uid) {
            return Ok(());
        }
        Err(Denial::Forbidden("only root may steer the host, or another user's build".to_owned()))
    }
}

impl From<FeatureError> for Denial {
    fn from(error: FeatureError) -> Self {
        Denial::Invalid(error.to_string())
    }
}

impl From<std::io::Error> for Denial {
    fn from(error: std::io::Error) -> Self {
        Denial::Failed(error.to_string())
    }
}
