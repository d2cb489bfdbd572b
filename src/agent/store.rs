//! What outlives the agent: small JSON files under /run, each replaced whole.
//!
//! Every file carries `VERSION`. A field may be added if it has a default; any other change needs
//! a new version and a migration. A file that cannot be read is set aside, never deleted.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use governor::scheduler::{Id, Overrides};
use rustix::fs::{FlockOperation, flock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::Paths;
use super::build::Record;
use crate::cgroup::Tree;
use crate::host::{self, AtPath, ProcessIdentity};

const VERSION: u32 = 2;
/// Its records have times that count the host's sleep.
const FIRST_VERSION: u32 = 1;
const HOST_FILE: &str = "host.json";
/// Ids are taken in blocks, so that most requests need not write `HOST_FILE`.
const ID_BLOCK: Id = 100;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct HostRecord {
    pub tree: Option<Tree>,
    /// A gate has been started, and builds or guix-daemon may still have the last one's mounts.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub remounting: bool,
    /// Guix daemons that are between two gates, when no mount shows that they are governed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reconnecting: Vec<ProcessIdentity>,
    pub drained_units: BTreeSet<String>,
    pub drained: bool,
    pub overrides: Overrides,
    ids_taken: Id,
}

pub(super) struct Store {
    directory: PathBuf,
    host: HostRecord,
    last_id: Id,
    _lock: File,
}

impl Store {
    pub fn open(paths: &Paths) -> Result<Self> {
        let directory = paths.state();
        host::make_directory(&paths.directory, 0o755).at(&paths.directory)?;
        host::make_directory(&directory, 0o700).at(&directory)?;
        let lock = File::create(directory.join("lock")).at(&directory)?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            bail!(
                "another agent is running in {}; stop it first, or start a private one with `daemon -- CMD`",
                paths.directory.display()
            );
        }
        let host_file = directory.join(HOST_FILE);
        let stored = host_file.exists().then(|| read_or_set_aside(&host_file)).flatten();
        let host: HostRecord = stored.map(|stored| stored.contents).unwrap_or_default();
        let mut store = Self { directory, last_id: host.ids_taken, host, _lock: lock };
        store.last_id = store.record_files().map(|(id, _)| id).fold(store.last_id, Id::max);
        Ok(store)
    }

    pub fn host(&self) -> &HostRecord {
        &self.host
    }

    pub fn update_host(&mut self, change: impl FnOnce(&mut HostRecord)) {
        change(&mut self.host);
        write(&self.directory.join(HOST_FILE), &self.host);
    }

    pub fn next_id(&mut self) -> Id {
        self.last_id += 1;
        let id = self.last_id;
        if id > self.host.ids_taken {
            self.update_host(|host| host.ids_taken = id + ID_BLOCK - 1);
        }
        id
    }

    pub fn has_records(&self) -> bool {
        self.record_files().next().is_some()
    }

    /// Oldest first.
    pub fn records(&self) -> Vec<Record> {
        let slept = host::uptime().saturating_sub(host::now());
        let stored = self.record_files().filter_map(|(_, path)| read_or_set_aside(&path));
        let mut records: Vec<Record> = stored.map(|stored| migrate(stored, slept)).collect();
        records.sort_by_key(|record| record.id);
        records
    }

    pub fn save(&self, record: &Record) {
        write(&self.record_path(record.id), record);
    }

    pub fn forget(&self, id: Id) {
        for path in [self.record_path(id), self.lease_path(id)] {
            let _ = fs::remove_file(path);
        }
    }

    /// Drafts and leases that an agent had made when it died, and had not recorded yet.
    pub fn remove_orphans(&self) {
        for path in
            fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|it| it.path())
        {
            let is = |kind: &str| path.extension().is_some_and(|extension| extension == kind);
            if is("new") || (is("lease") && !path.with_extension("json").exists()) {
                let _ = fs::remove_file(path);
            }
        }
    }

    pub fn lease_path(&self, id: Id) -> PathBuf {
        self.directory.join(format!("{id}.lease"))
    }

    fn record_path(&self, id: Id) -> PathBuf {
        self.directory.join(format!("{id}.json"))
    }

    fn record_files(&self) -> impl Iterator<Item = (Id, PathBuf)> + use<> {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| {
            Some((entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok()?, entry.path()))
        })
    }
}

/// A full /run must not stop builds, though it costs them the protection against a restart.
fn write(path: &Path, contents: &impl Serialize) {
    let bytes =
        serde_json::to_vec(&Versioned { version: VERSION, contents }).map_err(std::io::Error::from);
    if let Err(error) = bytes.and_then(|bytes| host::replace_file(path, &bytes, 0o600)) {
        warn!("cannot write {}, so a restart may lose track of a build: {error}", path.display());
    }
}

