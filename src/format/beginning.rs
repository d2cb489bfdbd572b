//! `ID.beginning` under /run: what the next agent needs to restart a build. It has the version of `state`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Stores, converted, stored};
use crate::sandbox::restart as live;

/// In Base64.
type Bytes = String;

stored! { Beginning for Beginning { start: Start, cores: Vec<u32>, last_pid: u32, files: Files }}
stored! { Start for Start {
    program: Bytes, arguments: Bytes, environment: Bytes, directory: PathBuf, user: User,
    traits: BTreeMap<String, String>, input_flags: u32, log_flags: u32, umask: u64, personality: u64,
    blocked_signals: u64, ignored_signals: u64, nice: i32, limits: Vec<(u64, u64)>,
}}
stored! { User for User { uid: u32, gid: u32, groups: Vec<u32> }}
stored! { Files for Files { directories: Vec<Directory>, stamps: Vec<Stamp> }}
stored! { Directory for Directory {
    stamp: Stamp, mode: u32, attribute_bytes: u64, kept: Vec<PathBuf>, given: Vec<Given>,
}}
stored! { Given for Given { name: PathBuf, mode: u32, contents: Bytes }}
stored! { Stamp for Stamp { path: PathBuf, marks: Vec<u64> }}

converted! { Bytes as Vec<u8>:
    |bytes| BASE64_STANDARD.encode(bytes),
    |text| BASE64_STANDARD.decode(text).unwrap_or_default()
}
