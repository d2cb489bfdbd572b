//! What outlives the agent: small JSON files under /run, each replaced whole.
//!
//! Nothing is granted before it is stored, so a full /run would stop every build. A spare file keeps
//! room for the records that come after that. A file that cannot be read is set aside, never deleted.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use governor::{Id, ProcessIdentity, Record, Steering};
use rustix::fs::{FallocateFlags, FlockOperation, fallocate, flock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tracing::warn;

use super::Paths;
use crate::cgroup::Tree;
use crate::format::Stores;
use crate::format::beginning::Beginning as StoredBeginning;
use crate::format::state::{self as format, FIRST_VERSION, VERSION};
use crate::gate::Helper;
use crate::host::{self, AtPath};
use crate::jobserver::FifoRecord;
use crate::sandbox::restart::Beginning;
use crate::sandbox::{Bind, LogIdentity};

const HOST_FILE: &str = "host.json";
/// Ids are taken in blocks, so that most requests need not write `HOST_FILE`.
const ID_BLOCK: Id = 100;
/// The room that is kept for records once /run is full.
const SPARE_BYTES: u64 = 1 << 20;
/// /run is small, and a derivation chooses the size of its own.
const MOST_BEGINNING_BYTES: usize = 512 << 10;
const TAKEOVER_PATIENCE: Duration = Duration::from_secs(2);
const TAKEOVER_RETRY: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostRecord {
    pub tree: Option<Tree>,
    /// A gate has been started, and builds or guix-daemon may still have the last one's mounts.
    pub remounting: bool,
    /// Guix daemons that are between two gates, when no mount shows that they are governed.
    pub reconnecting: Vec<ProcessIdentity>,
    pub steering: Steering,
    pub ids_taken: Id,
}

/// What the enforcer has given a build, and could not find again by itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fittings {
    pub log: Option<LogIdentity>,
    /// By sandbox: its own, and those that share its grant.
    pub mounts: BTreeMap<ProcessIdentity, Vec<Bind>>,
    /// Its jobserver's, oldest first.
    pub fifos: Vec<FifoRecord>,
    /// The secret that joins its build control.
    pub control_token: Option<String>,
}

/// Gives any thread the next id.
#[derive(Clone, Debug, Default)]
pub struct Ids(Arc<AtomicU64>);

pub struct Store {
    pub ids: Ids,
    directory: PathBuf,
    host: HostRecord,
    is_host_saved: bool,
    /// The spare file, and its size. A private agent has none: it has no successor, and writes
    /// nothing.
    spare: Option<(File, u64)>,
    _lock: File,
}

impl Ids {
    pub fn next(&self) -> Id {
        self.0.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn skip_past(&self, id: Id) {
        self.0.fetch_max(id, Ordering::Relaxed);
    }
}

/// A warning, if the file system of the records is full.
pub fn lack_of_room(paths: &Paths) -> Option<String> {
    let directory = paths.state();
    host::disk_space(&directory).ok().filter(|space| space.size > 0 && space.free == 0)?;
    let directory = directory.display();
    Some(format!(
        "{directory} is full, and a build that cannot be recorded there must wait; free some"
    ))
}

impl Store {
    pub fn open(paths: &Paths, has_successor: bool) -> Result<Self> {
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
        let stored: Option<Versioned<format::HostRecord>> =
            host_file.exists().then(|| read_or_set_aside(&host_file)).flatten();
        let host: HostRecord = stored.map(|stored| stored.contents.live()).unwrap_or_default();
        let open_spare = || {
            let file = File::options().append(true).create(true).open(directory.join("spare"))?;
            file.metadata().map(|found| (file, found.len()))
        };
        let spare = has_successor.then(open_spare).transpose().at(&directory)?;
        let ids = Ids::default();
        let store = Self { ids, directory, host, is_host_saved: true, spare, _lock: lock };
        let last_id = store.record_files().map(|(id, _)| id).fold(store.host.ids_taken, Id::max);
        store.ids.skip_past(last_id);
        Ok(store)
    }

