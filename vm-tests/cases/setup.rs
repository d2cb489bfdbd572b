//! `buildgovernor setup`, from a system that has no agent.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::harness::cases;
use crate::kit::Via::Nix;
use crate::kit::agent::{self, USUAL_OFFER};
use crate::kit::{MIB, attempt, cgroups, nix, sh};

cases![
    dry_run_changes_nothing,
    refuses_with_the_sandbox_off,
    undo_restores_every_byte,
    keeps_the_users_nix_settings,
    is_idempotent,
];

fn dry_run_changes_nothing() {
    agent::uninstall();
    let before = Snapshot::take();
    attempt("buildgovernor setup --dry-run").succeeded().said("nix.conf");
    before.assert_unchanged();
    attempt("systemctl is-active buildgovernor.service").failed();
}

fn refuses_with_the_sandbox_off() {
    agent::uninstall();
    let unsandboxed = nix::own_config().replace("sandbox = true", "sandbox = false");
    fs::write(nix::CONFIG, unsandboxed).unwrap();
    let before = Snapshot::take();
    attempt("buildgovernor setup").exited(1).said("sandbox");
    before.assert_unchanged();
    fs::write(nix::CONFIG, nix::own_config()).unwrap();
}

fn undo_restores_every_byte() {
    agent::uninstall();
    fs::write(nix::CONFIG, nix::own_config() + "\n\ncores = 1 # no newline").unwrap();
    agent::write_config(USUAL_OFFER, "");
    let before = Snapshot::take();
    agent::install();
    assert!(!before.differences().is_empty());

    agent::uninstall();
    before.assert_unchanged();
    attempt("systemctl is-active buildgovernor.service").failed();
    attempt("grep /run/buildgovernor /proc/mounts").failed();
    let mut build = Nix.running("ungoverned", "");
    build.attempt("test -e $gate").failed();
    build.finish();
    fs::write(nix::CONFIG, nix::own_config()).unwrap();
}

fn keeps_the_users_nix_settings() {
    agent::uninstall();
    let own = nix::own_config().replace("max-jobs = 4\n", "") + "system-features = homemade\n";
    fs::write(nix::CONFIG, &own).unwrap();
    agent::offer(USUAL_OFFER);
    assert_eq!(nix::setting("max-jobs"), "8");
    assert_eq!(sh("getent group nixbld").split(',').count(), 16);

    let connected = fs::read_to_string(nix::CONFIG).unwrap();
    assert!(connected.starts_with(&own), "{connected}");
    // Starting at all takes the user's feature and the user's sandbox paths.
    let mut build = Nix.running("both", "homemade mem:256M");
    assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
    build.finish();

    sh("systemctl stop buildgovernor.service");
    assert_eq!(nix::setting("max-jobs"), "1");
    agent::uninstall();
    fs::write(nix::CONFIG, nix::own_config()).unwrap();
}

fn is_idempotent() {
    agent::offer(USUAL_OFFER);
    let before = Snapshot::take();
    agent::install();
    before.assert_unchanged();
    sh("systemctl is-enabled buildgovernor.service");
    sh("buildgovernor doctor");
    assert_eq!(nix::setting("max-jobs"), "4");
}

/// The mode and bytes of every file and link where `setup` might write.
struct Snapshot(BTreeMap<PathBuf, (u32, Vec<u8>)>);

impl Snapshot {
    fn take() -> Snapshot {
        let mut snapshot = Snapshot(BTreeMap::new());
        for directory in ["/etc", "/usr/local", "/usr/share/dbus-1"] {
            snapshot.add(Path::new(directory));
        }
        // The system's own tools keep these copies whenever an account changes.
        for backup in ["/etc/passwd-", "/etc/shadow-", "/etc/group-", "/etc/gshadow-"] {
            snapshot.0.remove(Path::new(backup));
        }
        snapshot
    }

    fn add(&mut self, path: &Path) {
        let metadata = path.symlink_metadata().unwrap();
        if metadata.is_dir() {
            for entry in path.read_dir().unwrap() {
                self.add(&entry.unwrap().path());
            }
            return;
        }
        let bytes = match path.read_link() {
            Ok(target) => target.into_os_string().into_vec(),
            Err(_) => fs::read(path).unwrap(),
        };
        self.0.insert(path.to_owned(), (metadata.mode(), bytes));
    }

    fn differences(&self) -> Vec<PathBuf> {
        let (then, now) = (&self.0, Snapshot::take().0);
        let added = now.keys().filter(|path| !then.contains_key(*path));
        let changed = then.keys().filter(|path| then.get(*path) != now.get(*path));
        added.chain(changed).cloned().collect()
    }

    #[track_caller]
    fn assert_unchanged(&self) {
        let differences = self.differences();
        assert!(differences.is_empty(), "changed: {differences:?}");
    }
}
