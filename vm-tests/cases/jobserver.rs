//! Real make and ninja follow a grant's jobserver. The old guest has make 4.3, the current one 4.4.

use test_kit::CHECKOUT;
use test_kit::Guest::Old;
use test_kit::Via::Run;
use test_kit::guix::{RENDERED, unpack_rendered};
use test_kit::nix::Derivation;
use test_kit::{Build, Project, agent, cases, sh, wait_until};

cases![
    make_runs_the_granted_jobs.also(Old),
    ninja_runs_the_granted_jobs,
    ninja_started_by_make_runs_the_granted_jobs,
    rivals_share_and_the_survivor_takes_over,
    idle_slots_are_lent_and_declared_ones_are_not,
    make_follows_the_offer_up_and_down,
    ninja_follows_its_grant_up_and_down,
    killed_clients_lose_no_token,
    stalled_client_gets_no_extra_token,
    tokens_survive_a_restart,
    a_running_make_is_steered_after_the_gate_has_died,
    nix_hook_follows_the_jobserver,
    guix_hook_follows_the_jobserver,
];

/// More than the guest has cores, so that no tool's own default could give the same count.
const OFFER: &str = "cpu:6 mem:512M";

/// A grant in which `tool` builds a project in the background.
fn building(name: &str, needs: &str, tool: &str) -> (Build, Project) {
    let (mut build, project) = (Build::with_jobserver(name, needs), Project::new(name));
    build.sh(&format!("/usr/bin/{tool} -C {} >/dev/null &", project.directory));
    (build, project)
}

fn cancel(build: Build) {
    sh(&format!("buildgovernor cancel {}", build.name()));
    build.outcome().failed();
}

fn runs_the_granted_jobs(tool: &str) {
    agent::offer(OFFER);
    let (mut build, mut project) = building("five", "cpu:5", tool);
    project.assert_runs(5);
    assert_eq!(build.sh("cat $gate/jobs"), "5");
    cancel(build);
}

fn make_runs_the_granted_jobs() {
    runs_the_granted_jobs("make");
}

fn ninja_runs_the_granted_jobs() {
    runs_the_granted_jobs("ninja");
}

fn ninja_started_by_make_runs_the_granted_jobs() {
    agent::offer(OFFER);
    let (mut build, mut project) = (Build::with_jobserver("five", "cpu:5"), Project::new("five"));
    let rule = format!("outer: ; +/usr/bin/ninja -C {}", project.directory);
    build.sh(&format!("/usr/bin/make --eval '{rule}' outer >/dev/null &"));
    project.assert_runs(5);
    cancel(build);
}

fn rivals_share_and_the_survivor_takes_over() {
    agent::offer(OFFER);
    let (make, mut made) = building("make", "", "make");
    made.assert_runs(6);
    let (ninja, mut ninjas) = building("ninja", "", "ninja");
    ninjas.settle_at("ninja", 3);
    made.settle_at("make", 3);
    // While make was between two jobs, ninja may have been lent its slot.
    ninjas.settle_at("ninja", 3);
    cancel(make);
    ninjas.settle_at("ninja", 6);
    cancel(ninja);
}

fn idle_slots_are_lent_and_declared_ones_are_not() {
    agent::offer(OFFER);
    let (serial, declared) = (Run.running("serial", ""), Run.running("declared", "cpu:1"));
    let (wide, mut project) = building("wide", "", "make");
    project.assert_runs(4);
    declared.finish();
    project.assert_runs(5);
    serial.finish();
    project.assert_runs(6);
    cancel(wide);
}

fn make_follows_the_offer_up_and_down() {
    agent::offer(OFFER);
    sh("buildgovernor set cpu:2");
    let (build, mut project) = building("long", "", "make");
    project.assert_runs(2);
    sh("buildgovernor set cpu:7 --for 1h");
    project.assert_runs(7);
    sh("buildgovernor set cpu:7 --for 100ms");
    agent::wait_for("the time is up", |status| status.capacity["cpu"] == 2);
    assert_eq!(project.running(), 7, "shrinking kills nothing");
    project.settle_at("long", 2);
    sh("buildgovernor set --reset");
    project.assert_runs(6);
    cancel(build);
}

fn ninja_follows_its_grant_up_and_down() {
    agent::offer(OFFER);
    let (mut build, mut project) = building("long", "cpu:1", "ninja");
    project.assert_runs(1);
    sh("buildgovernor set --grant long cpu:5 --for 1h");
    assert_eq!(build.sh("nproc"), "2");
    project.settle_at("long", 5);
    sh("buildgovernor set --grant long cpu:5 --for 100ms");
    agent::wait_for("the time is up", |status| status.remaining["cpu"] == 5);
    project.settle_at("long", 1);
    assert_eq!(build.sh("nproc"), "1");
    cancel(build);
}

