//! What the operator has set on a daemon still binds the builds that we move out of its cgroup.

use std::net::TcpListener;

use test_kit::Guest::{self, Current, Old};
use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::nix::{self, Derivation};
use test_kit::{
    Build, DENIED, MIB, SHARED_DIRECTORY, Shell, attempt, cases, cgroups, sh, wait_until,
};

cases![
    memory_and_cores.also(Old),
    tasks_io_devices_and_addresses,
    limit_set_meanwhile_holds_back_the_line,
    service_keeps_its_limits_under_run,
    firewall_rule_keeps_a_download_with_its_daemon,
    limit_that_cannot_be_copied_keeps_builds_with_their_daemon.only(Old),
];

const DAEMON: &str = "/system.slice/nix-daemon.service";

/// Until it is dropped.
struct Limited;

impl Limited {
    fn with(properties: &str) -> Limited {
        agent::offer(USUAL_OFFER);
        nix::restart_daemon_if_stale();
        sh(&format!("systemctl set-property --runtime nix-daemon.service {properties}"));
        Limited
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        attempt(
            "rm -r /run/systemd/system.control/nix-daemon.service.d; systemctl daemon-reload
            systemctl stop nix-daemon.service; systemctl start nix-daemon.service",
        );
    }
}

fn memory_and_cores() {
    let _limited = Limited::with("MemoryMax=200M AllowedCPUs=1 CPUQuota=80%");
    attempt("buildgovernor doctor").said(&format!("builds keep the limits of {DAEMON}"));
    let mut declared = Nix.running("declared", "mem:128M");
    let mut hog = Nix.running("hog", "");
    assert!(hog.sh("probe spin 2 1").parse::<f64>().unwrap() < 0.9);
    if Guest::here() == Current {
        assert_eq!([hog.sh("nproc"), declared.sh("nproc")], ["1", "1"]);
    }
    sh("systemctl set-property --runtime nix-daemon.service CPUQuota=");
    let mut next = Nix.waiting("next", "mem:128M");
    next.client.wait_for_log("waiting for its daemon's limit");
    // Otherwise the agent would keep the room for 20 s, in case it grows.
    sh("buildgovernor pause hog");
    let mut command = Run.running("command", "");
    sh("buildgovernor resume hog");
    assert_eq!(command.sh("probe allocate 210; nproc"), "2", "it is not the daemon's");
    command.finish();

    // The two would pass the limit only together.
    declared.sh("probe hold 100");
    // Otherwise the agent would give it 20 s to end and return its memory.
    sh("buildgovernor pause declared");
    hog.begin("probe allocate 120");
    hog.outcome().failed().said("at the limit of 200M on system.slice/nix-daemon.service");
    sh("buildgovernor resume declared");
    declared.finish();

    let pid = next.pid();
    sh("systemctl set-property --runtime nix-daemon.service MemoryMax=100M");
    wait_until("a running build follows", || cgroups::memory_limit(pid) == Some(100 * MIB));
    next.finish();
}

fn tasks_io_devices_and_addresses() {
    let limits =
        "TasksMax=60 IOWriteBandwidthMax='/dev/vda 2M' DevicePolicy=closed IPAddressDeny=any";
    let _limited = Limited::with(limits);
    sh(&format!("rm -f {SHARED_DIRECTORY}/kvm; mknod -m 666 {SHARED_DIRECTORY}/kvm c 10 232"));
    let mut build = Nix.running("bound", "");
    build.sh("cat $gate/grant; probe threads 30");
    build.attempt("probe threads 70").failed();
    build.attempt(&format!("probe open {SHARED_DIRECTORY}/kvm")).failed().said(DENIED);
    build.attempt("timeout 2 nc 127.0.0.1 9").exited(143);
    let cgroup = cgroups::of_process(build.pid());
    sh(&format!("grep wbps=2000000 /sys/fs/cgroup{cgroup}/../io.max"));
    build.finish();

    // The daemon's own code does this download, and no `exec` ever stops it.
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let download = format!(
        r#"import <nix/fetchurl.nix> {{ url = "http://{}/a"; sha256 = builtins.hashString "sha256" "a"; }}"#,
        server.local_addr().unwrap()
    );
    let options = "--option connect-timeout 1 --option download-attempts 1 --timeout 10";
    nix::build_expression("download", &download, options).wait().failed();
    assert!(server.accept().is_err(), "it got past the filter");
}

