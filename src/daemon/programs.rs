//! Running the programs of Nix, Guix and systemd.

use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::host::Process;

/// Well within the time that the agent has to start.
const PATIENCE: Duration = Duration::from_secs(15);
/// A service's path may lack these.
const PROFILES: [&str; 4] = [
    "/nix/var/nix/profiles/default/bin",
    "/run/current-system/sw/bin",
    "/run/current-system/profile/bin",
    "/var/guix/profiles/per-user/root/current-guix/bin",
];

pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(PROFILES.map(Into::into));
    directories.map(|directory| directory.join(name)).find(|program| program.is_file())
}

/// What it prints. If it fails, the error has what it said.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output();
    text_of(command, output)
}

/// As `output_of`, but the program is killed after `PATIENCE`, since it may be waiting for a
/// daemon.
pub fn answer_of(command: &mut Command) -> Result<String> {
    answer_within(command, PATIENCE)
}

fn answer_within(command: &mut Command, patience: Duration) -> Result<String> {
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let output = child.and_then(|child| {
        let process = Process::open(child.id()).ok();
        let overdue = move || process.filter(|it| !it.ends_within(patience));
        std::thread::Builder::new().spawn(|| overdue().map(|it| it.signal(Signal::KILL)))?;
        child.wait_with_output()
    });
    text_of(command, output)
}

fn text_of(command: &Command, output: std::io::Result<Output>) -> Result<String> {
    let program = command.get_program().to_string_lossy();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    ensure!(output.status.code().is_some(), "{program} did not finish");
    ensure!(output.status.success(), "{program} failed: {}", text(&output.stderr).trim());
    Ok(text(&output.stdout))
}

/// Empty if systemd does not know.
pub fn unit_property(unit: &str, property: &str) -> String {
    let arguments = ["show", "--value", "--property", property, "--", unit];
    output_of(Command::new("systemctl").args(arguments)).unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_that_hangs_is_given_up() {
        let error = answer_within(Command::new("sleep").arg("600"), Duration::ZERO).unwrap_err();
        assert_eq!(error.to_string(), "sleep did not finish");
    }
}