    /// For an agent, or for `setup --undo`.
    pub async fn take_from_caretaker(paths: &Paths, has_successor: bool) -> Result<Self> {
        let deadline = host::now() + TAKEOVER_PATIENCE;
        loop {
            match Self::open(paths, has_successor) {
                Err(_) if host::now() < deadline => {
                    Helper::Caretaker { directory: &paths.directory }.kill_all();
                    sleep(TAKEOVER_RETRY).await;
                }
                outcome => return outcome,
            }
        }
    }

    pub fn host(&self) -> &HostRecord {
        &self.host
    }

    /// What cannot be written now is tried again before the next record.
    pub fn update_host(&mut self, change: impl FnOnce(&mut HostRecord)) {
        let before = self.host.clone();
        change(&mut self.host);
        self.is_host_saved &= self.host == before;
        self.save_host().unwrap_or_else(|error| warn!("cannot record the host's state: {error}"));
    }

    pub fn has_records(&self) -> bool {
        self.record_files().next().is_some()
    }

    /// Oldest first.
    pub fn records(&self) -> Vec<(Record, Fittings)> {
        let slept = host::uptime().saturating_sub(host::now());
        let stored = self.record_files().filter_map(|(_, path)| read_or_set_aside(&path));
        let mut records = Vec::from_iter(stored.map(|stored| migrate(stored, slept)));
        records.sort_by_key(|(record, _)| record.origin.id);
        records
    }

    pub fn save(&mut self, record: &Record, fittings: &Fittings) -> io::Result<()> {
        let id = record.origin.id;
        if id > self.host.ids_taken {
            (self.host.ids_taken, self.is_host_saved) = (id + ID_BLOCK - 1, false);
        }
        self.save_host()?;
        self.write(&self.record_path(id), format::Record::of((record.clone(), fittings.clone())))
    }

    /// A beginning that is lost only keeps the next agent from restarting the build, so it gets
    /// none of the spare room.
    pub fn try_saving_beginning(&self, id: Id, beginning: &Beginning) {
        let (path, contents) = (self.beginning_path(id), StoredBeginning::of(beginning.clone()));
        let bytes = serde_json::to_vec(&Versioned { version: VERSION, contents }).ok();
        let bytes = bytes.filter(|it| it.len() <= MOST_BEGINNING_BYTES && self.spare.is_some());
        if bytes.is_some_and(|bytes| host::replace_file(&path, &bytes, 0o600).is_err()) {
            let _ = fs::remove_file(path.with_extension("beginning.new"));
        }
    }

    pub fn beginning(&self, id: Id) -> Option<Beginning> {
        let path = Some(self.beginning_path(id)).filter(|path| path.exists())?;
        Some(read_or_set_aside::<StoredBeginning>(&path)?.contents.live())
    }

    pub fn forget(&self, id: Id) {
        for path in [self.record_path(id), self.lease_path(id), self.beginning_path(id)] {
            let _ = fs::remove_file(path);
        }
    }

    /// Drafts, leases and beginnings that an agent had made when it died, and had not recorded yet.
    pub fn remove_orphans(&self) {
        for path in host::entries(&self.directory) {
            let is = |kind: &str| path.extension().is_some_and(|extension| extension == kind);
            let is_of_a_build = is("lease") || is("beginning");
            if is("new") || (is_of_a_build && !path.with_extension("json").exists()) {
                let _ = fs::remove_file(path);
            }
        }
    }

    pub fn lease_path(&self, id: Id) -> PathBuf {
        self.directory.join(format!("{id}.lease"))
    }

    fn save_host(&mut self) -> io::Result<()> {
        if !self.is_host_saved {
            self.write(&self.directory.join(HOST_FILE), format::HostRecord::of(self.host.clone()))?;
            self.is_host_saved = true;
        }
        Ok(())
    }

