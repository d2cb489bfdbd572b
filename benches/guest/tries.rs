//! Batches that do not fit in memory together, which only restarts see through.

use test_kit::Guest::Old;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::guix::{self, Kind};
use test_kit::mix::{self, Package};
use test_kit::tries::Daemon::{self, Guix, Nix};
use test_kit::tries::{self, RESTARTED};
use test_kit::{cases, untidy};

cases![
    late_growth(Nix).also(Old).timeout_secs(900),
    late_growth(Guix).timeout_secs(900),
    ports_are_free_for_the_next_try,
    two_hundred_builds.timeout_secs(3600),
    agents_killed_during_restarts.timeout_secs(3600),
];

/// Three unknown packages that link at 850 MiB, and three that grow from 280 to 800 MiB with their
/// next version. Each batch runs with programs that are jobs, and with programs that are not.
fn late_growth(daemon: Daemon) {
    let _store = (daemon == Guix).then(|| guix::connect(Kind::Rootless, USUAL_OFFER, ""));
    for (compiler, linker) in [("cc1", "ld"), ("one", "other")] {
        let three = |name: &str, script: String| -> Vec<Package> {
            let copies = format!("cp $(which probe) {compiler} && cp {compiler} {linker}");
            let package = |it| (format!("{name}-{linker}-{it}"), format!("{copies} && {script}"));
            ('a'..='c').map(package).map(tries::checked).collect()
        };
        let build = |title: &str, packages: Vec<Package>, version: u32| {
            let mix::Run { lost, took, log } = tries::build(daemon, &packages, version);
            let restarts = log.matches(RESTARTED).count();
            println!(
                "=> {daemon:?}, {title}, {linker}: {lost} lost, {restarts} restarts, {took:.0?}"
            );
            assert_eq!(lost, 0);
        };
        agent::offer("cpu:2 mem:1");
        let compiles = format!("echo 0.3 0.3 0.3 0.3 | xargs -P4 -n1 ./{compiler} work 60 9999");
        build("unknown", three("new", format!("{compiles} && ./{linker} work 850 425 0")), 1);
        agent::offer("cpu:4 mem:1");
        build("small", three("old", format!("./{linker} work 280 9999 0.5")), 1);
        build("grown", three("old", format!("./{linker} work 800 267 0")), 2);
    }
}

/// It takes a minute.
fn ports_are_free_for_the_next_try() {
    agent::offer(USUAL_OFFER);
    let mut client = untidy::build(&[untidy::untidy("connected", ":")], "");
    untidy::found_by("connected");
    untidy::squeeze(&mut client, RESTARTED, 1);
    client.wait_for_log("waiting for the ports of its last try");
    agent::wait_for("it has waited long", |status| status.grant("connected").age_seconds > 30);
    untidy::let_end("connected");
    client.wait().succeeded();
}

fn two_hundred_builds() {
    agent::offer(USUAL_OFFER);
    tries::soak(Nix, 200, false);
}

fn agents_killed_during_restarts() {
    agent::offer(USUAL_OFFER);
    tries::soak(Nix, 40, true);
}
