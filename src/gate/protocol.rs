//! What the agent and the gate say to each other: one JSON value a line. The two may be of
//! different versions, so these types are kept apart from the governor's.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::format::state::Tree;
use crate::format::{Stores, stored};

mod live {
    pub use governor::device::{DeviceNumber, GrantedNode};
}

/// An agent replaces a running gate that has another version. This must also change with the layout
/// of the cgroups, and with the format of the records, which the gate's caretaker reads.
pub(super) const VERSION: u32 = 2;

/// How long the agent may be away before a caretaker comes. Long enough for a restart, and short
/// enough for a waiting build's `max-silent-time`.
pub(super) const GRACE: Duration = Duration::from_secs(15);
/// How long a sandbox may wait at the doorbell. By then a hung agent has died, and been replaced.
pub(super) const LONGEST_RING: Duration = Duration::from_secs(50);

/// The gate's first line on each connection. Every version must be able to read it.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Greeting {
    pub version: u32,
    pub pid: u32,
    pub mount_error: Option<String>,
    pub holds_rings: bool,
}

/// Three are answered:
/// - `Listen`, with reports on this connection, starting with what is still true from before.
/// - `Sync`, with an empty line.
/// - `Ring`, which comes from the stand-in of an earlier gate, with whether the sandbox may go on.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Command {
    Configure { tree: Tree, is_closed_when_stopped: bool },
    Listen,
    Sync,
    Ring { pid: u32 },
    Publish(Directory),
    Withdraw { id: u64 },
    Jobs { id: u64, count: u64 },
    Answer { ring: u64, proceed: bool },
    Entrance { id: u64, group: String, visit: u64, entrance: Entrance },
}

/// A visit lasts from the first open of a group's file to its last close.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Rang { ring: u64, pid: u32 },
    Entering { id: u64, group: String, visit: u64 },
    Left { id: u64, group: String },
    UnknownGroup { id: u64, name: String },
    ProxyHandles { id: u64, feature: String, open: u64 },
    ProxyFull { id: u64, feature: String, limit: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entrance {
    Inside,
    MustWait,
    Barred,
}

/// What one grant's directory shows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directory {
    pub id: u64,
    pub grant_file: String,
    pub nodes: Vec<GrantedNode>,
    pub groups: Vec<String>,
}

stored! { GrantedNode for GrantedNode {
    feature: String, path: PathBuf, number: DeviceNumber, handles: Option<u64>,
}}
stored! { #[derive(Copy, Eq, PartialOrd, Ord)] DeviceNumber for DeviceNumber {
    block: bool, major: u32, minor: u32,
}}

impl GrantedNode {
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

pub(super) fn line(message: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(message)?;
    bytes.push(b'\n');
    Ok(bytes)
}
