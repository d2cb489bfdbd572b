//! The functions that default.nix gives to packages, against a running agent.

use std::collections::BTreeSet;
use std::fs;

use super::nixos::evaluate_helper;
use test_kit::nix::Derivation;
use test_kit::{Build, SHARED_DIRECTORY, agent, cases, sh};

cases![
    expanded_features_are_those_that_the_agent_advertises,
    test_needs_are_held_only_between_the_check_hooks,
];

fn expanded_features_are_those_that_the_agent_advertises() {
    agent::offer("cpu:2 mem:512M disk:2 licence:3 big-parallel");
    let settings = fs::read_to_string("/run/buildgovernor/nix.conf").unwrap();
    let line =
        settings.lines().find_map(|line| line.strip_prefix("extra-system-features =")).unwrap();
    let advertised: BTreeSet<&str> =
        line.split_whitespace().filter(|word| !word.contains(agent::MARKER)).collect();

    let expanded = evaluate_helper(
        r#"expandFeatures { features = [ "cpu:2" "mem:512M" "disk=2GiB" "licence:3" "big-parallel" ]; }"#,
    );
    let expanded: BTreeSet<&str> =
        expanded.as_array().unwrap().iter().filter_map(|word| word.as_str()).collect();
    assert_eq!(expanded, advertised);
}

fn test_needs_are_held_only_between_the_check_hooks() {
    agent::offer("cpu:2 mem:512M licence:1");
    let package = evaluate_helper(
        r#"let make = own: own // { overrideAttrs = change: make (own // change own); };
           plain = make { requiredSystemFeatures = [ "cpu:1" ]; preCheck = [ "checks=ran" ]; postCheck = "echo $checks"; };
        in removeAttrs (withTestNeeds [ "licence:1" ] (withNeeds [ "mem:64M" ] plain)) [ "overrideAttrs" ]"#,
    );
    assert_eq!(
        package["requiredSystemFeatures"],
        serde_json::json!(["cpu:1", "mem:64M", "test.licence:1"])
    );
    let hook = |name: &str| package[name].as_str().unwrap();
    let script = format!("{SHARED_DIRECTORY}/check-phase");
    let pause = |name: &str| format!("until [ -e {script}.{name} ]; do sleep 0.2; done");
    let phases = [hook("preCheck"), &pause("checked"), hook("postCheck"), &pause("installed")];
    fs::write(&script, phases.join("\n")).unwrap();

    // stdenv's hooks are bash, which the guest has only as a dynamic program.
    let derivation = Derivation::new("checked", "cpu:1 mem:64M test.licence:1");
    let mut build = Build::of(&derivation, "--option extra-sandbox-paths /usr");
    build.begin(&format!(
        "/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 /usr/bin/bash -eu {script}"
    ));
    agent::wait_for("the check phase holds the licence", |status| status.remaining["licence"] == 0);
    fs::write(format!("{script}.checked"), "").unwrap();
    agent::wait_for("the licence is returned", |status| status.remaining["licence"] == 1);
    fs::write(format!("{script}.installed"), "").unwrap();
    build.end().succeeded().said("ran");
    build.finish();
    sh(&format!("rm {script}*"));
}
