//! `run` and `daemon -- CMD` on a system where no agent is installed.

use std::fs;
use std::path::{Path, PathBuf};

use test_kit::Guest::Old;
use test_kit::Via::Run;
use test_kit::{Build, MIB, SHARED_DIRECTORY, agent, as_user, cases, cgroups, sh, wait_until};

cases![
    root_is_confined.also(Old),
    user_is_confined_in_a_delegated_scope,
    user_is_told_what_is_not_enforced.only(Old),
    private_agent_queues_and_cleans_up.also(Old),
];

fn root_is_confined() {
    agent::uninstall();
    let cgroups_before = our_cgroups();
    let mut build = Run.running("alone", "mem:64M cpu:1");
    assert_eq!(build.sh("nproc"), "1");
    build.begin("probe allocate 128");
    build.outcome().failed().said("no agent").said("out of memory");
    wait_until("its cgroups are gone", || our_cgroups() == cgroups_before);
}

fn user_is_confined_in_a_delegated_scope() {
    in_a_user_session(|mut build| {
        assert_eq!(cgroups::memory_limit(build.pid()), Some(64 * MIB));
        build.begin("probe allocate 128");
        build.outcome().failed().said("out of memory");
    });
}

/// systemd delegates no controller to a user on cgroup v1.
fn user_is_told_what_is_not_enforced() {
    in_a_user_session(|build| {
        build.finish().said("enforce").said("mem");
    });
}

fn private_agent_queues_and_cleans_up() {
    agent::uninstall();
    let (cgroups_before, mounts_before) = (our_cgroups(), fuse_mounts());
    let config = format!("{SHARED_DIRECTORY}/private.toml");
    fs::write(&config, "features = [\"mem:256M\"]\n").unwrap();

    let mut owner = Build::under("owner", &format!("buildgovernor daemon --config {config} --"));
    owner.wait_until_running();
    let socket = owner.sh("echo ${BUILDGOVERNOR_SOCKET:?}");
    let run = format!("env BUILDGOVERNOR_SOCKET={socket} buildgovernor run --need mem:256M --");
    let mut first = Build::under("first", &run);
    first.wait_until_running();
    assert_eq!(cgroups::memory_limit(first.pid()), Some(256 * MIB));
    let mut second = Build::under("second", &run);
    second.client.wait_for_log("waiting for memory (needs 256M");
    assert!(!second.has_started());
    first.finish();
    second.finish();

    owner.begin("exit 7");
    owner.outcome().exited(7);
    assert!(!Path::new(&socket).exists());
    assert_eq!(fuse_mounts(), mounts_before);
    wait_until("its cgroups are gone", || our_cgroups() == cgroups_before);
}

/// Hands `check` a build of 64 MiB that a plain user with a systemd session has run.
fn in_a_user_session(check: impl FnOnce(Build)) {
    agent::uninstall();
    let uid = sh("id -u stranger");
    sh(&format!("systemctl start user@{uid}.service"));
    let program = sh("command -v buildgovernor");
    let in_session = format!(
        "XDG_RUNTIME_DIR=/run/user/{uid} systemd-run --user --quiet --wait --pipe \
         {program} run --need mem:64M --"
    );
    let mut build = Build::under("users", &as_user("stranger", &in_session));
    build.wait_until_running();
    check(build);
    sh(&format!("systemctl stop user@{uid}.service"));
}

fn our_cgroups() -> Vec<PathBuf> {
    let mut found = cgroups::all();
    found.retain(|path| {
        let path = path.to_string_lossy();
        // systemd keeps an emptied slice for as long as it likes.
        !path.ends_with(".slice")
            && (path.contains("buildgovernor") || path.contains("vm-tests.service/"))
    });
    found.sort();
    found
}

fn fuse_mounts() -> Vec<String> {
    let mounts = fs::read_to_string("/proc/mounts").unwrap();
    let ours = mounts.lines().filter(|line| line.contains("user_id="));
    ours.map(str::to_owned).collect()
}
