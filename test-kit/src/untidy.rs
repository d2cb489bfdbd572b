//! Builds that change all that they can, and a way to have them restarted.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use super::{Process, TOOLS, assert_contains, command_lines, nix, sh, tries, wait_until};

/// It takes nearly all of the usual offer. With no name, it has no history that would make it wait.
pub const HOG: &str = "buildgovernor run -- probe work 472 400 600";

/// It runs `script`, and then `untidy-builder`.
pub fn untidy(name: &str, script: &str) -> String {
    let arguments =
        format!(r#""-ec" "{script}; [ -L $dev ] || : >$dev; exec untidy-builder {name} $out""#);
    derivation(
        name,
        &format!(r#"builder = "{TOOLS}/sh"; args = [ {arguments} ]; outputs = [ "out" "dev" ];"#),
    )
}

pub fn derivation(name: &str, attributes: &str) -> String {
    let common =
        format!(r#"system = "x86_64-linux"; PATH = "{TOOLS}"; unique = {};"#, std::process::id());
    format!(r#"(derivation ({{ name = "{name}"; {common} }} // {{ {attributes} }}))"#)
}

pub fn build(derivations: &[String], options: &str) -> Process {
    let options = format!("--keep-going -j8 {} {options}", tries::own_sandbox());
    nix::build_expression("tries", &format!("[ {} ]", derivations.join(" ")), &options)
}

pub fn find(name: &str) -> Option<Pid> {
    command_lines().find(|(_, line)| line.ends_with(&format!("Dirty {name}"))).map(|it| it.0)
}

/// Once it has made its mess, returns what it found at its start.
pub fn found_by(name: &str) -> String {
    wait_until(&format!("{name} has made its mess"), || find(name).is_some());
    fs::read_to_string(format!("/proc/{}/fd/1", find(name).unwrap().as_raw_nonzero())).unwrap()
}

pub fn let_end(name: &str) -> String {
    let found = found_by(name);
    kill_process(find(name).unwrap(), Signal::USR1).unwrap();
    found
}

/// Runs `HOG` until the client's log has `text` this many times.
pub fn squeeze(client: &mut Process, text: &str, count: usize) {
    let hog = Process::spawn("hog", HOG);
    wait_until(text, || client.log().matches(text).count() >= count || client.has_exited());
    assert_contains(&client.log(), text);
    sh("buildgovernor cancel probe");
    hog.wait().failed();
}
