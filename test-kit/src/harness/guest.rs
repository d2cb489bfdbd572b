//! The two systems that the tests run on.

use std::fmt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Guest {
    /// Debian sid: cgroup v2, a recent Nix, and Guix.
    Current,
    /// Debian 12: hybrid cgroup v1 and Nix 2.8.
    Old,
}

impl Guest {
    pub const BOTH: [Guest; 2] = [Guest::Current, Guest::Old];

    /// The guest that the calling case is running in.
    pub fn here() -> Guest {
        if Path::new("/sys/fs/cgroup/unified").exists() { Guest::Old } else { Guest::Current }
    }
}

impl fmt::Display for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Guest::Current => "current",
            Guest::Old => "old",
        })
    }
}