fn migrate(Versioned { version, mut contents }: Versioned<Record>, slept: Duration) -> Record {
    if version == FIRST_VERSION {
        contents.set_back(slept);
    }
    contents
}

fn read_or_set_aside<T: DeserializeOwned>(path: &Path) -> Option<Versioned<T>> {
    let read = || -> Result<Versioned<T>> {
        let stored: Versioned<serde_json::Value> = serde_json::from_slice(&fs::read(path)?)?;
        ensure!(
            (FIRST_VERSION..=VERSION).contains(&stored.version),
            "it has format {}, and this agent reads up to {VERSION}",
            stored.version
        );
        let contents: T =
            serde_json::from_value(stored.contents).context("its contents are damaged")?;
        Ok(Versioned { version: stored.version, contents })
    };
    let aside = path.with_extension("unreadable");
    let set_aside = |error: &anyhow::Error| {
        warn!("cannot use {}: {error:#}; moving it to {}", path.display(), aside.display());
        let _ = fs::rename(path, &aside);
    };
    read().inspect_err(set_aside).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use governor::feature::{GIB, Needs};

    fn paths() -> (tempfile::TempDir, Paths) {
        let directory = tempfile::tempdir().unwrap();
        let paths = Paths { directory: directory.path().to_owned() };
        fs::create_dir(paths.state()).unwrap();
        (directory, paths)
    }

    #[test]
    fn format_1_opens_whole() {
        let (_directory, paths) = paths();
        let files = [
            ("7.json", include_str!("../../tests/data/state-1/7.json")),
            (HOST_FILE, include_str!("../../tests/data/state-1/host.json")),
        ];
        files.iter().for_each(|(name, text)| fs::write(paths.state().join(name), text).unwrap());
        let mut store = Store::open(&paths).unwrap();
        let stored = || read_or_set_aside(&store.record_path(7)).unwrap();
        let after_sleep = migrate(stored(), Duration::from_secs(800));
        assert_eq!(after_sleep.holding.unwrap().since, Duration::from_secs(15));
        assert_eq!(after_sleep.request.unwrap().turn.rank, 211_700_005 - 800_000_000);
        let records = [migrate(stored(), Duration::ZERO)];
        let request = records[0].request.as_ref().unwrap();
        assert_eq!(
            (&request.needs, records[0].memory_offered),
            (&Needs::of("cpu:1 mem:1 kvm test.gpu:1"), Some(4 * GIB))
        );
        store.save(&records[0]);
        store.update_host(|_| ());
        for (name, text) in files {
            let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
            let mut expected = json(text);
            expected["version"] = VERSION.into();
            assert_eq!(json(&fs::read_to_string(paths.state().join(name)).unwrap()), expected);
        }
        assert_eq!(store.next_id(), 101);
    }

    #[test]
    fn what_cannot_be_read_is_set_aside() {
        let (_directory, paths) = paths();
        fs::write(paths.state().join("3.json"), "{").unwrap();
        fs::write(paths.state().join("4.json"), r#"{"version":99}"#).unwrap();
        let mut store = Store::open(&paths).unwrap();
        assert_eq!(store.records(), []);
        assert_eq!(fs::read_to_string(paths.state().join("3.unreadable")).unwrap(), "{");
        assert!(paths.state().join("4.unreadable").exists());
        assert_eq!(store.next_id(), 5);
    }

    #[test]
    fn two_agents_do_not_share_a_directory() {
        let (_directory, paths) = paths();
        let _first = Store::open(&paths).unwrap();
        assert!(Store::open(&paths).err().unwrap().to_string().contains("another agent"));
    }

    #[test]
    fn fuzz_records() {
        use governor::scheduler::{Capacity, Event, Scheduler};
        let (_directory, paths) = paths();
        let store = Store::open(&paths).unwrap();
        governor::fuzz::bytes(&[include_bytes!("../../tests/data/state-1/7.json")], |bytes| {
            fs::write(store.record_path(7), bytes).unwrap();
            let Some(Record { request: Some(request), holding: Some(holding), .. }) =
                store.records().pop()
            else {
                return false;
            };
            let offer = governor::feature::Offer::of("cpu:2 mem:4 kvm gpu:1");
            let mut scheduler =
                Scheduler::new(Capacity { offer, cores: vec![0, 1], ..Capacity::default() });
            scheduler.restore(7, request.clone(), holding);
            scheduler.handle(Event::Submitted { id: 8, request }, host::now());
            scheduler.wait_for_admission(8);
            true
        });
    }
}
