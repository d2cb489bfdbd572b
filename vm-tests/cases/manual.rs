//! The manual's examples, on the real thing.

use std::fs;

use super::nixos::build_system;
use test_kit::{agent, assert_contains, attempt, cases, nix, sh};

cases![dbus_examples, nix_examples, walkthrough];

pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let after_fences = Vec::from_iter(page.split(&format!("```{language}\n")).skip(1));
    after_fences.into_iter().map(|rest| rest.split_once("```").unwrap().0).collect()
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

fn walkthrough() {
    let rule = blocks(include_str!("../../docs/walkthrough.md"), "toml")[1];
    agent::configure(agent::USUAL_OFFER, rule);
    nix::restart_daemon_if_stale();
    fs::write("/tmp/batch.nix", include_str!("../../examples/batch.nix")).unwrap();
    let options = format!("--argstr version {} --argstr seconds 0", std::process::id());
    attempt(&format!("NIX_REMOTE=daemon nix-build --no-out-link -k /tmp/batch.nix {options}"))
        .failed()
        .said("sh was killed at the declared mem:64M; raise it in the host's [[rule]] on line");
    agent::history(6);
    assert_contains(&sh("buildgovernor history"), "In the rule for \"browser-*\", raise mem:64M");
}
