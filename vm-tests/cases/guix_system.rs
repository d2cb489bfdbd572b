//! The channel in guix/, with real Guix and a real Shepherd.

use std::path::Path;

use super::distcc::{install_telltales, served};
use test_kit::guix::Declared::{Features, Nothing};
use test_kit::guix::Kind::{self, Root, Rootless};
use test_kit::guix::{GuixBuild, QUICK_GUILE, RENDERED, Store, client, unpack_rendered};
use test_kit::{MIB, Process, agent, assert_contains, attempt, cases, sh, wait_until};

cases![
    shepherd_governs_a_rootless_daemon.timeout_secs(300),
    shepherd_runs_a_root_daemon_without_the_agent_and_then_with_it.timeout_secs(300),
];

const HERD: &str = "herd --socket /tmp/rendered/control/socket";

/// Has the service's own definitions, and Guix's own for guix-daemon. The agent is not started.
struct Shepherd {
    _process: Process,
    _store: Store,
}

impl Shepherd {
    fn start(kind: Kind) -> Shepherd {
        agent::uninstall();
        let store = Store::new(kind);
        sh("id distcc || useradd --system --user-group distcc");
        unpack_rendered();
        // Guix System mounts its store read-only, and the daemon's service counts on that.
        sh(&format!(
            "cp -r {RENDERED}/{kind:?}/etc/buildgovernor /etc
            rm -rf {RENDERED}/control {RENDERED}/pid; mkdir -m 700 {RENDERED}/control
            mount --bind -o ro /gnu/store /gnu/store"
        ));
        let process = Process::spawn(
            "shepherd",
            &format!(
                "env {QUICK_GUILE} GUILE_AUTO_COMPILE=0 shepherd --config {RENDERED}/{kind:?}/shepherd.scm --logfile /dev/stderr \
                 --socket {RENDERED}/control/socket --pid={RENDERED}/pid"
            ),
        );
        wait_until("shepherd listens", || Path::new(RENDERED).join("pid").exists());
        wait_until("shepherd has its services", || {
            attempt(&format!("{HERD} status guix-daemon")).code == 0
        });
        let shepherd = Shepherd { _process: process, _store: store };
        sh(&format!("{HERD} start guix-daemon; {HERD} start buildgovernor-doorbell"));
        shepherd
    }
}

impl Drop for Shepherd {
    fn drop(&mut self) {
        attempt(&format!(
            "set +e
            {HERD} stop root
            tail -n 20 /var/log/buildgovernor.log /var/log/guix-daemon.log
            rm -f /var/log/buildgovernor.log /var/log/guix-daemon.log
            if cd /sys/fs/cgroup/buildgovernor; then
                echo 1 >cgroup.kill
                until grep -q 'populated 0' cgroup.events; do sleep 0.1; done
                find $PWD -depth -type d -delete
            fi
            umount --lazy /gnu/store /run/buildgovernor/gate
            rm -rf /run/buildgovernor /run/buildgovernor-doorbell /etc/buildgovernor
            rm -f /run/dbus/pid /usr/bin/tcc
            mv /usr/lib/distcc.away /usr/lib/distcc"
        ));
    }
}

fn shepherd_governs_a_rootless_daemon() {
    let _shepherd = Shepherd::start(Rootless);
    // Stands for the bus, since the guest's own would notice a new policy by itself.
    let mut bus = Process::spawn("bus", "sleep infinity");
    sh(&format!("echo {} >/run/dbus/pid; {HERD} start buildgovernor", bus.pid().as_raw_nonzero()));
    wait_until("the bus is told to read its policies", || bus.has_exited());
    sh("rm /run/dbus/pid");
    check_builds_are_governed();
    check_distccd();
}

fn check_distccd() {
    install_telltales("/usr/bin/tcc");
    sh("systemctl stop distcc.service");
    // Guix has no such directory.
    sh(&format!("mv /usr/lib/distcc /usr/lib/distcc.away; {HERD} start distccd"));
    let listed = Some(("/usr/bin/tcc".to_owned(), true));
    assert_eq!(
        ["tcc", "/usr/bin/tcc", "/opt/cross/bin/tcc", "/usr/bin/gcc"].map(served),
        [listed.clone(), listed, None, None]
    );
}

fn shepherd_runs_a_root_daemon_without_the_agent_and_then_with_it() {
    let _shepherd = Shepherd::start(Root);
    client(&["ungoverned"], Nothing, "[ ! -e /dev/buildgovernor ]").wait().succeeded();
    assert_contains(&sh("cat /var/log/guix-daemon.log"), "buildgovernor: builds are NOT governed");
    let has_our_slots = || sh("ps -C guix-daemon -o args=").contains("--max-jobs=16");
    assert!(!has_our_slots());

    sh(&format!("{HERD} start buildgovernor; {HERD} restart guix-daemon"));
    client(&["governed"], Nothing, "[ -e /dev/buildgovernor/grant ]").wait().succeeded();
    assert!(has_our_slots());
}

fn check_builds_are_governed() {
    let config: toml::Table = sh(&format!("cat {}", agent::CONFIG)).parse().unwrap();
    assert_eq!(config["rule"][1]["name"].as_str(), Some("a \"quoted\" \\ näme\n*"));
    assert_eq!(config["users"]["root"]["limit"][0].as_str(), Some("cpu=2"));
    assert_eq!(agent::status().capacity["mem"], 512 * MIB, "the fragment's amount counts");

    let first = GuixBuild::running("first", Features("mem=512M"));
    assert_eq!(
        sh("findmnt --noheadings /dev/full || true"),
        "",
        "the doorbell is the daemon's alone"
    );
    sh(&format!("{HERD} reload buildgovernor; {HERD} restart buildgovernor"));
    let second = GuixBuild::waiting("second", Features("mem=256M"));
    first.finish();
    second.finish().said("buildgovernor: admitted after");

    let greedy = client(&["ruled-1.0"], Nothing, "probe allocate 128").wait();
    greedy.failed().said("buildgovernor: out of memory");
    agent::wait_for("every grant is returned", |status| status.is_idle());
}
