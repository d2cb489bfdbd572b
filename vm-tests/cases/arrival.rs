//! Builds are governed however the derivation is written, and however it reaches the host.

use std::fs;

use super::queue::release_two_at_a_time;
use test_kit::Guest::Old;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::nix::{self, Derivation, OTHER_STORE};
use test_kit::{Build, MIB, SHARED_DIRECTORY, Shell, cases, cgroups, sh};

cases![
    structured_attributes.also(Old),
    features_passed_as_a_file.also(Old),
    check,
    fixed_output.also(Old),
    builtin_builder,
    root_without_the_daemon,
    over_legacy_ssh.also(Old),
    over_ssh_ng,
    use_cgroups,
    uid_range,
    matched_only_by_a_rule,
    rule_overrides_a_declaration,
];

const RULE: &str = "[[rule]]\nname = \"job-*\"\nneeds = [\"mem:256M\"]";

fn declared(name: &str) -> Derivation {
    Derivation::new(name, "mem:256M")
}

/// Builds three derivations from one client, and asserts that they are queued and confined.
fn build_three(derivation: impl Fn(&str) -> Derivation, options: &str) {
    let names = ["job-1", "job-2", "job-3"];
    let shells = names.map(Shell::listen);
    let mut client = nix::build(&names.map(derivation).each_ref(), options);
    client.wait_for_log("buildgovernor: waiting for memory");
    release_two_at_a_time(shells.into());
    client.wait().succeeded();
}

fn structured_attributes() {
    agent::offer(USUAL_OFFER);
    build_three(|name| declared(name).with("__structuredAttrs = true;"), "");
}

fn features_passed_as_a_file() {
    agent::offer(USUAL_OFFER);
    let attribute = r#"passAsFile = [ "requiredSystemFeatures" ];"#;
    build_three(|name| declared(name).with(attribute), "");
}

fn check() {
    agent::offer(USUAL_OFFER);
    build_three(declared, "");
    build_three(declared, "--check");
}

fn fixed_output() {
    agent::offer(USUAL_OFFER);
    let fixed = |name: &str| {
        let hash = format!(r#"builtins.hashString "sha256" "{}\n""#, Shell::socket(name));
        declared(name).with(&format!(r#"outputHashAlgo = "sha256"; outputHash = {hash};"#))
    };
    build_three(fixed, "");
}

/// A builtin builder rings the doorbell, and then never calls exec.
/// Many, since their ends race with the kernel's account of their cgroups, and none may be left.
fn builtin_builder() {
    agent::offer(USUAL_OFFER);
    let source = format!("{SHARED_DIRECTORY}/download-{}", std::process::id());
    fs::write(&source, &source).unwrap();
    let expression = format!(
        r#"builtins.genList (n: import <nix/fetchurl.nix> {{ name = "file-${{toString n}}"; url = "file://{source}"; sha256 = builtins.hashFile "sha256" {source}; }}) 16"#
    );
    let output = nix::build_expression("fetch", &expression, "").wait().succeeded();
    assert_eq!(fs::read_to_string(output.stdout.lines().last().unwrap()).unwrap(), source);
}

fn root_without_the_daemon() {
    agent::offer(USUAL_OFFER);
    build_three(declared, "--store local");
}

fn over_legacy_ssh() {
    build_remotely("ssh");
}

fn over_ssh_ng() {
    build_remotely("ssh-ng");
}

/// The client has a store of its own and no job slots, so the builds can only come over SSH.
fn build_remotely(scheme: &str) {
    agent::offer(USUAL_OFFER);
    sh(r#"test ! -e ~/.ssh/id_ed25519 || exit 0
        ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519
        cp ~/.ssh/id_ed25519.pub ~/.ssh/authorized_keys
        echo "guest $(cat /etc/ssh/ssh_host_ed25519_key.pub)" >~/.ssh/known_hosts
        echo 'KexAlgorithms curve25519-sha256' >~/.ssh/config
        echo 'UsePAM no' >/etc/ssh/sshd_config.d/quick.conf
        systemctl restart ssh.service"#);
    // Not `localhost`, for which Nix leaves SSH out.
    let machine = format!("{scheme}://root@guest x86_64-linux - 3 1 mem:256M");
    build_three(declared, &format!("--store {OTHER_STORE} -j0 --builders '{machine}'"));
}

fn use_cgroups() {
    agent::offer(USUAL_OFFER);
    build_three(declared, "--option use-cgroups true");
}

/// Such a build runs a container, so it must be able to manage the cgroup that it finds itself in.
fn uid_range() {
    agent::offer(USUAL_OFFER);
    let options = "--option use-cgroups true --option auto-allocate-uids true";
    let mut build = Build::of(&Derivation::new("container", "uid-range mem:256M"), options);
    build.wait_until_running();
    build.sh("mkdir /tmp/cgroup && mount -t cgroup2 none /tmp/cgroup");
    build.sh("mkdir /tmp/cgroup/inner && echo $$ >/tmp/cgroup/inner/cgroup.procs");
    build.attempt("echo max >/tmp/cgroup/memory.max");
    assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
    build.finish();
}

fn matched_only_by_a_rule() {
    agent::configure(USUAL_OFFER, RULE);
    build_three(|name| Derivation::new(name, ""), "");
}

fn rule_overrides_a_declaration() {
    agent::configure(USUAL_OFFER, RULE);
    let mut build = Build::of(&Derivation::new("job-1", "mem:64M cpu:1"), "");
    build.wait_until_running();
    assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
    assert_eq!(build.sh("nproc"), "1", "the rule says nothing of cpu");
    build.finish();
}
