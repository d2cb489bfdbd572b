//! Restarting builds inside their sandboxes.

use std::fs;

use rustix::process::{Signal, kill_process};
use test_kit::Guest::Old;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::tries::{self, Daemon, RESTARTED};
use test_kit::untidy::{HOG, build, derivation, find, found_by, let_end, squeeze, untidy};
use test_kit::{
    Process, SHARED_DIRECTORY, TOOLS, assert_contains, cases, command_lines, mix, sh, wait_until,
};

cases![
    a_second_try_equals_the_first.also(Old),
    a_wipe_stays_inside_the_sandbox,
    a_half_wiped_build_dies_with_the_agent,
    clocks_are_kept_and_trivial_builds_do_not_wait,
    too_large_alone_gets_fewer_cores_and_then_the_reason,
    none_is_lost_of_a_random_batch,
];

fn a_second_try_equals_the_first() {
    agent::offer(USUAL_OFFER);
    let script = format!("{TOOLS}/untidy-builder");
    let outputs = r#"(builtins.placeholder "out") (builtins.placeholder "dev") ]; outputs = [ "out" "dev" ];"#;
    let in_sh = format!(r#""{TOOLS}/sh" "-c" "PATH={TOOLS} exec $0 $@" "{script}""#);
    let names = ["script", "structured", "i686"];
    let derivations = [
        format!(
            r#"builder = "{script}"; text = "some"; passAsFile = [ "text" ]; args = [ "script" {outputs}"#
        ),
        format!(
            r#"builder = "{TOOLS}/env"; __structuredAttrs = true; args = [ {in_sh} "structured" {outputs}"#
        ),
        format!(
            r#"builder = "{TOOLS}/thirty-two"; system = "i686-linux"; args = [ {in_sh} "i686" {outputs}"#
        ),
    ];
    let derivations =
        Vec::from_iter(names.iter().zip(derivations).map(|(name, it)| derivation(name, &it)));
    let mut client = build(&derivations, "");
    let first = names.map(found_by);
    assert_contains(&first[1], ".attrs.json");
    // The next agent has only what this one stored.
    agent::kill(&["daemon"]);
    squeeze(&mut client, RESTARTED, 3);
    assert_eq!(names.map(found_by), first);
    assert_contains(&sh("buildgovernor status"), "1 restart, at a cost of");
    squeeze(&mut client, "this is try 3", 1);
    assert_eq!(names.map(let_end), first);
    client.wait().succeeded();
    assert!(
        agent::history(8).iter().any(|it| it["name"] == "i686" && it["outcome"] == "restarted")
    );

    let undisturbed = build(&derivations, "--check");
    assert_eq!(names.map(let_end), first);
    assert!(!undisturbed.wait().succeeded().stderr.contains(RESTARTED));
}

fn a_wipe_stays_inside_the_sandbox() {
    agent::offer(USUAL_OFFER);
    // Any user could remove it.
    let outside = format!("{SHARED_DIRECTORY}/precious");
    sh(&format!("mkdir -p -m 777 {outside}; install -m 666 /dev/null {outside}/file"));
    let planted = format!(
        "ln -s {outside} link; ln -s ${{input}} input; mkdir -p deep/mount; (unshare -rm sh -c \\\"mount --bind ${{input}} deep/mount; sleep 600\\\" &); ln -s ${{input}} $dev; export outputs=input"
    );
    let input = sh(&format!("nix-store --add {outside}"));
    let with_input = |it: String| format!("(let input = builtins.storePath {input}; in {it})");
    let derivations =
        [with_input(untidy("planter", &planted)), untidy("mounted", "mkdir -p deep/mount")];
    let mut client = build(&derivations, "");
    found_by("planter");
    found_by("mounted");
    // A builder cannot mount in its sandbox, but root can.
    let pid = find("mounted").unwrap().as_raw_nonzero();
    sh(&format!(
        "nsenter --mount --root --wd=/proc/{pid}/root --target {pid} {TOOLS}/sh -ec \
         '{TOOLS}/mount -t tmpfs foreign /build/deep/mount; : >/build/deep/mount/file'"
    ));
    let foreign = fs::File::open(format!("/proc/{pid}/root/build/deep/mount/file")).unwrap();
    squeeze(&mut client, "restarting at", 2);
    client.wait_for_log("killed, because its restart failed: its files could not be put back");
    client.wait_for_log(RESTARTED);
    let_end("planter");
    client.wait().failed();
    assert_eq!(std::os::unix::fs::MetadataExt::nlink(&foreign.metadata().unwrap()), 1);
    sh(&format!("test -e {outside}/file; nix-store --verify-path {input}"));

    let mut client = build(&[untidy("filtered", ":")], "");
    found_by("filtered");
    let before = find("filtered");
    squeeze(&mut client, "it cannot be restarted, because its first process has changed", 1);
    assert_eq!(find("filtered"), before);
    let_end("filtered");
    client.wait().succeeded().said("Seccomp_filters, user namespace");
}

fn a_half_wiped_build_dies_with_the_agent() {
    agent::offer(USUAL_OFFER);
    let client = build(&[untidy("half", "echo begun; : >/tmp/file")], "");
    found_by("half");
    let root = format!("/proc/{}/root", find("half").unwrap().as_raw_nonzero());
    let agent = agent::process("daemon").unwrap();
    let is_wiping = || {
        let threads = fs::read_dir(format!("/proc/{}/task", agent.as_raw_nonzero())).unwrap();
        threads.flatten().any(|it| fs::read(it.path().join("comm")).is_ok_and(|it| it == b"wipe\n"))
    };
    // So that the wipe lasts long enough to be seen.
    let link =
        |number: u32| fs::hard_link(format!("{root}/tmp/file"), format!("{root}/tmp/{number}"));
    (0..10_000).try_for_each(link).unwrap();
    let _hog = Process::spawn("hog", HOG);
    wait_until("it is being restarted", || find("half").is_none());
    while !is_wiping() {
        assert!(!client.log().contains(RESTARTED), "the wipe was missed");
    }
    agent::kill(&["daemon"]);
    assert_eq!(client.wait().failed().stderr.lines().filter(|it| *it == "begun").count(), 1);
    sh("buildgovernor cancel probe");
}

fn clocks_are_kept_and_trivial_builds_do_not_wait() {
    agent::offer(USUAL_OFFER);
    let script = "{ probe hold 300 && probe linger large; }";
    let large = ('a'..='d').map(|letter| (format!("large-{letter}"), script.to_owned()));
    let mut packages = Vec::from_iter(large.map(tries::checked));
    packages.push(("a-test".to_owned(), "timeout 20 probe work 4 9999 2".to_owned()));
    let mut client = tries::start(Daemon::Nix, &packages, 1);
    let lingering = || command_lines().filter(|(_, line)| line.ends_with("Linger large"));
    agent::wait_for("one large build runs, and three wait", |status| {
        let is_restarting = status.grants.iter().any(|it| it.reason.contains("restarting at"));
        status.waiting == 3 && !is_restarting && lingering().count() == 1
    });
    let trivial = tries::build(Daemon::Nix, &[("trivial".to_owned(), "true".to_owned())], 1);
    assert!(trivial.lost == 0 && !trivial.log.contains("waiting for"), "{}", trivial.log);
    wait_until("all have ended", || {
        lingering().for_each(|(pid, _)| _ = kill_process(pid, Signal::USR1));
        client.has_exited()
    });
    let run = mix::finish(client, packages.len());
    assert!(run.lost == 0 && !run.log.contains("frozen"), "{}", run.log);
}

fn too_large_alone_gets_fewer_cores_and_then_the_reason() {
    agent::offer(USUAL_OFFER);
    let script = "echo cores $NIX_BUILD_CORES; for n in $(seq $NIX_BUILD_CORES); do probe work 280 200 0.5 & done; wait";
    let wide = tries::build(Daemon::Nix, &[("wide".to_owned(), script.to_owned())], 1);
    assert_eq!(wide.lost, 0);
    for line in ["cores 2", "needs more than 512M with this many cores", "cores 1"] {
        assert_contains(&wide.log, line);
    }
    let huge = tries::build(Daemon::Nix, &[mix::package("huge", 600, 9999, 0.0)], 1);
    assert_contains(&huge.log, "this host offers 512M, which is too little for it");
    agent::history(3);
    assert!(!huge.log.contains(RESTARTED) && !sh("buildgovernor history --rules").contains("huge"));
}

/// The long version is in benches/guest.
fn none_is_lost_of_a_random_batch() {
    agent::offer(USUAL_OFFER);
    tries::soak(8, false);
}
