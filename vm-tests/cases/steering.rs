//! Pausing, cancelling, draining and setting, and who may.

use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::{GOVERNOR, GRANT, ROOT};
use test_kit::guix::{self, GuixBuild};
use test_kit::nix::{self, Derivation};
use test_kit::{Build, MIB, TOOLS, as_user, attempt, cases, cgroups, sh};

cases![
    paused_build_stands_still_through_a_restart(Nix).also(Old),
    paused_build_stands_still_through_a_restart(Run),
    drained_host_finishes_what_runs_and_admits_nothing,
    cancelled_builds_are_told_why(Nix, Run),
    lowering_the_offer_kills_nothing,
    end_of_a_raise_kills_nothing,
    memory_of_a_grant_can_be_raised.also(Old),
    only_root_steers_what_is_not_its_own,
    a_user_steers_their_own_nix_build,
    a_user_steers_their_own_guix_build,
    a_limit_binds_who_asked_the_daemon,
    builds_yield_to_other_work,
    declared_core_is_kept_on_a_smaller_offer,
];

fn paused_build_stands_still_through_a_restart(via: Via) {
    agent::offer(USUAL_OFFER);
    let mut build = via.running("napper", "mem:64M");
    sh("buildgovernor pause napper");
    build.client.wait_for_log("buildgovernor: paused by root");
    build.begin("echo awake");
    sh("systemctl restart buildgovernor.service");
    build.assert_blocked();
    sh("buildgovernor resume");
    build.end().said("awake");
    build.finish();
}

fn drained_host_finishes_what_runs_and_admits_nothing() {
    agent::offer(USUAL_OFFER);
    let running = Run.running("running", "");
    sh("buildgovernor drain");
    let mut held = Nix.waiting("held", "");
    held.client.wait_for_log("the host is drained");
    let governor = "org.buildgovernor.Governor1";
    assert_eq!(
        sh(&format!(
            "busctl get-property {governor} /org/buildgovernor/Governor1 {governor} Accepting"
        )),
        "b false"
    );
    running.finish();
    held.assert_waiting();
    sh("buildgovernor undrain");
    held.finish();
}

fn cancelled_builds_are_told_why(via: Via) {
    agent::offer(USUAL_OFFER);
    let (running, waiting) = (via.running("job-1", "mem:512M"), via.waiting("job-2", "mem:512M"));
    attempt("buildgovernor cancel job").failed().said("no running or waiting build matches `job`");
    sh("buildgovernor cancel job-2; buildgovernor cancel 'job-*'");
    waiting.refused().said("cancelled by root");
    running.outcome().failed().said("cancelled by root");
}

fn lowering_the_offer_kills_nothing() {
    agent::offer(USUAL_OFFER);
    let (mut declared, mut elastic) =
        (Run.running("declared", "mem:256M"), Run.running("elastic", ""));
    let waiting = Run.waiting("waiting", "mem:512M");
    sh("buildgovernor set mem:64M");
    declared.sh("probe allocate 200");
    elastic.sh("probe allocate 200");
    Run.submit("new", "mem:128M").refused().said("this host is set to mem:64M");
    declared.finish();
    elastic.finish();
    sh("buildgovernor set --reset");
    waiting.finish();
}

fn memory_of_a_grant_can_be_raised() {
    agent::offer(USUAL_OFFER);
    let mut build = Run.running("growing", "mem:64M");
    attempt("buildgovernor set --grant growing mem:1").failed().said("only mem:448M is free");
    attempt("buildgovernor set --grant growing mem:32M").failed().said("can only be raised");
    sh("buildgovernor set --grant growing mem:256M");
    let holder = build.sh("probe hold 150");
    attempt("buildgovernor set --grant growing --reset").failed().said("uses more memory");
    build.sh(&format!("kill {holder}"));
    agent::wait_for("it can go back", |status| {
        attempt("buildgovernor set --grant growing --reset");
        status.remaining["mem"] == 448 * MIB
    });
    build.finish();
}

fn only_root_steers_what_is_not_its_own() {
    agent::offer(USUAL_OFFER);
    let roots = Run.running("roots", "");
    let mut own = Build::under("own", &as_user("member", "buildgovernor run --name own --"));
    own.wait_until_running();
    for command in ["pause roots", "cancel roots", "set --grant roots cpu:1", "set cpu:1", "drain"]
    {
        attempt(&as_user("member", &format!("buildgovernor {command}"))).failed().said("only root");
    }
    for command in ["pause", "resume", "set --grant own cpu:1"] {
        sh(&as_user("member", &format!("buildgovernor {command}")));
    }
    assert_eq!(own.sh("nproc; cat $gate/jobs"), "1\n1");
    assert_eq!(agent::status().remaining["cpu"], 2, "a limit is no guarantee");
    sh("buildgovernor pause own");
    attempt(&as_user("member", "buildgovernor resume own")).failed().said("only root");
    sh("buildgovernor resume own");
    own.finish();
    roots.finish();
}

