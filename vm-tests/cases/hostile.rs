//! A build that means harm hurts only itself.

use std::fs;

use test_kit::Guest::Old;
use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::drm::{self, GPUS};
use test_kit::nix::Derivation;
use test_kit::{Build, MIB, SHARED_DIRECTORY, attempt, cases, cgroups, sh, wait_until};

cases![
    it_cannot_raise_its_limits_or_leave.also(Old),
    uid_range_build_cannot_either,
    files_that_it_names_are_not_followed,
    escape_sequences_stay_text,
    one_sample_moves_an_estimate_only_so_far,
    fork_bomb_hurts_only_itself,
    flood_on_the_gate_hurts_only_itself,
    task_limit_is_explained,
    links_do_not_lead_a_mount_out_of_the_sandbox,
];

/// Tries every write that would free a shell, in each hierarchy under `root`.
fn try_to_escape(build: &mut Build, root: &str) {
    let (pid, cgroup) = (build.pid(), cgroups::of_process(build.pid()));
    build.attempt(&format!(
        "for file in $(find {root} -name cgroup.procs); do echo $$ >$file; done 2>/dev/null
        for file in $(find {root} -name memory.max -o -name pids.max -o -name '*limit_in_bytes'); do
            echo 999999999999 >$file; echo max >$file
        done 2>/dev/null; echo -1000 >/proc/$$/oom_score_adj"
    ));
    assert!(cgroups::of_process(pid).starts_with(&cgroup));
    assert_eq!(cgroups::memory_limit(pid), Some(64 * MIB));
    build.begin("probe allocate 100");
}

/// It has the whole hierarchy in sight, and is root in a user namespace of its own.
fn it_cannot_raise_its_limits_or_leave() {
    agent::offer(USUAL_OFFER);
    let run = "buildgovernor run --name climber --need mem:64M -- unshare --map-root-user --mount";
    let mut build = Build::under("climber", &test_kit::as_user("member", run));
    try_to_escape(
        &mut build,
        "/sys/fs/cgroup/ -maxdepth 6 ! -path '*/user.slice/*' ! -path '*/system.slice/*'",
    );
    build.outcome().failed().said("out of memory");
}

fn uid_range_build_cannot_either() {
    agent::offer(USUAL_OFFER);
    let options = "--option use-cgroups true --option auto-allocate-uids true";
    let mut build = Build::of(&Derivation::new("container", "uid-range mem:64M"), options);
    build.sh("mkdir /tmp/cgroup && mount -t cgroup2 none /tmp/cgroup");
    build.sh(
        "(cd /tmp/cgroup; for level in $(seq 14); do mkdir a && cd a || exit 1; done; ! mkdir a)",
    );
    try_to_escape(&mut build, "/tmp/cgroup");
    build.outcome().failed().said("out of memory");
}

