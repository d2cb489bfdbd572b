//! No build is lost when the agent or the gate goes away.

use rustix::process::{Signal, kill_process};

use test_kit::Guest::Old;
use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::Transport::{Socket, System};
use test_kit::bus::{Bus, GOVERNOR, ROOT};
use test_kit::drm::{self, GPUS};
use test_kit::{MIB, Status, TOOLS, attempt, cases, cgroups, nix, sh, wait_until};

cases![
    sleep_is_not_counted,
    orderly_restart,
    agent_killed.also(Old),
    gate_killed.also(Old),
    both_killed,
    all_three_killed,
    a_remount_that_was_cut_short_is_finished,
    upgrade,
    upgrade_spares_a_sandbox_at_the_doorbell.only(Old),
    a_gate_that_hung_meanwhile_is_replaced,
    a_gate_that_cannot_mount_leaves_no_dead_one,
    it_starts_over_a_stand_in_that_it_has_no_record_of,
    build_daemon_restarts,
    it_starts_over_a_cgroup_left_behind,
    a_failed_start_leaves_no_dead_gate,
    it_starts_over_a_scope_that_never_had_a_process,
    a_held_sandbox_blocks_no_other_path,
    it_starts_over_half_a_subtree,
    bus_restarts,
    build_that_ends_meanwhile_is_released,
    leases_outlive_it,
    build_admitted_as_the_gate_dies_gets_its_directory,
    the_line_keeps_its_order,
    units_and_groups_outlive_both,
];

fn orderly_restart() {
    builds_survive(|| {
        sh("systemctl restart buildgovernor.service");
    });
}

fn agent_killed() {
    builds_survive(|| agent::kill(&["daemon"]));
}

fn gate_killed() {
    builds_survive(|| agent::kill(&["gate"]));
}

fn both_killed() {
    builds_survive(|| agent::kill(&["daemon", "gate"]));
}

fn all_three_killed() {
    builds_survive(|| agent::kill(&["stand-in", "daemon", "gate"]));
}

/// As when an agent dies with the new gate mounted only on the host.
fn a_remount_that_was_cut_short_is_finished() {
    agent::offer(USUAL_OFFER);
    let mut running = Nix.running("running", "mem:256M");
    let pid = running.pid().as_raw_nonzero();
    sh(&format!(
        r#"systemctl stop buildgovernor.service
        nsenter --mount --target {pid} {TOOLS}/umount -l /dev/buildgovernor
        sed -i 's/"remounting":false/"remounting":true/' /run/buildgovernor/state/host.json
        systemctl start buildgovernor.service"#
    ));
    running.sh("grep running $gate/grant");
    running.finish();
}

/// The old gate serves on while there are builds, and is replaced once there are none.
fn upgrade() {
    let mut gate = None;
    builds_survive(|| {
        gate = agent::process("gate");
        replace_program();
        sh("systemctl restart buildgovernor.service");
    });
    assert_eq!(agent::process("gate"), gate);
    agent::wait_for("it is idle", Status::is_idle);
    sh("systemctl restart buildgovernor.service");
    assert_ne!(agent::process("gate"), gate);
    Nix.running("newest", "mem:64M").finish();
}

/// The agent comes back to a boot clock that has run on for a night, as it does during sleep.
fn sleep_is_not_counted() {
    agent::offer(USUAL_OFFER);
    let lease = Bus::connect(Socket).acquire(&["mem:64M"], &[]).unwrap();
    sh("buildgovernor set cpu:1 --for 4h");
    agent::restart_with(
        "ExecStart=\n\
         ExecStart=+unshare --time --boottime 28800 /usr/local/bin/buildgovernor daemon",
    );
    agent::wait_for("the hours that were set are over", |status| status.capacity["cpu"] == 2);
    assert!(agent::status().grants[0].age_seconds < 3600);
    drop(lease);
    agent::restart_with("");
}

fn replace_program() {
    sh("cd /usr/local/bin; cp buildgovernor next; mv next buildgovernor");
}

/// This kernel would fail the sandbox if its gate were replaced.
fn upgrade_spares_a_sandbox_at_the_doorbell() {
    agent::offer(USUAL_OFFER);
    nix::restart_daemon_if_stale();
    replace_program();
    sh("systemctl stop buildgovernor.service");
    let mut held = Nix.submit("held", "mem:64M");
    agent::wait_for_ring();
    sh("systemctl start buildgovernor.service");
    held.wait_until_running();
    held.finish();
    agent::wait_for("it is idle", Status::is_idle);
    sh("systemctl restart buildgovernor.service");
}

fn a_gate_that_hung_meanwhile_is_replaced() {
    builds_survive(|| {
        let gate = agent::process("gate").unwrap();
        sh("systemctl stop buildgovernor.service");
        kill_process(gate, Signal::STOP).unwrap();
        sh("systemctl start buildgovernor.service");
        assert!(!agent::processes("gate").contains(&gate));
    });
}