    fn write(&mut self, path: &Path, contents: impl Serialize) -> io::Result<()> {
        let Some((spare, spare_bytes)) = &mut self.spare else { return Ok(()) };
        let bytes = serde_json::to_vec(&Versioned { version: VERSION, contents })?;
        let allocate = || fallocate(&*spare, FallocateFlags::empty(), 0, SPARE_BYTES);
        if *spare_bytes < SPARE_BYTES && allocate().is_ok() {
            *spare_bytes = SPARE_BYTES;
        }
        loop {
            match host::replace_file(path, &bytes, 0o600) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull && *spare_bytes > 0 => {
                    if *spare_bytes == SPARE_BYTES {
                        warn!("{} is full; using up its spare room", self.directory.display());
                    }
                    *spare_bytes = spare_bytes.saturating_sub(SPARE_BYTES / 64);
                    spare.set_len(*spare_bytes)?;
                }
                outcome => return outcome.at(path),
            }
        }
    }

    fn beginning_path(&self, id: Id) -> PathBuf {
        self.directory.join(format!("{id}.beginning"))
    }

    fn record_path(&self, id: Id) -> PathBuf {
        self.directory.join(format!("{id}.json"))
    }

    fn record_files(&self) -> impl Iterator<Item = (Id, PathBuf)> + use<> {
        let id_in = |path: &Path| path.file_name()?.to_str()?.strip_suffix(".json")?.parse().ok();
        host::entries(self.directory.clone()).filter_map(move |path| Some((id_in(&path)?, path)))
    }
}

fn migrate(mut stored: Versioned<format::Record>, slept: Duration) -> (Record, Fittings) {
    if stored.version == FIRST_VERSION {
        stored.contents.migrate(slept);
    }
    stored.contents.live()
}

