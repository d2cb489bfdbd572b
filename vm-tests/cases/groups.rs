//! What a build needs only for a while, it holds only while it is inside a group.

use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::drm::{self, GPUS};
use test_kit::{Build, MIB, cases, cgroups, sh, wait_until};

cases![
    builds_overlap_only_outside_the_group(Nix, Run),
    unit_is_held_back_while_it_is_still_open(Nix, Run),
    killed_member_frees_the_unit,
    wait_outlasts_a_pause,
    undeclared_group_is_an_error(Nix, Run),
    run_holds_the_group_for_one_command,
    run_is_in_the_group_throughout,
    needs_add_to_the_base_grant.also(Old),
    group_that_can_never_fit_is_refused_at_admission,
    admission_avoids_a_deadlock,
];

fn offer_one_gpu() {
    agent::configure(USUAL_OFFER, &drm::config(1));
}

fn use_gpu() -> String {
    format!("probe drm {}", GPUS[0].node)
}

/// Has the build ask for the group, and asserts that it must wait and is told so.
fn queue_for_group(build: &mut Build) {
    build.begin_entering_group("test");
    build.client.wait_for_log("buildgovernor: waiting for");
    build.assert_blocked();
}

fn builds_overlap_only_outside_the_group(via: Via) {
    offer_one_gpu();
    let mut first = via.submit("first", "mem:64M test.gpu:1");
    let mut second = via.running("second", "mem:64M test.gpu:1");
    first.attempt(&use_gpu()).failed();
    assert_eq!(agent::status().remaining["gpu"], 1);

    first.enter_group("test");
    first.sh(&format!("{} && probe drm $gate/dev/gpu/*", use_gpu()));
    assert_eq!(agent::status().grant("first").groups, ["test"]);
    second.attempt(&use_gpu()).failed();
    queue_for_group(&mut second);

    first.leave_group();
    second.end().succeeded();
    second.sh(&use_gpu());
    first.attempt(&use_gpu()).failed();
    first.finish();
    second.finish();
}

/// An open descriptor cannot be revoked, so leaving the group is not enough.
fn unit_is_held_back_while_it_is_still_open(via: Via) {
    offer_one_gpu();
    let mut first = via.running("first", "test.gpu:1");
    let mut second = Run.running("second", "test.gpu:1");
    first.enter_group("test");
    first.sh(&format!("command exec 5<>{}", GPUS[0].node));
    first.leave_group();
    first.wait_until_denied(&use_gpu());
    queue_for_group(&mut second);

    first.sh("exec 5>&-");
    second.end().succeeded();
    second.sh(&use_gpu());
    first.finish();
    second.finish();
}

fn killed_member_frees_the_unit() {
    offer_one_gpu();
    let [mut member, mut quitter, mut next] =
        ["member", "quitter", "next"].map(|name| Run.running(name, "test.gpu:1"));
    member.enter_group("test");
    queue_for_group(&mut quitter);
    queue_for_group(&mut next);
    quitter.kill();
    member.kill();
    next.end().succeeded();
    next.sh(&use_gpu());
    next.finish();
}

fn wait_outlasts_a_pause() {
    offer_one_gpu();
    let [mut member, mut next] = ["member", "next"].map(|name| Run.running(name, "test.gpu:1"));
    member.enter_group("test");
    next.begin("probe open $gate/groups/test");
    next.client.wait_for_log("buildgovernor: waiting for");
    sh("buildgovernor pause next; buildgovernor resume next");
    next.assert_blocked();
    member.finish();
    next.end().succeeded();
    next.finish();
}

fn undeclared_group_is_an_error(via: Via) {
    offer_one_gpu();
    let mut build = via.running("lost", "test.gpu:1");
    build.attempt("cat $gate/groups/bench").failed().said("No such file");
    build.client.wait_for_log("there is no group `bench` in this build's needs");
    build.finish();
}

fn run_holds_the_group_for_one_command() {
    offer_one_gpu();
    let mut build = Run.running("outer", "test.gpu:1");
    let driver = build.sh(&format!("buildgovernor run --group test -- {}", use_gpu()));
    assert_eq!(driver, GPUS[0].driver);
    agent::wait_for("the unit is returned", |status| status.remaining["gpu"] == 1);
    build.attempt(&use_gpu()).failed();
    build.attempt("buildgovernor run --group bench -- true").exited(125).said("bench");
    build.finish();
}

fn run_is_in_the_group_throughout() {
    offer_one_gpu();
    let mut build = Build::under("tester", "buildgovernor run --need test.gpu:1 --group test --");
    build.sh(&use_gpu());
    assert_eq!(agent::status().remaining["gpu"], 0);
    build.finish();
}

fn needs_add_to_the_base_grant() {
    offer_one_gpu();
    let mut build = Nix.running("growing", "mem:64M test.mem:128M");
    let pid = build.pid();
    assert_eq!(cgroups::memory_limit(pid), Some(64 * MIB));
    build.enter_group("test");
    assert_eq!(agent::status().remaining["mem"], 320 * MIB);
    assert_eq!(cgroups::memory_limit(pid), Some(192 * MIB));
    build.sh("probe allocate 128");
    build.leave_group();
    wait_until("the limit is back", || cgroups::memory_limit(pid) == Some(64 * MIB));
    build.finish();
}

/// Each amount is advertised, and only their sum is too much.
fn group_that_can_never_fit_is_refused_at_admission() {
    offer_one_gpu();
    Nix.submit("giant", "mem:256M test.mem:384M").refused().said("can never run here");
}

/// Both base grants fit together, but then neither build could ever enter its group.
fn admission_avoids_a_deadlock() {
    offer_one_gpu();
    let mut first = Run.running("first", "mem:256M test.mem:256M");
    let mut second = Run.waiting("second", "mem:256M test.mem:256M");
    first.enter_group("test");
    first.finish();
    second.enter_group("test");
    second.finish();
}