fn a_gate_that_cannot_mount_leaves_no_dead_one() {
    agent::offer(USUAL_OFFER);
    nix::restart_daemon_if_stale();
    sh("mv /dev/fuse /dev/fuse.away");
    kill_process(agent::process("gate").unwrap(), Signal::KILL).unwrap();
    wait_until("it is said", || attempt("buildgovernor status").stdout.contains("/dev/fuse"));
    sh("mv /dev/fuse.away /dev/fuse");
    Nix.running("ungoverned", "").finish();
    attempt("grep max-jobs /run/buildgovernor/nix-jobs.conf").exited(1);
    Run.running("governed", "mem:64M").finish();
    sh("systemctl restart buildgovernor.service");
}

fn it_starts_over_a_stand_in_that_it_has_no_record_of() {
    agent::offer(USUAL_OFFER);
    sh("systemctl stop buildgovernor.service; rm /run/buildgovernor/state/host.json");
    kill_process(agent::process("gate").unwrap(), Signal::KILL).unwrap();
    sh("systemctl start buildgovernor.service");
    Run.running("first", "mem:64M").finish();
}

fn build_daemon_restarts() {
    builds_survive(|| drop(sh("systemctl restart nix-daemon.service")));
}

fn bus_restarts() {
    agent::offer(USUAL_OFFER);
    let lease = Bus::connect(System).acquire(&["mem:256M"], &[]).unwrap();
    let (running, waiting) =
        (Nix.running("running", "mem:256M"), Run.waiting("waiting", "mem:512M"));
    let agent = agent::pid();
    sh("systemctl restart dbus.service");
    let count = format!("busctl get-property {GOVERNOR} {ROOT} {GOVERNOR} Waiting");
    wait_until("the agent is on the new bus", || attempt(&count).stdout == "u 1\n");
    assert_eq!((Bus::connect(System).state(&lease), agent::pid()), ("granted".to_owned(), agent));
    drop(lease);
    running.finish();
    waiting.finish();
}

/// The gate is stopped, so that it dies while the agent is in the middle of two admissions.
fn build_admitted_as_the_gate_dies_gets_its_directory() {
    agent::offer(USUAL_OFFER);
    let first = Run.running("first", "mem:512M");
    let waiting = [Nix.waiting("nix-waiting", "mem:256M"), Run.waiting("run-waiting", "mem:256M")];
    let (gate, cgroups_before) = (agent::process("gate").unwrap(), cgroups::of_builds());
    kill_process(gate, Signal::STOP).unwrap();
    first.finish();
    wait_until("an admission has begun", || {
        cgroups::of_builds().iter().any(|cgroup| !cgroups_before.contains(cgroup))
    });
    let _ = kill_process(gate, Signal::KILL);
    for mut build in waiting {
        build.sh("grep waiting $gate/grant && test -p $gate/jobserver");
        assert!(!build.finish().stderr.contains("not available"));
    }
}

fn the_line_keeps_its_order() {
    agent::configure(USUAL_OFFER, "[[rule]]\nname = 'urgent'\npriority = 5");
    let first = Nix.running("first", "mem:512M");
    let (mut usual, mut urgent) =
        (Run.waiting("usual", "mem:512M"), Run.waiting("urgent", "mem:512M"));
    sh("systemctl stop buildgovernor.service");
    first.finish();
    sh("systemctl start buildgovernor.service");
    urgent.wait_until_running();
    usual.assert_waiting();
    urgent.finish();
    usual.finish();
}

fn units_and_groups_outlive_both() {
    agent::configure(USUAL_OFFER, &drm::config(1));
    let use_gpu = format!("probe drm {}", GPUS[0].node);
    let (mut holder, mut tester) =
        (Nix.running("holder", "gpu:1"), Run.running("tester", "test.gpu:1"));
    tester.begin(&format!("buildgovernor run --group test -- {use_gpu}"));
    tester.client.wait_for_log("waiting for gpu to enter `test`");
    for victims in [&["gate"][..], &["daemon", "gate"]] {
        agent::kill(victims);
        assert_eq!(holder.sh(&use_gpu), GPUS[0].driver);
        let status = agent::status();
        assert_eq!(status.units[0].holder, Some(status.grant("holder").id));
    }
    tester.assert_blocked();
    holder.finish();
    tester.end().succeeded().said(GPUS[0].driver);
    tester.finish();
}

/// Holds a running and a waiting build of each kind across `disruption`, and then starts another.
fn builds_survive(disruption: impl FnOnce()) {
    agent::offer(USUAL_OFFER);
    let mut running =
        [Nix.running("nix-running", "mem:256M"), Run.running("run-running", "mem:256M")];
    let mut waiting =
        [Nix.waiting("nix-waiting", "mem:256M"), Run.waiting("run-waiting", "mem:256M")];

    disruption();
    agent::wait_for("all four are known", |status| {
        status.grants.len() == 4 && status.waiting == 2 && status.remaining["mem"] == 0
    });
    for build in &mut running {
        assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
        build.sh("grep running $gate/grant");
    }

    let [first, second] = running;
    waiting[0].assert_waiting();
    first.finish();
    waiting[0].wait_until_running();
    waiting[1].assert_waiting();
    second.finish();
    for mut build in waiting {
        build.wait_until_running();
        assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
        build.finish();
    }

    let mut later = Nix.running("later", "mem:64M");
    later.sh("grep later $gate/grant");
    later.finish();
}

