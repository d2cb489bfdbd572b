//! A declared amount is a guarantee and a cap.

use std::time::{Duration, Instant};

use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::nix::Derivation;
use test_kit::{Build, MIB, Process, TOOLS, cases, sh, wait_until};

cases![
    build_past_its_memory_dies_alone(Nix).also(Old),
    build_past_its_memory_dies_alone(Run),
    files_left_in_a_tmpfs_cost_the_next_build_nothing.also(Old),
    one_cpu_is_seen_and_enforced.also(Old),
    builds_get_different_cores_and_may_leave_them,
    grant_file_says_what_is_held(Nix, Run),
    waiting_never_trips_max_silent_time,
    nothing_is_written_outside_the_subtree.also(Old),
];

fn build_past_its_memory_dies_alone(via: Via) {
    agent::offer(USUAL_OFFER);
    let mut neighbour = Run.running("neighbour", "mem:128M");
    let holder = neighbour.sh("probe hold 80");
    let mut greedy = via.running("greedy", "mem:64M");
    greedy.sh("probe allocate 40");
    greedy.begin("probe allocate 100");
    greedy.outcome().failed().said("out of memory: probe was killed at the declared mem:64M");
    neighbour.sh(&format!("grep VmRSS /proc/{holder}/status && kill {holder}"));
    neighbour.finish();
}

fn one_cpu_is_seen_and_enforced() {
    agent::offer(USUAL_OFFER);
    let mut build = Build::of(&Derivation::new("single", "cpu:1"), "--cores 2");
    build.wait_until_running();
    assert_eq!(build.sh("nproc"), "1");
    assert_eq!(build.sh("echo $NIX_BUILD_CORES"), "1");
    let cores: f64 = build.sh("probe spin 4 2").parse().unwrap();
    assert!((0.3..1.1).contains(&cores), "it used {cores} cores");
    build.finish();
}

fn builds_get_different_cores_and_may_leave_them() {
    agent::offer(USUAL_OFFER);
    let mut builds = ["first", "second"].map(|name| Run.running(name, "cpu:1"));
    let [first, second] =
        builds.each_mut().map(|build| build.sh("grep Cpus_allowed_list /proc/self/status"));
    assert_ne!(first, second);
    for build in &mut builds {
        assert_eq!(build.sh("taskset 1 true && taskset 2 true && nproc"), "1");
    }
    let cores: f64 = builds[0].sh("taskset 3 probe spin 4 2").parse().unwrap();
    assert!((0.3..1.1).contains(&cores), "it used {cores} cores");
    let third = Run.waiting("third", "cpu:1");
    for build in builds {
        build.finish();
    }
    third.finish();
}

fn grant_file_says_what_is_held(via: Via) {
    agent::offer(USUAL_OFFER);
    let mut build = via.running("curious", "mem=128M cpu:1");
    let grant: serde_json::Value = serde_json::from_str(&build.sh("cat $gate/grant")).unwrap();
    assert_eq!(grant["name"], "curious");
    assert_eq!(grant["held"]["mem"], 128 * MIB);
    assert_eq!(grant["held"]["cpu"], 1);
    build.finish();
}

fn waiting_never_trips_max_silent_time() {
    agent::offer(USUAL_OFFER);
    let holder = Run.running("holder", "mem:512M");
    let mut quiet = Build::of(&Derivation::new("quiet", "mem:256M"), "--max-silent-time 15");
    quiet.client.wait_for_log("waiting for");
    let since = Instant::now();
    wait_until("the limit has passed", || {
        since.elapsed() > Duration::from_secs(17) || quiet.client.has_exited()
    });
    quiet.assert_waiting();
    holder.finish();
    quiet.finish();
}

fn files_left_in_a_tmpfs_cost_the_next_build_nothing() {
    agent::offer(USUAL_OFFER);
    sh("buildgovernor run --need mem:512M -- fallocate --length 300M /dev/shm/left-behind");
    sh(&format!(
        "buildgovernor run --need mem:512M -- {TOOLS}/probe allocate 300; rm /dev/shm/left-behind"
    ));
}

/// fanotify reports each file that is closed after writing, with its writer.
fn nothing_is_written_outside_the_subtree() {
    agent::offer(USUAL_OFFER);
    let hierarchies =
        sh("findmnt --noheadings --list --types cgroup,cgroup2 --output TARGET | xargs");
    let mut watcher = Process::spawn("writes", &format!("probe watch-writes '{hierarchies}'"));
    watcher.wait_for_log("watching");
    agent::kill(&["daemon", "gate"]);
    for (via, needs) in [(Nix, "mem:64M cpu:1"), (Run, "")] {
        via.running("writer", needs).finish();
    }
    let (log, agent) = (watcher.log(), format!("{} ", agent::pid()));
    let is_ours = |line: &str| line.contains("/buildgovernor/") || line.contains("-builds.scope/");
    // systemd's child joins the unit's cgroups before it becomes the agent.
    let written: Vec<&str> = (log.lines().filter(|line| line.starts_with(&agent)))
        .skip_while(|line| line.ends_with("/cgroup.procs") && !is_ours(line))
        .collect();
    assert!(written.iter().any(|line| line.contains("/cpu.")), "{log}");
    assert!(written.iter().all(|line| is_ours(line)), "{written:?}");
}