/// The daemon starts with only what NixOS gives every service.
fn limit_set_meanwhile_holds_back_the_line() {
    let _limited = Limited::with("IPAccounting=yes");
    let mut outer = Run.running("outer", "mem:512M");
    let mut inner = Shell::listen("inner");
    let expression = Derivation::new("inner", "").expression();
    outer.begin(&format!("NIX_REMOTE=daemon /usr/bin/nix-build --no-out-link -E '{expression}'"));
    assert_eq!(cgroups::of_process(inner.pid()), cgroups::of_process(outer.pid()));
    inner.release();
    outer.end().succeeded();

    let (mut first, mut second) =
        (Nix.waiting("first", "mem:128M"), Nix.waiting("second", "mem:128M"));
    sh("systemctl set-property --runtime nix-daemon.service MemoryMax=200M");
    agent::kill(&["daemon"]);
    outer.finish();
    first.wait_until_running();
    second.assert_waiting();
    sh("systemctl set-property --runtime nix-daemon.service MemoryMax=infinity");
    second.finish();
    first.finish();
}

fn service_keeps_its_limits_under_run() {
    agent::offer(USUAL_OFFER);
    for (slice, limit) in [("system", 100 * MIB), ("user", 256 * MIB)] {
        let scope = format!("systemd-run --quiet --scope --slice {slice} -p MemoryMax=100M");
        let mut command =
            Build::under(slice, &format!("{scope} buildgovernor run --need mem:256M --"));
        assert_eq!(cgroups::memory_limit(command.pid()), Some(limit));
        command.finish();
    }
}

fn firewall_rule_keeps_a_download_with_its_daemon() {
    let _limited = Limited::with("CPUWeight=100");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    sh(&format!(
        r#"nft 'add table ip test; add chain ip test out {{ type filter hook output priority 0; }}
        add rule ip test out tcp dport {port} socket cgroupv2 level 2 "{}" reject'"#,
        &DAEMON[1..]
    ));
    let hash = format!(r#"builtins.hashString "sha256" "{}\n""#, Shell::socket("download"));
    let fixed_output = format!(r#"outputHashAlgo = "sha256"; outputHash = {hash};"#);
    let mut download = Build::of(&Derivation::new("download", "").with(&fixed_output), "");
    download.attempt(&format!("timeout 5 nc 127.0.0.1 {port}")).failed().said("refused");
    attempt("buildgovernor doctor").said("builds that use the network stay in it");
    let mut offline = Nix.running("offline", "mem:64M");
    assert_eq!(cgroups::memory_limit(offline.pid()), Some(64 * MIB));
    sh("nft delete table ip test");
    download.finish().said("it runs in its daemon's cgroup");
    offline.finish();
}

/// cgroup v1 has a list of devices, where v2 has a program that can be attached twice.
fn limit_that_cannot_be_copied_keeps_builds_with_their_daemon() {
    let _limited = Limited::with("DevicePolicy=closed");
    sh("systemctl start nix-daemon.service");
    attempt("buildgovernor doctor").failed().said("devices.list of /system.slice/nix-daemon");
    sh(&format!("rm -f {SHARED_DIRECTORY}/kvm; mknod -m 666 {SHARED_DIRECTORY}/kvm c 10 232"));
    let (mut first, second) = (Nix.running("first", "mem:64M"), Nix.waiting("second", ""));
    assert_eq!(cgroups::of_process(first.pid()), DAEMON);
    first.attempt(&format!("probe open {SHARED_DIRECTORY}/kvm")).failed().said(DENIED);
    agent::kill(&["daemon"]);
    attempt("buildgovernor status").said("counted, not confined");
    sh("buildgovernor cancel first");
    first.outcome().failed();
    second.finish();
}