fn read_or_set_aside<T: DeserializeOwned>(path: &Path) -> Option<Versioned<T>> {
    let read = || -> Result<Versioned<T>> {
        let stored: Versioned<serde_json::Value> = serde_json::from_slice(&fs::read(path)?)?;
        let (version, known) = (stored.version, FIRST_VERSION..=VERSION);
        ensure!(
            known.contains(&version),
            "it has format {version}, and this agent reads up to {VERSION}"
        );
        let contents: T =
            serde_json::from_value(stored.contents).context("its contents are damaged")?;
        Ok(Versioned { version, contents })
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
    use governor::Location;
    use governor::feature::{GIB, Needs};
    use governor::{Governor, Input};

    fn paths() -> (tempfile::TempDir, Paths) {
        let directory = tempfile::tempdir().unwrap();
        let paths = Paths { directory: directory.path().to_owned() };
        fs::create_dir(paths.state()).unwrap();
        (directory, paths)
    }

    const RECORD_1: &str = include_str!("../../tests/data/state-1/7.json");

    fn json(text: &str) -> serde_json::Value {
        serde_json::from_str(text).unwrap()
    }

    /// Later formats may have more fields.
    fn assert_has_all_of(written: &serde_json::Value, old: &serde_json::Value) {
        match old.as_object() {
            Some(fields) => {
                fields.iter().for_each(|(key, old)| assert_has_all_of(&written[key], old))
            }
            None => assert_eq!(written, old),
        }
    }

    /// Opens these as a record and the host's file, and returns what is written back.
    fn rewritten(record: &str, host: &str) -> [serde_json::Value; 2] {
        let (_directory, paths) = paths();
        let files = [paths.state().join("7.json"), paths.state().join(HOST_FILE)];
        fs::write(&files[0], record).unwrap();
        fs::write(&files[1], host).unwrap();
        let mut store = Store::open(&paths, true).unwrap();
        let (record, fittings) = migrate(read_or_set_aside(&files[0]).unwrap(), Duration::ZERO);
        assert_eq!(record.ticket.as_ref().unwrap().needs, Needs::of("cpu:1 mem:1 kvm test.gpu:1"));
        assert_eq!(
            (record.terms.memory_offered, record.location()),
            (Some(4 * GIB), Some(Location::Own))
        );
        assert_eq!((store.ids.next(), store.host().steering.drained), (101, true));
        files.iter().for_each(|file| fs::remove_file(file).unwrap());
        store.is_host_saved = false;
        store.save(&record, &fittings).unwrap();
        files.map(|file| json(&fs::read_to_string(file).unwrap()))
    }

    #[test]
    fn format_1_opens_whole() {
        let host = include_str!("../../tests/data/state-1/host.json");
        for (written, mut old) in
            rewritten(RECORD_1, host).into_iter().zip([json(RECORD_1), json(host)])
        {
            // The rest of the record gives both.
            old.as_object_mut().unwrap().retain(|key, _| key != "place" && key != "tokens_issued");
            old["version"] = VERSION.into();
            assert_has_all_of(&written, &old);
        }
        let (record, _) =
            migrate(serde_json::from_str(RECORD_1).unwrap(), Duration::from_secs(800));
        assert_eq!(record.holding.unwrap().since, Duration::from_secs(15));
        assert_eq!(record.ticket.unwrap().turn.rank, 211_700_005 - 800_000_000);
    }

    #[test]
    fn format_2_opens_whole() {
        let record = include_str!("../../tests/data/state-2/7.json");
        let host = include_str!("../../tests/data/state-2/host.json");
        for (written, old) in rewritten(record, host).iter().zip([json(record), json(host)]) {
            assert_has_all_of(written, &old);
        }
    }

    #[test]
    fn a_beginning_is_written_as_it_is_read() {
        let (text, (_directory, paths)) =
            (include_str!("../../tests/data/state-2/7.beginning"), paths());
        fs::write(paths.state().join("7.beginning"), text).unwrap();
        let store = Store::open(&paths, true).unwrap();
        let beginning = store.beginning(7).unwrap();
        assert_eq!(beginning.start.environment, b"A=\xff\0");
        store.try_saving_beginning(8, &beginning);
        assert_eq!(json(&fs::read_to_string(store.beginning_path(8)).unwrap()), json(text));
    }

    #[test]
    fn what_cannot_be_read_is_set_aside() {
        let (_directory, paths) = paths();
        fs::write(paths.state().join("3.json"), "{").unwrap();
        fs::write(paths.state().join("4.json"), r#"{"version":99}"#).unwrap();
        let store = Store::open(&paths, true).unwrap();
        assert_eq!(store.records(), []);
        assert_eq!(fs::read_to_string(paths.state().join("3.unreadable")).unwrap(), "{");
        assert!(paths.state().join("4.unreadable").exists());
        assert_eq!(store.ids.next(), 5);
    }

    #[test]
    fn two_agents_do_not_share_a_directory() {
        let (_directory, paths) = paths();
        let _first = Store::open(&paths, true).unwrap();
        assert!(Store::open(&paths, true).err().unwrap().to_string().contains("another agent"));
    }

    #[test]
    fn fuzz_records() {
        let (_directory, paths) = paths();
        let store = Store::open(&paths, true).unwrap();
        let host = Arc::new(
            crate::sampler::survey::survey(Default::default(), &Default::default()).unwrap(),
        );
        governor::fuzz::bytes(&[RECORD_1.as_bytes()], |bytes| {
            fs::write(store.record_path(7), bytes).unwrap();
            let Some((record, _)) = store.records().pop() else { return false };
            let mut waiting = Record { holding: None, ..record.clone() };
            waiting.origin.id = record.origin.id.wrapping_add(1);
            let (records, now) = (vec![record, waiting], host::clocks());
            let mut governor = Governor::new(host.clone(), Steering::default(), records, now);
            governor.step([Input::Sampled(Default::default()), Input::Tick], now);
            governor.status(now);
            true
        });
    }
}
