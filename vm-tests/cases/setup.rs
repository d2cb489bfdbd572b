//! `buildgovernor setup`, from a system that has no agent.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::manual::blocks;
use test_kit::Via::Nix;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::{MIB, TOOLS, assert_contains, attempt, cases, cgroups, nix, sh, wait_until};

cases![
    dry_run_changes_nothing,
    refuses_with_the_sandbox_off,
    undo_restores_every_byte,
    keeps_the_users_nix_settings,
    leaves_the_store_and_a_persons_edits_alone.timeout_secs(360),
    follows_determinate_nix_and_a_daemons_user,
    outlives_a_power_cut,
    readme_as_a_new_user,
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
    sh("rm -rf /etc/buildgovernor");
    let _users = OneBuildUserShort::new();
    let before = Snapshot::take();
    let outcome = attempt("SUDO_USER=stranger buildgovernor setup --fleet").succeeded();
    outcome.said("usermod --append --groups buildgovernor stranger").said("buildgovernor run");
    assert_contains(&fs::read_to_string(agent::CONFIG).unwrap(), "\ncount_vms = true\n");
    wait_until("the dispatcher serves", || {
        Path::new("/var/lib/buildgovernor-fleet/nix-machines").exists()
    });

    sh("buildgovernor setup --undo; test ! -e /etc/buildgovernor");
    nix::assume_daemon_is_fresh();
    before.assert_unchanged();
    attempt("systemctl is-active buildgovernor.service").failed();
    attempt("systemctl is-active buildgovernor-fleet.service").failed();
    attempt("rm -r /var/lib/buildgovernor-fleet; grep /run/buildgovernor /proc/mounts").failed();
    let mut build = Nix.running("ungoverned", "");
    build.attempt("test -e $gate").failed();
    build.finish();
    fs::write(nix::CONFIG, nix::own_config()).unwrap();
}