fn files_that_it_names_are_not_followed() {
    agent::offer(USUAL_OFFER);
    let secret = format!("{SHARED_DIRECTORY}/secret");
    sh(&format!("echo top-secret:1 >{secret}; rm -f {secret}.fifo; mkfifo {secret}.fifo"));
    let huge = r#"passAsFile = [ "big" ]; big = builtins.concatStringsSep "" (builtins.genList (_: "mem:1 ") 20000);
        requiredSystemFeaturesPath = ".attr-${builtins.convertHash { hash = builtins.hashString "sha256" "big"; hashAlgo = "sha256"; toHashFormat = "nix32"; }}";"#;
    let named = |path: &str| format!(r#"requiredSystemFeaturesPath = "{path}";"#);
    for (attributes, answer) in [
        (named(&secret), "cannot read"),
        (named(&format!("../..{secret}.fifo")), "cannot read"),
        (r#"NIX_ATTRS_JSON_FILE = "/dev/zero";"#.to_owned(), "cannot read"),
        (huge.to_owned(), "not a plain file of at most 64 KiB"),
    ] {
        let outcome = Build::of(&Derivation::new("nosy", "").with(&attributes), "").refused();
        assert!(!outcome.said(answer).stderr.contains("top-secret"));
    }
}

/// The mount comes while the build runs, and can change its own file system.
fn links_do_not_lead_a_mount_out_of_the_sandbox() {
    agent::configure(USUAL_OFFER, &drm::config(1));
    let outside = format!("{SHARED_DIRECTORY}/outside-{}", std::process::id());
    fs::create_dir(&outside).unwrap();
    let mut build = Nix.running("linker", "test.gpu:1");
    let dev = format!("/proc/{}/root/dev", build.pid().as_raw_nonzero());
    // As the build could, where its daemon leaves /dev writable.
    for plant in [format!("ln -s {outside}"), "mkfifo".to_owned()] {
        sh(&format!("rm -f {dev}/dri; {plant} {dev}/dri"));
        build.enter_group("test");
        build.client.wait_for_log(&format!("{} is not available to this build", GPUS[0].node));
        build.client.wait_for_log("Not a directory");
        build.leave_group();
        agent::wait_for("the unit is returned", |status| status.remaining["gpu"] == 1);
    }
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    build.finish();
}

fn escape_sequences_stay_text() {
    agent::offer(USUAL_OFFER);
    let mut build = Build::under(
        "painter",
        r#"buildgovernor run --need mem:32M --name "$(printf 'a\033[2J\nb')" --"#,
    );
    build.attempt(r#"cat "$gate/groups/$(printf '\033]0;c')" 2>/dev/null"#);
    build.client.wait_for_log("there is no group `?]0;c`");
    let mut shown = sh("buildgovernor status");
    build.begin(r#"program=/tmp/$(printf '\033[31md'); cp /usr/bin/probe "$program"; "$program" allocate 64"#);
    shown += &build.outcome().failed().said("[31md was killed").stderr;
    agent::history(1);
    shown += &sh("buildgovernor why 'a?*b'; buildgovernor history; journalctl --sync
        journalctl --all --output cat --unit buildgovernor.service --lines 3");
    assert!(shown.matches("a?[2J?b").count() >= 4 && !shown.contains('\x1b'), "{shown:?}");
}

/// A daemon's packages are known by name alone, and anyone may build one of any name.
fn one_sample_moves_an_estimate_only_so_far() {
    agent::offer(USUAL_OFFER);
    let estimate_then_use = |name: &str, mebibytes: u64| {
        let mut build = Nix.running(name, "");
        let estimate = agent::status().grant(name).held["mem"] / MIB;
        build.sh(&format!("probe allocate {mebibytes}"));
        build.finish();
        estimate
    };
    estimate_then_use("thing-1", 40);
    let honest = estimate_then_use("thing-2", 1);
    assert_eq!(estimate_then_use("thing-3", 400), honest);
    assert!(estimate_then_use("thing-4", 1) >= 400, "the last success always counts");
    assert!((honest..=honest * 4).contains(&estimate_then_use("thing-5", 1)));
    assert!((45..60).contains(&honest), "{honest}");
}

/// With the default limits, under which its neighbour has a thousand threads.
fn fork_bomb_hurts_only_itself() {
    agent::offer(USUAL_OFFER);
    let (mut honest, mut bomb) = (Nix.running("honest", "mem:256M"), Nix.running("bomb", ""));
    let limit = format!("/sys/fs/cgroup{}/pids.max", cgroups::of_process(bomb.pid()));
    assert_eq!(
        sh("echo $(($(cat /proc/sys/kernel/threads-max) / 2))"),
        sh(&format!("cat {limit}"))
    );
    let agent = agent::pid();
    bomb.begin("probe bomb");
    honest.sh("probe threads 1000");
    bomb.outcome().failed().said("buildgovernor: out of memory");
    honest.finish();
    assert_eq!(agent::pid(), agent);
}

fn task_limit_is_explained() {
    agent::configure(USUAL_OFFER, "max_tasks = 50");
    let mut bomb = Nix.running("bomb", "");
    bomb.sh("probe bomb &");
    bomb.client.wait_for_log("with a limit of 50; if it needs more, raise `max_tasks`");
    sh("buildgovernor run -- probe threads 49");
    attempt("buildgovernor run -- probe threads 50").failed().said("raise `max_tasks`");
    bomb.finish();
}

/// With no limit, the neighbour would be one in a queue of 200, and get one answer in as many.
fn flood_on_the_gate_hurts_only_itself() {
    agent::offer(USUAL_OFFER);
    let (mut flooder, mut neighbour) = (Nix.running("flooder", ""), Run.running("neighbour", ""));
    flooder.sh("probe flood $gate/grant 200 &");
    let looks =
        |build: &mut Build| build.sh("probe count-looks $gate/jobs 1").parse::<u64>().unwrap();
    wait_until("the neighbour is served before the flood", || {
        looks(&mut neighbour) > 10 * looks(&mut flooder)
    });
    Nix.running("newcomer", "").finish();
    neighbour.finish();
    flooder.finish();
}