fn build_that_ends_meanwhile_is_released() {
    agent::offer(USUAL_OFFER);
    let early = Nix.running("early", "mem:512M");
    let patient = Run.waiting("patient", "mem:512M");
    sh("systemctl stop buildgovernor.service");
    early.finish();
    sh("systemctl start buildgovernor.service");
    patient.finish();
    wait_until("no directory is left", || sh("ls /run/buildgovernor/gate/grants").is_empty());
}

fn leases_outlive_it() {
    agent::offer(USUAL_OFFER);
    let bus = Bus::connect(System);
    let kept = bus.acquire(&["mem:256M"], &[]).unwrap();
    let closed_meanwhile = bus.acquire(&["mem:128M"], &[]).unwrap();
    let waiting = bus.acquire(&["mem:512M"], &[]).unwrap();

    sh("systemctl stop buildgovernor.service");
    drop(closed_meanwhile);
    sh("systemctl start buildgovernor.service");
    agent::wait_for("only the open leases count", |status| {
        status.grants.len() == 2 && status.remaining["mem"] == 256 * MIB
    });
    assert_eq!(bus.state(&kept), "granted");
    assert_eq!(bus.state(&waiting), "waiting");

    drop(kept);
    wait_until("the next is granted", || bus.state(&waiting) == "granted");
    drop(waiting);
    agent::wait_for("everything is returned", Status::is_idle);
}

fn it_starts_over_a_cgroup_left_behind() {
    agent::offer(USUAL_OFFER);
    sh("systemctl stop buildgovernor.service; systemctl stop buildgovernor-builds.scope");
    sh("cd /sys/fs/cgroup/buildgovernor.slice; echo +memory >cgroup.subtree_control
        mkdir -p buildgovernor-builds.scope/left
        echo +memory >buildgovernor-builds.scope/cgroup.subtree_control");
    sh("systemctl start buildgovernor.service");
    Run.running("first", "mem:64M").finish();
}

fn a_failed_start_leaves_no_dead_gate() {
    agent::offer(USUAL_OFFER);
    sh("systemctl stop buildgovernor.service; systemctl stop buildgovernor-builds.scope");
    sh("echo 'cgroup = \"/missing\"' >/tmp/broken.toml");
    attempt("buildgovernor daemon --config /tmp/broken.toml").failed().said("/missing");
    Nix.running("ungoverned", "").finish();
    sh("systemctl start buildgovernor.service");
}

/// As when the gate is killed while systemd starts its scope.
fn it_starts_over_a_scope_that_never_had_a_process() {
    agent::offer(USUAL_OFFER);
    sh("systemctl stop buildgovernor.service; systemctl stop buildgovernor-builds.scope");
    let mut zombie = std::process::Command::new("true").spawn().unwrap();
    let pid = zombie.id();
    wait_until("it has exited", || sh(&format!("cat /proc/{pid}/stat")).contains(") Z "));
    sh(&format!(
        "busctl call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
         StartTransientUnit 'ssa(sv)a(sa(sv))' buildgovernor-builds.scope fail 1 PIDs au 1 {pid} 0"
    ));
    wait_until("it is active", || {
        attempt("systemctl is-active buildgovernor-builds.scope").code == 0
    });
    zombie.wait().unwrap();
    sh("systemctl start buildgovernor.service");
    Run.running("first", "mem:64M").finish();
}

/// The agent looks into the gate too, and may have to before it answers the ring.
fn a_held_sandbox_blocks_no_other_path() {
    agent::offer(USUAL_OFFER);
    nix::restart_daemon_if_stale();
    let daemon = agent::process("daemon").unwrap();
    kill_process(daemon, Signal::STOP).unwrap();
    sh("echo 2 >/proc/sys/vm/drop_caches");
    let mut held = Nix.submit("held", "");
    agent::wait_for_ring();
    sh("stat /run/buildgovernor/gate/grants");
    kill_process(daemon, Signal::CONT).unwrap();
    held.wait_until_running();
    held.sh("cat $gate/grant");
    held.finish();
}

fn it_starts_over_half_a_subtree() {
    agent::offer(USUAL_OFFER);
    sh("systemctl stop buildgovernor.service
        cd /sys/fs/cgroup/buildgovernor.slice/buildgovernor-builds.scope/buildgovernor
        rmdir lobby builds/elastic builds
        systemctl start buildgovernor.service");
    Run.running("first", "mem:64M").finish();
}
