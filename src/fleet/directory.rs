//! The files that `fleet serve` keeps current. Each is replaced whole, and only when it differs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::formats::{self, Room, distcc_host, guix_records, hydra_machine, nix_machine};
use super::menu::Offers;
use super::roster::{Member, SharedMember};
use super::sharing::{Cursor, Cursors};
use crate::host::{self, AtPath, lock};

pub const DIRECTORY: &str = "/var/lib/buildgovernor-fleet";
pub const SOCKET: &str = "socket";
pub const HISTORY: &str = "history.sqlite";
/// The last known offers. Without them, a builder that is down when we start would lose its
/// features, and Hydra would abort the steps that need them.
const OFFERS: &str = "offers.json";
const OFFERS_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Remembered {
    version: u32,
    offers: Offers,
    #[serde(default)]
    cursors: BTreeMap<String, Cursor>,
}

pub(super) struct Directory {
    path: PathBuf,
    _lock: File,
    pub offers: Offers,
    pub cursors: Cursors,
    /// Why each file that is out of date could not be written.
    failures: BTreeMap<&'static str, String>,
}

/// Whether a `fleet serve` keeps it. Only root may connect.
pub fn is_served(directory: &Path) -> bool {
    let refusal = UnixStream::connect(directory.join(SOCKET)).err();
    refusal.is_none_or(|error| error.kind() == ErrorKind::PermissionDenied)
}

impl Directory {
    pub fn open(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).at(path)?;
        let lock = File::open(path).at(path)?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive).ok().with_context(|| {
            format!("another `fleet serve` keeps {}; give this one a --directory", path.display())
        })?;
        let stored = serde_json::from_slice(&fs::read(path.join(OFFERS)).unwrap_or_default());
        let (offers, cursors) = match stored {
            Ok(Remembered { version: OFFERS_FORMAT, offers, cursors }) => {
                (offers, Cursors::new(cursors.into()))
            }
            _ => Default::default(),
        };
        Ok(Self { path: path.to_owned(), _lock: lock, offers, cursors, failures: BTreeMap::new() })
    }

    /// False if something is still to be written.
    pub fn update(&mut self, members: &[SharedMember], room: Room) -> bool {
        let (mut texts, mut hosts) = (<[String; 3]>::default(), Vec::new());
        self.offers.clear();
        for member in members {
            let Member { builder, lines, .. } = &mut *lock(member);
            self.offers.extend(builder.totals.clone().map(|it| (builder.machine.uri.clone(), it)));
            hosts.extend(distcc_host(builder, room).map(|host| (host, builder.score())));
            let spell = || {
                [nix_machine(builder), hydra_machine(builder, room), guix_records(builder, room)]
            };
            let lines =
                if room == Room::Present { lines.get_or_insert_with(spell) } else { &spell() };
            texts.iter_mut().zip(lines).for_each(|(text, line)| text.push_str(line));
        }
        let (offers, mut cursors) = (self.offers.clone(), lock(&self.cursors).clone());
        cursors.retain(|uri, _| offers.contains_key(uri));
        let remembered = Remembered { version: OFFERS_FORMAT, offers, cursors };
        let [nix, hydra, guix] = texts;
        self.write(OFFERS, serde_json::to_string(&remembered).unwrap_or_default());
        self.write("nix-machines", nix);
        self.write("hydra-machines", hydra);
        self.write("machines.scm", formats::guix_machines(&guix));
        self.write("distcc-hosts", formats::distcc_hosts(hosts));
        self.failures.is_empty()
    }

    fn write(&mut self, name: &'static str, text: String) {
        let (path, earlier) = (self.path.join(name), self.failures.remove(name));
        if fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            return;
        }
        if let Err(error) = host::replace_file(&path, text.as_bytes(), 0o644).at(&path) {
            if earlier != Some(error.to_string()) {
                warn!("cannot write {error}; it stays as it was");
            }
            self.failures.insert(name, error.to_string());
        }
    }
}
