//! Batches that do not fit in memory together, which only restarts see through.

use std::fs;
use std::path::Path;

use test_kit::Guest::Old;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::guix::{self, Kind};
use test_kit::mix::{self, Package};
use test_kit::tries::Daemon::{self, Guix, Nix};
use test_kit::tries::{self, RESTARTED};
use test_kit::{TOOLS, assert_contains, cases, nix, sh, untidy};

cases![
    late_growth(Nix).also(Old).timeout_secs(900),
    late_growth(Guix).timeout_secs(900),
    a_real_package_over_ssh_has_the_same_hash.timeout_secs(900),
    ports_are_free_for_the_next_try,
    two_hundred_builds.also(Old).timeout_secs(3600),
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

/// bzip2 is restarted as it compiles. Nix then builds it again, left alone, and compares.
fn a_real_package_over_ssh_has_the_same_hash() {
    agent::offer(USUAL_OFFER);
    assert!(Path::new("/share/source.tar").exists(), "run this with scripts/test-restarts");
    let (key, program) = ("/run/restarts.key", "/usr/local/bin/own-sandbox-daemon");
    let paths = tries::own_sandbox().replace("--option sandbox-paths ", "");
    sh(&format!(
        "cp /share/source.tar /usr/local/src; rm -f {key}; ssh-keygen -q -t ed25519 -N '' -f {key}
        install -D -m 600 {key}.pub /root/.ssh/authorized_keys; systemctl start ssh"
    ));
    let daemon =
        format!("#!/bin/sh\nNIX_REMOTE=local exec nix-daemon --option sandbox-paths {paths} $@");
    fs::write(program, daemon).unwrap();
    let host_key = sh(&format!("chmod +x {program}; base64 -w0 /etc/ssh/ssh_host_ed25519_key.pub"));
    // Without that ballast, holding its compilers would be enough.
    let script = "probe hold 32; tar xf /usr/local/src/source.tar; make -j2 SHELL=/usr/bin/sh CFLAGS=-O0 test install PREFIX=$out";
    let attributes = format!(
        r#"builder = "{TOOLS}/sh"; PATH = "/usr/bin:{TOOLS}"; args = [ "-ec" "{script}" ];"#
    );
    let package = [untidy::derivation("bzip2", &attributes)];

    let builder =
        format!("ssh-ng://root@localhost?remote-program={program} - {key} 1 1 - - {host_key}");
    let remotely = format!("--store {} --max-jobs 0 --builders '{builder}'", nix::OTHER_STORE);
    let mut client = untidy::build(&package, &remotely);
    client.wait_for_log("-c crctable.c");
    untidy::squeeze(&mut client, RESTARTED, 1);
    let remote = mix::finish(client, 0);
    assert_contains(&remote.log, "on 'ssh-ng://");
    assert_contains(&remote.log, "from 'ssh-ng://");
    let undisturbed = untidy::build(&package, "--check").wait().succeeded();
    assert!(!undisturbed.stderr.contains(RESTARTED));
    println!("=> {}", sh(&format!("nix-store --query --hash {}", undisturbed.stdout.trim())));
}

/// The next try waits a minute for its port, which is too long for the usual tests.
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
    tries::soak(200, false);
}

fn agents_killed_during_restarts() {
    agent::offer(USUAL_OFFER);
    tries::soak(40, true);
}