/// Its owner is not in the group `buildgovernor`, and the user who is refused is.
fn a_user_steers_their_own_nix_build() {
    agent::offer(USUAL_OFFER);
    let by = |user, command: &str| attempt(&as_user(user, &format!("buildgovernor {command}")));
    let derivation = Derivation::new("own", "");
    let mut own = Build::of_user("stranger", &derivation);
    own.wait_until_running();
    let path = format!("{ROOT}/grants/{}", agent::status().grant("own").id);
    let on_bus = |user, method| {
        attempt(&as_user(user, &format!("busctl call {GOVERNOR} {path} {GRANT} {method}")))
    };
    by("member", "cancel own").failed().said("only root");
    on_bus("member", "Pause").failed();
    by("stranger", "set --grant own cpu:2").failed().said("only root");
    on_bus("stranger", "Pause").succeeded();
    own.begin("echo awake");
    own.assert_blocked();
    by("stranger", "resume own").succeeded();
    own.end().said("awake");

    by("stranger", "pause").succeeded().said("paused own");
    sh("systemctl restart buildgovernor.service");
    let mut held = Build::of_user("stranger", &Derivation::new("held", ""));
    held.client.wait_for_log("its user has paused their builds");
    Nix.running("roots", "").finish();
    held.assert_waiting();
    let _rival = nix::build_as("member", &derivation);
    own.client.wait_for_log("the pause is over: another user waits for this build too");
    by("stranger", "cancel held").succeeded();
    held.refused().said("cancelled by its user");
    by("stranger", "resume").succeeded();
    own.finish();
}

fn a_user_steers_their_own_guix_build() {
    let _store = guix::connect(guix::Kind::Rootless, USUAL_OFFER, "");
    let by = |user, command: &str| attempt(&as_user(user, &format!("buildgovernor {command}")));
    let mut own = GuixBuild::submit_as("stranger", "own");
    own.client.wait_for_log(guix::STARTED);
    by("member", "pause own").failed().said("only root");
    by("stranger", "pause own").succeeded();
    own.client.wait_for_log("paused by its user");
    by("stranger", "resume own").succeeded();
    own.client.wait_for_log("resumed after");
    by("stranger", "pause own").succeeded();
    let rival = GuixBuild::submit_as("member", "own");
    own.client.wait_for_log("the pause is over: another user waits for this build too");
    by("member", "cancel own").failed().said("only root");
    by("stranger", "cancel own").succeeded();
    own.client.wait().failed().said("cancelled by its user");
    // The other user loses only time.
    rival.finish();
}

/// `member` is limited through a group, and `stranger` by name.
fn a_limit_binds_who_asked_the_daemon() {
    let tables =
        "[unix_groups.buildgovernor]\nlimit = 'cpu:1 mem:128M'\n[users.stranger]\nmax_builds = 1";
    let _store = guix::connect(guix::Kind::Rootless, USUAL_OFFER, tables);
    let of_member = |name, needs| Build::of_user("member", &Derivation::new(name, needs));
    let mut first = of_member("first", "");
    first.wait_until_running();
    let cgroup = cgroups::of_process(first.pid());
    sh(&format!("read quota period </sys/fs/cgroup{cgroup}/cpu.max; [ $quota = $period ]"));
    of_member("large", "mem:256M").refused().said("the limit of group buildgovernor is mem:128M");
    let mut second = of_member("second", "");
    second.client.wait_for_log("cores: group buildgovernor holds 1 of 1");

    let mut own = GuixBuild::submit_as("stranger", "own");
    own.client.wait_for_log(guix::STARTED);
    sh("systemctl restart buildgovernor.service");
    let mut next = Build::of_user("stranger", &Derivation::new("next", ""));
    next.client.wait_for_log("builds at once: user stranger holds 1 of 1");
    second.assert_waiting();
    Nix.running("roots", "mem:256M").finish();
    own.finish();
    [first, second, next].into_iter().for_each(|build| drop(build.finish()));
}

/// Both spin on both cores, where equal weights would give each one.
fn builds_yield_to_other_work() {
    agent::offer(USUAL_OFFER);
    let mut build = Run.running("background", "");
    sh(&format!("systemd-run --quiet --unit foreground -p CPUWeight=100 {TOOLS}/probe spin 2 60"));
    let cores: f64 = build.sh("probe spin 2 3").parse().unwrap();
    sh("systemctl stop foreground");
    assert!(cores < 0.7, "the build got {cores} cores");
    build.finish();
}

fn declared_core_is_kept_on_a_smaller_offer() {
    agent::offer("cpu:1 mem:512M");
    let mut rival = Run.running("rival", "");
    assert_eq!(rival.sh("nproc"), "1");
    let spinner = rival.sh("while :; do :; done >/dev/null 2>&1 & echo $!");
    let mut declared = Run.running("declared", "cpu:1");
    let share: f64 = declared.sh("probe spin 1 3").parse().unwrap();
    assert!(share > 0.75, "the declared build got {share} of its core");
    rival.sh(&format!("kill {spinner}"));
    declared.finish();
    rival.finish();
}

fn end_of_a_raise_kills_nothing() {
    agent::offer(USUAL_OFFER);
    let (mut declared, mut elastic) =
        (Run.running("declared", "mem:64M cpu:1"), Run.running("elastic", ""));
    sh(
        "buildgovernor set mem:1 --for 1h; buildgovernor set --grant declared mem:256M cpu:2 --for 1h",
    );
    let holders = [declared.sh("probe hold 100"), elastic.sh("probe hold 500")];
    sh(
        "buildgovernor set --grant declared mem:256M cpu:2 --for 1ms; buildgovernor set mem:1 --for 1ms",
    );
    declared.client.wait_for_log("it keeps its mem");
    agent::wait_for("the rest goes back", |status| {
        status.remaining["cpu"] == 1 && status.capacity["mem"] == 512 * MIB
    });
    for (mut build, holder) in [declared, elastic].into_iter().zip(holders) {
        build.sh(&format!("kill {holder}"));
        build.finish();
    }
}
