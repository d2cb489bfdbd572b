//! The manual's examples, on the real thing.

use std::fs;

use super::nixos::build_system;
use test_kit::{agent, assert_contains, cases, sh};

cases![readme_as_a_new_user, dbus_examples, nix_examples];

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let after_fences = Vec::from_iter(page.split(&format!("```{language}\n")).skip(1));
    after_fences.into_iter().map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// With no configuration file. The guest has no sudo, and less memory than the example asks for.
fn readme_as_a_new_user() {
    agent::uninstall();
    sh(
        "rm -rf /etc/buildgovernor /tmp/project; mkdir /tmp/project; echo 'all: ; nproc' >/tmp/project/Makefile",
    );
    agent::install();
    let script = blocks(include_str!("../../README.md"), "sh")[1];
    let output =
        sh(&format!("cd /tmp/project\n{}", script.replace("sudo ", "").replace("mem:4", "mem:1")));
    assert_contains(&output, "0 running");
    assert!(output.ends_with("nproc\n2"));
}

fn dbus_examples() {
    agent::offer(agent::USUAL_OFFER);
    let output = sh(blocks(include_str!("../../docs/dbus.md"), "sh")[0]);
    assert_contains(&output, "\"mem\" 536870912");
    assert_contains(&output, "\"never\"");
}

fn nix_examples() {
    for block in blocks(include_str!("../../docs/nixos.md"), "nix") {
        let is_whole_file = block.trim_end().ends_with('}');
        let text =
            if is_whole_file { block.to_owned() } else { format!("buildgovernor: {{ {block} }}") };
        fs::write("/tmp/example.nix", text).unwrap();
        sh("nix-instantiate --parse /tmp/example.nix");
        if block.starts_with("services.buildgovernor") {
            build_system(block);
        }
    }
}