fn killed_clients_lose_no_token() {
    agent::offer(OFFER);
    let (mut build, mut project) = building("killer", "cpu:6", "make");
    project.assert_runs(6);
    // Beside the survivor, which keeps the FIFO open throughout, they compete for what it returns.
    let victim =
        "printf 'all: a b c d e f g h\\na b c d e f g h:\\n\\t@usleep 20000\\n' >/tmp/victim.mk";
    build.sh(victim);
    for round in 0..40u32 {
        let microseconds = round.wrapping_mul(2_654_435_761) % 150_000;
        build.sh(&format!("/usr/bin/make -f /tmp/victim.mk >/dev/null 2>&1 & usleep {microseconds}; kill -KILL $! 2>/dev/null; wait $!; true"));
        project.end_one_job();
    }
    project.assert_runs(6);

    // Killed with every token in hand, and then some that nobody was given.
    build.sh("killall -KILL make");
    project.forget_jobs();
    wait_until("the tokens are back", || build.sh("probe unread $gate/jobserver") == "5");
    build.sh("printf 0123456789 >$gate/jobserver");
    wait_until("the surplus is dropped", || build.sh("probe unread $gate/jobserver") == "5");
    build.finish();
}

/// Its jobs have ended and are not reaped, so no running process stands for their tokens.
fn stalled_client_gets_no_extra_token() {
    agent::offer(OFFER);
    let (mut build, mut project) = building("stalled", "cpu:4", "make");
    project.assert_runs(4);
    build.sh("kill -STOP $!");
    project.forget_jobs();
    // Long enough for three audits.
    build.sh("sleep 4; kill -CONT $!");
    project.assert_runs(4);
    cancel(build);
}

fn tokens_survive_a_restart() {
    agent::offer(OFFER);
    let (busy, mut project) = building("busy", "cpu:3", "make");
    let mut idle = Run.running("idle", "cpu:3");
    project.assert_runs(3);
    sh("systemctl restart buildgovernor.service");
    project.assert_runs(3);
    wait_until("the tokens are there", || idle.sh("probe unread $gate/jobserver") == "2");
    idle.finish();
    cancel(busy);
}

fn a_running_make_is_steered_after_the_gate_has_died() {
    agent::offer(OFFER);
    let (mut build, mut project) = building("busy", "cpu:2", "make");
    project.assert_runs(2);
    for (victims, jobs) in [(&["gate"][..], 3), (&["daemon", "gate"], 4)] {
        agent::kill(victims);
        sh(&format!("buildgovernor set --grant busy cpu:{jobs}"));
        project.assert_runs(jobs);
    }
    wait_until("the new FIFO is empty", || build.sh("probe unread $gate/jobserver") == "0");
    build.sh("kill -KILL $!");
    project.forget_jobs();
    wait_until("it gets the tokens", || build.sh("probe unread $gate/jobserver") == "3");
    cancel(build);
}

/// A sandbox that has the guest's own dynamic programs.
fn sandbox_with_tools(name: &str, needs: &str) -> Build {
    let paths = "/usr /lib64=/usr/lib64 /lib=/usr/lib /opt/vm-tests/checkout";
    Build::of(&Derivation::new(name, needs), &format!("--option extra-sandbox-paths '{paths}'"))
}

fn nix_hook_follows_the_jobserver() {
    agent::offer(OFFER);
    let (mut serial, mut parallel) = (Project::new("serial"), Project::new("parallel"));
    let package = "withJobserver { overrideAttrs = change: change { }; }";
    sh(&format!(
        "nix-instantiate --eval --raw -E 'with (import {CHECKOUT} {{ }}).lib; ({package}).postHook' >{0}/build
        echo 'make -C {0} & make -j2 -C {1} & wait' >>{0}/build",
        serial.directory, parallel.directory
    ));
    let mut build = sandbox_with_tools("hooked", "cpu:4");
    build.sh(&format!("PATH=/usr/bin /usr/bin/bash -eu {}/build >/dev/null &", serial.directory));
    serial.assert_runs(1);
    parallel.assert_runs(4);
    sh("buildgovernor set --grant hooked cpu:2");
    parallel.settle_at("hooked", 2);
    cancel(build);
}

fn guix_hook_follows_the_jobserver() {
    agent::offer(OFFER);
    let mut project = Project::new("parallel");
    let directory = project.directory.clone();
    unpack_rendered();
    sh(&format!("cp {RENDERED}/phases.scm {directory}"));
    let mut build = sandbox_with_tools("hooked", "cpu:4");
    build.sh(&format!("PATH=/usr/bin /usr/bin/guile-3.0 --no-auto-compile {directory}/phases.scm make -j 2 -C {directory} >&4 2>&4 &"));
    project.assert_runs(4);
    cancel(build);
}
