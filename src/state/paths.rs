//! Where an agent keeps its things.

use std::path::{Path, PathBuf};

use crate::host;

const SYSTEM_RUNTIME_DIRECTORY: &str = "/run/buildgovernor";
pub const SOCKET_VARIABLE: &str = "BUILDGOVERNOR_SOCKET";

#[derive(Clone, Debug, PartialEq)]
pub struct Paths {
    pub directory: PathBuf,
}

impl Paths {
    pub fn system() -> Self {
        Self { directory: SYSTEM_RUNTIME_DIRECTORY.into() }
    }

    /// Those of a standing agent of this user's own.
    pub fn own() -> Option<Self> {
        if host::is_root() {
            return Some(Self::system());
        }
        let runtime =
            std::env::var_os("XDG_RUNTIME_DIR").filter(|directory| !directory.is_empty())?;
        Some(Self { directory: Path::new(&runtime).join("buildgovernor") })
    }

    pub fn socket(&self) -> PathBuf {
        self.directory.join("socket")
    }

    pub fn gate(&self) -> PathBuf {
        self.directory.join("gate")
    }

    pub fn nix_settings(&self) -> PathBuf {
        self.directory.join("nix.conf")
    }

    /// For a host that leaves `max-jobs` to the agent.
    pub fn nix_job_slots(&self) -> PathBuf {
        self.directory.join("nix-jobs.conf")
    }

    /// Sandboxes get this directory and not the socket in it, so that the socket can be replaced
    /// while they run.
    pub fn control_directory(&self) -> PathBuf {
        self.directory.join("control")
    }

    pub fn build_control(&self) -> PathBuf {
        self.control_directory().join("socket")
    }

    /// For the agent alone.
    pub fn state(&self) -> PathBuf {
        self.directory.join("state")
    }

    pub fn gate_socket(&self) -> PathBuf {
        self.state().join("gate.socket")
    }
}

pub fn usual_history() -> Option<PathBuf> {
    Some(lasting_directory()?.join("history.sqlite"))
}

/// That of a standing agent, which outlives the boot.
pub(super) fn lasting_directory() -> Option<PathBuf> {
    let named = |variable: &str| {
        std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
    };
    let state = match host::is_root() {
        true => PathBuf::from("/var/lib"),
        false => named("XDG_STATE_HOME").or_else(|| Some(named("HOME")?.join(".local/state")))?,
    };
    Some(state.join("buildgovernor"))
}
