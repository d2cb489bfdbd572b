//! The files that `fleet serve` keeps current. Each is replaced whole, and only when it differs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::formats::{self, Room};
use super::menu::Totals;
use super::roster::SharedMember;
use crate::host::{self, AtPath};

pub const SOCKET: &str = "socket";
/// The last known offers. Without them, a builder that is down when we start would lose its
/// features, and Hydra would abort the steps that need them.
const OFFERS: &str = "offers.json";
const OFFERS_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Remembered {
    version: u32,
    offers: BTreeMap<String, Totals>,
}

/// One builder's part of each file. Spelling out its features is most of the work.
struct Entry {
    member: SharedMember,
    made_for: (u64, Room),
    nix: String,
    hydra: String,
    guix: String,
    distcc: Option<(String, f64)>,
}

pub(super) struct Directory {
    path: PathBuf,
    _lock: File,
    pub offers: BTreeMap<String, Totals>,
    entries: Vec<Entry>,
    /// The hash of each file as we last wrote it, or why we could not.
    written: BTreeMap<&'static str, Result<u64, String>>,
}

impl Directory {
    pub fn open(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).at(path)?;
        let lock = File::open(path).at(path)?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive).ok().with_context(|| {
            format!("another `fleet serve` keeps {}; give this one a --directory", path.display())
        })?;
        let remembered: Option<Remembered> =
            fs::read(path.join(OFFERS)).ok().and_then(|it| serde_json::from_slice(&it).ok());
        let offers = remembered.filter(|it| it.version == OFFERS_FORMAT).map(|it| it.offers);
        Ok(Self {
            path: path.to_owned(),
            _lock: lock,
            offers: offers.unwrap_or_default(),
            entries: Vec::new(),
            written: BTreeMap::new(),
        })
    }

    /// False if something is still to be written.
    pub fn update(&mut self, members: Vec<SharedMember>, room: Room) -> bool {
        let mut earlier = std::mem::take(&mut self.entries).into_iter();
        self.offers.clear();
        for shared in members {
            let member = shared.lock();
            let (builder, made_for) = (&member.builder, (member.version, room));
            self.offers.extend(builder.totals.clone().map(|it| (builder.machine.uri.clone(), it)));
            let same =
                earlier.next().filter(|old| old.member.is(&shared) && old.made_for == made_for);
            self.entries.push(same.unwrap_or_else(|| Entry {
                member: shared.clone(),
                made_for,
                nix: formats::nix_machine(builder),
                hydra: formats::hydra_machine(builder, room),
                guix: formats::guix_records(builder, room),
                distcc: formats::distcc_host(builder, room).map(|host| (host, builder.score())),
            }));
        }
        let remembered = Remembered { version: OFFERS_FORMAT, offers: self.offers.clone() };
        self.write(OFFERS, serde_json::to_string(&remembered).unwrap_or_default());
        self.write("nix-machines", self.entries.iter().map(|it| it.nix.as_str()).collect());
        self.write("hydra-machines", self.entries.iter().map(|it| it.hydra.as_str()).collect());
        self.write("machines.scm", formats::guix_machines(self.entries.iter().map(|it| &*it.guix)));
        let hosts = self.entries.iter().filter_map(|entry| entry.distcc.as_ref());
        self.write("distcc-hosts", formats::distcc_hosts(hosts.map(|it| (it.0.as_str(), it.1))));
        self.written.values().all(Result::is_ok)
    }

    fn write(&mut self, name: &'static str, text: String) {
        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        let (path, hash) = (self.path.join(name), hasher.finish());
        if self.written.get(name) == Some(&Ok(hash)) && path.exists() {
            return;
        }
        let outcome = host::replace_file(&path, text.as_bytes(), 0o644).at(&path);
        let outcome = outcome.map(|()| hash).map_err(|error| error.to_string());
        if let (Err(error), true) = (&outcome, self.written.get(name) != Some(&outcome)) {
            warn!("cannot write {error}; it stays as it was");
        }
        self.written.insert(name, outcome);
    }
}
