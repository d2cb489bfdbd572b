//! Anyone may read. Root and the group `buildgovernor` may acquire.

use rustix::process::{PidfdFlags, pidfd_open};

use test_kit::Guest::Old;
use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::{Bus, GOVERNOR, GRANT, ROOT, Transport};
use test_kit::nix::Derivation;
use test_kit::{Build, MIB, Process, TOOLS, as_user, attempt, cases, cgroups, sh, wait_until};

cases![
    stranger_may_read,
    stranger_may_not_acquire,
    member_may_acquire,
    only_root_may_cancel_for_others,
    gate_directory_is_its_owners_alone,
    log_names_only_its_own_users_builds,
    users_own_sandbox_is_not_believed.also(Old),
    member_cannot_move_or_steer_anothers_process,
    build_cannot_reach_anothers_directory_or_token,
    reused_pid_is_not_taken_for_a_build,
];

fn stranger_may_read() {
    agent::offer(USUAL_OFFER);
    let build = Run.running("visible", "mem:64M");
    attempt(&as_user("stranger", "buildgovernor status")).succeeded().said("visible");
    let capacity = format!("busctl get-property {GOVERNOR} {ROOT} {GOVERNOR} Capacity");
    attempt(&as_user("stranger", &capacity)).succeeded().said("536870912");
    build.finish();
}

fn stranger_may_not_acquire() {
    agent::offer(USUAL_OFFER);
    let run = as_user("stranger", "buildgovernor run --need mem:64M -- echo ran");
    assert_eq!(attempt(&run).exited(125).stdout, "");
    let acquire =
        format!("busctl call {GOVERNOR} {ROOT} {GOVERNOR} Acquire 'asa{{sv}}' 1 mem:64M 0");
    attempt(&as_user("stranger", &acquire)).failed();
    sh(&as_user("member", &acquire));
}

fn member_may_acquire() {
    agent::offer(USUAL_OFFER);
    let mut build = members_build();
    assert_eq!(build.sh("id -u"), sh("id -u member"));
    assert_eq!(cgroups::memory_limit(build.pid()), Some(64 * MIB));
    build.finish();
}

fn only_root_may_cancel_for_others() {
    agent::offer(USUAL_OFFER);
    let (roots, members) = (Run.running("roots", "mem:64M"), members_build());
    let status = agent::status();
    let cancel = |name| {
        let path = format!("{ROOT}/grants/{}", status.grant(name).id);
        // Unlike busctl, dbus-send prints an error's name.
        format!("dbus-send --system --print-reply --dest={GOVERNOR} {path} {GRANT}.Cancel")
    };
    attempt(&as_user("member", &cancel("roots"))).failed().said("AccessDenied");
    roots.finish();
    sh(&cancel("members"));
    members.outcome().failed();
}

fn log_names_only_its_own_users_builds() {
    agent::offer(USUAL_OFFER);
    let (members, roots) = (members_build(), Run.running("roots", "mem:256M"));
    let anonymous = format!("build {} holds 64M", agent::status().grant("members").id);
    let waiter = Nix.waiting("waiter", "mem:512M");
    let refusal = sh(&format!("busctl call {GOVERNOR} {ROOT} {GOVERNOR} Fits as 1 mem:512M"));
    assert!(refusal.contains(&anonymous) && !refusal.contains("roots"));
    members.finish();
    roots.finish();
    let log = waiter.finish().said("roots holds 256M").said(&anonymous).stderr;
    assert!(!log.contains("members"));
}

fn gate_directory_is_its_owners_alone() {
    agent::offer(USUAL_OFFER);
    let mut build = members_build();
    let read = format!("cat {}/grant", agent::status().grant("members").directory());
    // The owner goes first, so that the kernel has the entries cached.
    build.sh(&read);
    attempt(&as_user("stranger", &read)).failed();
    build.finish();
}

