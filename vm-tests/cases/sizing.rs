//! Builds that declare nothing: the first sight of them, and what is learnt from it.

use std::fs;

use rustix::process::Signal;
use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::nix::{self, Derivation};
use test_kit::{
    Build, MIB, Process, Shell, Status, assert_contains, attempt, cases, cgroups, mix, sh,
    wait_until,
};

cases![
    history_has_what_a_build_used(Nix).also(Old),
    history_has_what_a_build_used(Run),
    a_build_counts_against_the_user_who_asked,
    retry_doubles_the_memory,
    a_bad_store_stops_no_build,
    observe_only_limits_nothing_and_ends_in_a_verdict,
    what_is_not_a_job_gets_fewer_cores,
    none_is_lost_on_first_sight,
    interrupted_builds_lower_no_estimate,
    a_passing_limit_lowers_no_estimate,
];

fn history_has_what_a_build_used(via: Via) {
    agent::offer(USUAL_OFFER);
    let mut first = via.running("thing-1.0", "");
    let (shared, cached) = ("/dev/shm/ballast", "${NIX_BUILD_TOP:-/var/tmp}/cached");
    first.sh(&format!(
        "dd if=/dev/zero of={cached} bs=1M count=60; dd if=/dev/zero of={shared} bs=1M count=40"
    ));
    first.sh(&format!("probe work 60 9999 1.2; rm {shared} {cached}"));
    first.finish();
    let mut second = via.running("thing-2.0", "");
    let estimate = agent::status().grant("thing-2.0").held["mem"] / MIB;
    second.begin("exit 3");
    second.outcome().failed();

    let builds = agent::history(2);
    let number = |field: &str| builds[0][field].as_u64().unwrap();
    let peak = number("peak_bytes") / MIB;
    assert!((100..115).contains(&peak), "the tmpfs counts and the page cache does not: {peak}");
    assert!((peak * 9 / 8..peak * 9 / 8 + 3).contains(&estimate), "{estimate} after {peak}");
    assert!((1200..number("duration_ms")).contains(&number("cpu_ms")));
    assert_eq!([&builds[0]["outcome"], &builds[1]["outcome"]], ["succeeded", "failed"]);
    assert_eq!((&builds[1]["package"], number("cores")), (&"thing".into(), 2));
}

fn a_build_counts_against_the_user_who_asked() {
    agent::offer(USUAL_OFFER);
    nix::restart_daemon_if_stale();
    let expression = Derivation::new("theirs", "").expression();
    let mut shell = Shell::listen("theirs");
    let stranger =
        "setpriv --reuid stranger --regid nix-users --clear-groups env HOME=/home/stranger";
    let mut client =
        Process::spawn("theirs", &format!("{stranger} nix-build --no-out-link -E '{expression}'"));
    wait_until("it starts", || shell.has_started() || client.has_exited());
    shell.release();
    client.wait().succeeded();
    assert_eq!(agent::history(1)[0]["user"].to_string(), sh("id -u stranger"));
}

fn retry_doubles_the_memory() {
    agent::configure(USUAL_OFFER, "[[rule]]\nname = 'ruled'\nneeds = 'mem:64M'");
    let retry = |arguments: &str| attempt(&format!("buildgovernor run --retry {arguments}"));
    retry("--need mem:32M -- probe allocate 100")
        .succeeded()
        .said("trying again with mem:64M")
        .said("trying again with mem:128M");
    retry("--name ruled -- probe allocate 100").exited(137).said("not trying again: a [[rule]]");
    retry("--need mem:384M -- probe allocate 600")
        .exited(137)
        .said("trying again with mem:512M")
        .said("it had all of mem:512M");
    assert_eq!(retry("-- sh -c 'echo once; kill -9 $$'").exited(137).stdout, "once\n");
}

fn a_bad_store_stops_no_build() {
    let file = agent::history_file();
    let directory = file.strip_suffix("/history.sqlite").unwrap();
    sh(&format!("mkdir -p {directory}; mount -t tmpfs -o size=256k full {directory}"));
    fs::write(&file, "damaged".repeat(999)).unwrap();
    agent::offer(USUAL_OFFER);
    Nix.running("after-damage", "").finish();
    agent::history(1);
    assert_eq!(sh(&format!("cat {file}.damaged-*[0-9]")), "damaged".repeat(999));

    attempt(&format!("cat /dev/zero >{directory}/filler")).failed();
    Nix.running("when-full", "").finish();
    wait_until("status warns", || sh("buildgovernor status").contains("disk is full"));
    sh("buildgovernor run --name when-full -- probe allocate 100");
    let known = Run.running("when-full", "");
    assert!(agent::status().grant("when-full").held["mem"] > 100 * MIB);
    known.finish();
    sh(&format!("rm {directory}/filler"));
    agent::history(4);
    sh(&format!("umount --lazy {directory}"));
}

