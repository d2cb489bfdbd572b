//! Who else waits for what a sandbox builds.
//!
//! A worker locks a build's outputs before it starts the sandbox, and another that needs them tries
//! the lock now and then, which leaves no trace. But each worker lists the store paths that it needs
//! in a file named for its pid, to keep them from the garbage collector.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use memchr::memmem;

use super::requester::served_by;
use crate::host::{self, Process};

const LISTS: &str = "temproots";
/// The rest of a longer list is not read.
const MAX_LIST_BYTES: u64 = 16 << 20;

/// What one worker has locked, and where the workers of its store have their lists.
#[derive(Debug, Default)]
pub struct OutputLocks {
    worker: u32,
    outputs: Vec<PathBuf>,
    lists: Option<PathBuf>,
}

/// Another worker of the same store.
pub struct Rival {
    pub user: Option<u32>,
    pub client: Process,
    list: PathBuf,
}

impl OutputLocks {
    pub fn of(worker: &Process) -> Self {
        let mut locks = Self { worker: worker.pid(), ..Self::default() };
        for file in host::entries(worker.proc_path("fd")).flat_map(|link| link.read_link()) {
            if file.extension().is_some_and(|extension| extension == "lock") {
                locks.outputs.push(file.with_extension(""));
            } else if let Some(directory) = file.parent().filter(|it| it.ends_with(LISTS)) {
                locks.lists = Some(directory.to_owned());
            }
        }
        locks
    }

    pub fn rivals(&self) -> impl Iterator<Item = Rival> {
        self.lists.iter().flat_map(host::entries).filter_map(|list| {
            let pid: u32 = list.file_name()?.to_str()?.split('-').next()?.parse().ok()?;
            let worker = Process::open(pid).ok().filter(|_| pid != self.worker)?;
            let (user, client) = served_by(worker);
            Some(Rival { user, client, list })
        })
    }

    /// The hashes of the locked outputs of one sandbox, whose derivation is called `name`.
    pub fn hashes_of(&self, sandbox: &Process, name: &str) -> Vec<&str> {
        let environment = sandbox.read("environ").unwrap_or_default();
        let all = || self.outputs.iter().filter_map(|output| hash_and_name(output));
        let is_stated =
            |(hash, _): &(&str, &str)| memmem::find(&environment, hash.as_bytes()).is_some();
        let stated: Vec<&str> = all().filter(is_stated).map(|(hash, _)| hash).collect();
        if !stated.is_empty() {
            return stated;
        }
        // Structured attributes keep the outputs out of the environment.
        let is_named = |(_, rest): &(&str, &str)| rest.split(".drv").next() == Some(name);
        all().filter(is_named).map(|(hash, _)| hash).collect()
    }
}

impl Rival {
    /// The hashes of the store paths that it needs.
    pub fn wanted(&self) -> BTreeSet<String> {
        let bytes = host::read_up_to(&self.list, MAX_LIST_BYTES).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let paths = text.split('\0').filter_map(|path| hash_and_name(Path::new(path)));
        paths.map(|(hash, _)| hash.to_owned()).collect()
    }
}

fn hash_and_name(store_path: &Path) -> Option<(&str, &str)> {
    store_path.file_name()?.to_str()?.split_once('-')
}