/// Any user can be PID 1 of a namespace, mount a chroot, look at the doorbell and call exec, as a
/// sandbox does. A set-uid helper even gives it namespaces that root has made.
fn users_own_sandbox_is_not_believed() {
    agent::offer(USUAL_OFFER);
    let chroot = "/tmp/0abc-imitation.drv.chroot";
    sh(&format!("mkdir -p {chroot}"));
    let step = |script: &str| format!("{TOOLS}/sh -c '{script}; exec \"$@\"' -");
    let (mount, ring) = (
        step(&format!("mount -t tmpfs none {chroot}")),
        step(&format!("test -e {}", agent::DOORBELL)),
    );
    let unshare = "env requiredSystemFeatures=mem:512M unshare --pid --fork --mount";
    let imitations = [
        as_user("stranger", &format!("{unshare} --map-root-user {mount} {ring}")),
        format!("{unshare} {mount} /usr/bin/{}", as_user("stranger", &ring)),
    ];
    for imitation in imitations {
        let mut build = Build::under("imitation", &imitation);
        assert_eq!(build.sh("echo $$"), "1");
        assert!(agent::status().is_idle());
        build.finish();
    }
    let mut roots = Build::under("imitation", &format!("{unshare} {mount} {ring}"));
    roots.wait_until_running();
    assert_eq!(agent::status().remaining["mem"], 0, "who does it is all that differs");
    roots.finish();
}

fn member_cannot_move_or_steer_anothers_process() {
    agent::offer(USUAL_OFFER);
    let (roots, bystander) =
        (Run.running("roots", "mem:64M"), Process::spawn("bystander", "sleep 600"));
    let cgroup = cgroups::of_process(bystander.pid());
    let pidfd = pidfd_open(bystander.pid(), PidfdFlags::empty()).unwrap();
    for transport in [Transport::System, Transport::Socket] {
        let option = ("pidfd", zbus::zvariant::Fd::from(&pidfd).into());
        let refusal = Bus::connect_as("member", transport).acquire(&["mem:64M"], &[option]);
        assert!(refusal.unwrap_err().to_string().contains("another user's process"));
    }
    assert_eq!(cgroups::of_process(bystander.pid()), cgroup);
    for command in ["pause roots", "cancel roots", "set --grant roots cpu:1"] {
        attempt(&as_user("member", &format!("buildgovernor {command}"))).failed().said("only root");
    }
    roots.finish();
}

fn build_cannot_reach_anothers_directory_or_token() {
    agent::offer(USUAL_OFFER);
    let (mut victim, mut members) = (Build::with_jobserver("victim", "mem:64M"), members_build());
    let mut sandbox = Build::of(
        &Derivation::new("sandbox", ""),
        "--option extra-sandbox-paths /run/buildgovernor/gate",
    );
    let (token, directory) =
        (victim.sh("echo $BUILDTOKEN"), agent::status().grant("victim").directory());
    assert_eq!(token.len(), 32);
    for build in [&mut members, &mut sandbox] {
        for entry in ["grant", "jobserver", "dev", "groups"] {
            build.attempt(&format!("stat {directory}/{entry}")).failed().said("Permission denied");
        }
        assert_eq!(build.sh("ls /run/buildgovernor/gate/grants | wc -l"), "1");
    }
    let all = format!(
        "sh -c 'buildgovernor status --json; buildgovernor why victim; grep -rs . /run/buildgovernor
        busctl call {GOVERNOR} {ROOT} org.freedesktop.DBus.ObjectManager GetManagedObjects'"
    );
    let seen = sh(&as_user("member", &all));
    assert!(seen.contains("victim") && !seen.contains(&token));
    [victim, members, sandbox].into_iter().for_each(|build| drop(build.finish()));
}

fn reused_pid_is_not_taken_for_a_build() {
    agent::offer(USUAL_OFFER);
    let mut build = Nix.running("ended", "mem:64M");
    let first = sh(&format!("ps -o ppid= -p {}", build.pid().as_raw_nonzero()));
    sh("systemctl stop buildgovernor.service");
    build.finish();
    let mut heir = None;
    wait_until("another process has the pid", || {
        std::fs::write(
            "/proc/sys/kernel/ns_last_pid",
            (first.parse::<u32>().unwrap() - 1).to_string(),
        )
        .unwrap();
        heir.insert(Process::spawn("heir", "sleep 600")).pid().as_raw_nonzero().to_string() == first
    });
    let mut heir = heir.unwrap();
    let cgroup = cgroups::of_process(heir.pid());
    sh("systemctl start buildgovernor.service");
    assert!(agent::status().is_idle());
    assert!(!heir.has_exited() && cgroups::of_process(heir.pid()) == cgroup);
}

fn members_build() -> Build {
    let run = as_user("member", "buildgovernor run --name members --need mem:64M --");
    let mut build = Build::under("members", &run);
    build.wait_until_running();
    build
}