fn observe_only_limits_nothing_and_ends_in_a_verdict() {
    agent::configure(USUAL_OFFER, "observe_only = true");
    let mut first = Nix.running("first", "mem:512M cpu:1 test.mem:512M");
    let mut second = Run.running("second", "mem:9");
    second.sh("buildgovernor run --need mem:9 -- true");
    assert_eq!((cgroups::memory_limit(first.pid()), first.sh("nproc")), (None, "2".into()));
    first.enter_group("test");
    first.sh("probe allocate 560");
    assert_contains(&sh("buildgovernor status"), "nothing is limited");
    first.finish();
    second.finish();
    let first = &agent::history(2)[0];
    assert!(first["peak_bytes"].as_u64().unwrap() > 550 * MIB && first["was_declared"] == true);
    nix::restart_daemon();
    assert_contains(&sh("buildgovernor doctor"), "Nix's builds are observed");

    let mut wide = Nix.running("wide-1", "");
    wide.sh("cp $(which probe) cc1; for n in $(seq 6); do ./cc1 work 4 9999 600 & done");
    let jobs = |status: &Status| status.grant("wide-1").usage.as_ref().map(|it| it.running_jobs);
    agent::wait_for("all run", |status| jobs(status) == Some(6));
    // A crowd counts once it has lasted two seconds, and this takes at least three.
    wide.sh("probe work 4 9999 1");
    wide.begin("wait");
    // The kernel then kills as it does when the host runs out, which would take long to bring about.
    sh(&format!("echo 1000 >/proc/{}/oom_score_adj; echo f >/proc/sysrq-trigger", wide.pid()));
    wide.outcome().failed().said("out of memory");
    agent::history(4);
    let verdict = sh("buildgovernor history");
    assert_contains(&verdict, "6 on 2 cores (wide 6)");
    for part in ["was short of memory", "of 512M", "1 build was killed", ": wide-1 at "] {
        assert_contains(&verdict, part);
    }
}

fn what_is_not_a_job_gets_fewer_cores() {
    agent::offer(USUAL_OFFER);
    let script = "echo cores $NIX_BUILD_CORES; for n in $(seq $NIX_BUILD_CORES); do probe work 190 9999 1 & done; wait";
    let project = [("project".to_owned(), script.to_owned())];
    let [first, second] = [1, 2].map(|version| mix::build(&project, version, ""));
    assert_eq!((first.lost, second.lost), (0, 0));
    assert_contains(&first.log, "cores 2");
    assert_contains(&second.log, "it gets 1 of 2 cores");
    assert_contains(&second.log, "cores 1");
}

fn none_is_lost_on_first_sight() {
    agent::offer("cpu:2 mem:1");
    let peak = cgroups::Peak::from_now();
    let first = mix::build(&mix::four_large_and_twelve_small(0.1), 1, "-j16");
    assert_eq!(first.lost, 0);
    assert_contains(&first.log, "waiting for memory (frozen at");
    let peak = peak.bytes() / MIB;
    assert!((600..=1024).contains(&peak), "{peak} MiB");
    assert_contains(&sh("buildgovernor history --rules"), "name = \"large-a-*\"");
}

/// The daemon kills them, and only sometimes does the agent learn their exit status.
fn interrupted_builds_lower_no_estimate() {
    agent::offer(USUAL_OFFER);
    let mut complete = Nix.running("known-0", "");
    let default = agent::status().grant("known-0").held["mem"];
    complete.sh("probe allocate 60");
    complete.finish();
    let peak = agent::history(1)[0]["peak_bytes"].as_u64().unwrap();

    for round in 1..=2 {
        let names = ["known", "unknown"].map(|package| format!("{package}-{round}"));
        let mut shells = names.each_ref().map(|name| Shell::listen(name));
        let derivations = names.each_ref().map(|name| Derivation::new(name, ""));
        let client = nix::build(&derivations.each_ref(), "");
        wait_until("both start", || shells.iter_mut().all(Shell::has_started));
        let status = agent::status();
        for (name, least) in names.iter().zip([peak, default]) {
            let estimate = status.grant(name).held["mem"];
            assert!(estimate >= least, "{name} gets {estimate} bytes, and not {least}");
        }
        client.signal(Signal::INT);
        client.wait().failed();
        agent::wait_for("both have ended", Status::is_idle);
    }
    for build in &agent::history(5)[1..] {
        assert!(build["outcome"] == "stopped" || build["outcome"] == "ended", "{build}");
    }
}

fn a_passing_limit_lowers_no_estimate() {
    agent::offer(USUAL_OFFER);
    sh("buildgovernor run --name large-0 -- probe allocate 260");
    agent::history(1);
    let holder = Run.running("holder", "mem:512M");
    let mut before = Run.waiting("large-1", "");
    sh("buildgovernor set mem:128M --for 1h");
    let mut meanwhile = Run.waiting("large-2", "");
    sh("buildgovernor set mem:128M --for 100ms");
    agent::wait_for("the time is up", |status| status.capacity["mem"] == 512 * MIB);

    let assert_estimated_in_full = |build: &mut Build| {
        build.wait_until_running();
        let estimate = agent::status().grant(build.name()).held["mem"] / MIB;
        assert!(estimate > 260, "{} gets {estimate} MiB", build.name());
    };
    holder.finish();
    assert_estimated_in_full(&mut before);
    meanwhile.assert_waiting();
    before.finish();
    assert_estimated_in_full(&mut meanwhile);
    meanwhile.finish();
}