fn keeps_the_users_nix_settings() {
    agent::uninstall();
    let own = nix::own_config().replace("max-jobs = 4\n", "") + "system-features = homemade\n";
    fs::write(nix::CONFIG, &own).unwrap();
    let _users = OneBuildUserShort::new();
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

fn follows_determinate_nix_and_a_daemons_user() {
    const DROP_INS: &str = "/run/systemd/system/nix-daemon.service.d";
    agent::uninstall();
    let _determinate = nix::PretendedVersion::new("nix (Determinate Nix 3.11.2) 2.31.1");
    let generated = nix::own_config().replace("= 4", "= auto") + "!include nix.custom.conf\n";
    fs::write(nix::CONFIG, &generated).unwrap();
    sh(&format!(
        "echo 'include slots.conf' >/etc/nix/nix.custom.conf; : >/etc/nix/slots.conf
        systemctl stop nix-daemon.service; mkdir -p {DROP_INS}
        printf '[Service]\\nUser=member\\n' >{DROP_INS}/user.conf; systemctl daemon-reload"
    ));
    sh("rm -rf /etc/buildgovernor");
    agent::install();
    agent::offer(USUAL_OFFER);
    sh(&format!("rm -r {DROP_INS}; systemctl cat buildgovernor | grep -e --daemon-user=member"));
    assert_eq!(fs::read_to_string(nix::CONFIG).unwrap(), generated);
    assert_contains(&nix::setting("sandbox-paths"), agent::DOORBELL);
    assert_eq!(nix::setting("max-jobs"), "8");

    // It is also the default, and it comes when our own slots are in force.
    fs::write("/etc/nix/slots.conf", "max-jobs = 1\n").unwrap();
    agent::install();
    assert_eq!(nix::setting("max-jobs"), "1");
    agent::uninstall();
    assert_contains(&fs::read_to_string(agent::CONFIG).unwrap(), USUAL_OFFER);
    assert_eq!(
        sh("cd /etc/nix; cat nix.custom.conf; rm nix.custom.conf slots.conf"),
        "include slots.conf"
    );
    fs::write(nix::CONFIG, nix::own_config()).unwrap();
}

/// With no configuration file. The guest has no sudo, and less memory than the example asks for.
fn readme_as_a_new_user() {
    agent::uninstall();
    sh(
        "rm -rf /etc/buildgovernor /tmp/project; mkdir /tmp/project; echo 'all: ; nproc' >/tmp/project/Makefile",
    );
    agent::install();
    let script = blocks(include_str!("../../README.md"), "sh")[1];
    let output =
        sh(&format!("cd /tmp/project\n{}", script.replace("sudo ", "").replace("mem:4", "mem:1")));
    assert_contains(&output, "0 running");
    assert!(output.ends_with("nproc\n2"));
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

/// One test, since each `setup` and each undo takes several seconds.
fn leaves_the_store_and_a_persons_edits_alone() {
    let (stored, slice) =
        ("/nix/store/managed-nix.conf", "/etc/systemd/system/buildgovernor.slice");
    agent::uninstall();
    fs::write(stored, nix::own_config()).unwrap();
    sh(&format!("ln -sf {stored} {}", nix::CONFIG));
    let before = Snapshot::take();
    let lines = sh("! buildgovernor setup 2>/tmp/refusal && tail -n +2 /tmp/refusal");
    before.assert_unchanged();
    assert_eq!(fs::read_to_string(stored).unwrap(), nix::own_config());

    let managed = format!("{}{lines}\ncores = 2\n", nix::own_config());
    fs::write(stored, &managed).unwrap();
    agent::offer(USUAL_OFFER);
    let folder = "/etc/buildgovernor/config.d";
    sh(&format!("mkdir {folder}; echo '# mine' >{folder}/mine.toml"));
    sh(&format!("echo MemoryMax=2G >>{slice}; systemctl daemon-reload"));
    agent::install();
    assert_eq!(
        sh("systemctl show --value -p MemoryMax buildgovernor.slice"),
        (2048 * MIB).to_string()
    );
    let mut build = Nix.running("governed", "mem:256M");
    assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
    build.finish();

    agent::uninstall();
    assert_eq!(fs::read_to_string(stored).unwrap(), managed);
    assert_eq!(sh(&format!("cat {folder}/mine.toml; rm -r {folder}")), "# mine");
    Nix.running("ungoverned", "").finish();
    sh(&format!("grep MemoryMax {slice}.saved-1 && rm {slice}.saved-1 {stored} {}", nix::CONFIG));
    fs::write(nix::CONFIG, nix::own_config()).unwrap();
}

/// A copy of a mounted disk's image has only what has reached that disk.
fn outlives_a_power_cut() {
    agent::uninstall();
    sh(&format!(
        "mkdir -p /tmp/cut/live /tmp/cut/after /var/lib/buildgovernor && cd /tmp/cut &&
        truncate -s 8M image && {TOOLS}/mke2fs -F image && mount -o loop image live &&
        cp -a /etc/nix live && mkdir live/state && sync -f live &&
        mount --bind live/nix /etc/nix && mount --bind live/state /var/lib/buildgovernor"
    ));
    agent::offer(USUAL_OFFER);
    sh("cd /tmp/cut && cp image copy && mount -o loop,ro copy after");
    let lost = ["nix/nix.conf", "state/setup/journal.json"].into_iter().filter(|file| {
        fs::read(format!("/tmp/cut/after/{file}")).ok()
            != Some(fs::read(format!("/tmp/cut/live/{file}")).unwrap())
    });
    let lost: Vec<&str> = lost.collect();
    agent::uninstall();
    sh("cd /tmp; umount --lazy /etc/nix /var/lib/buildgovernor cut/live cut/after; rm -r cut");
    assert!(lost.is_empty(), "lost: {lost:?}");
}

/// Until it is dropped, `setup` has a build user to add.
struct OneBuildUserShort;

impl OneBuildUserShort {
    fn new() -> Self {
        sh("sed -i s/,nixbld16// /etc/group /etc/gshadow");
        assert_eq!(sh("getent group nixbld").split(',').count(), 15);
        Self
    }
}

impl Drop for OneBuildUserShort {
    fn drop(&mut self) {
        attempt("sed -i s/,nixbld15/,nixbld15,nixbld16/ /etc/group /etc/gshadow");
    }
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
