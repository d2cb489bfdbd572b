//! Derivations that need no nixpkgs, and the stock Nix that builds them.

use std::fs;

use super::{Process, SHARED_DIRECTORY, Shell, TOOLS, agent, as_user, sh};
use crate::harness::Guest;

pub const CONFIG: &str = "/etc/nix/nix.conf";
/// The root of a second store, which nix-daemon knows nothing of.
pub const OTHER_STORE: &str = "/var/lib/other-store";
/// Gives a sandbox the guest's own dynamic programs.
pub const WITH_GUEST_PROGRAMS: &str =
    "--option extra-sandbox-paths '/usr /lib64=/usr/lib64 /lib=/usr/lib'";
const AGENT_CONFIG: &str = "/run/buildgovernor/nix.conf";
/// The settings that nix-daemon was last started with.
const DAEMON_SETTINGS: &str = "/run/vm-tests.nix-settings";

/// Its builder is a `Shell` of the same name, and its output is that shell's socket's path.
pub struct Derivation {
    name: String,
    attributes: String,
}

impl Derivation {
    pub fn new(name: &str, needs: &str) -> Derivation {
        let features: Vec<_> = needs.split_whitespace().map(|n| format!("{n:?}")).collect();
        Derivation {
            name: name.to_owned(),
            attributes: format!("requiredSystemFeatures = [ {} ];", features.join(" ")),
        }
    }

    /// Adds attributes, written in Nix without single quotes.
    pub fn with(mut self, attributes: &str) -> Derivation {
        self.attributes.extend([" ", attributes]);
        self
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn expression(&self) -> String {
        let Derivation { name, attributes } = self;
        let (command, socket) = (Shell::command(name), Shell::socket(name));
        format!(
            r#"(derivation {{ name = "{name}"; system = "x86_64-linux"; builder = "{TOOLS}/sh"; args = [ "-c" "{command} && echo {socket} >${{placeholder "out"}}" ]; {attributes} }})"#
        )
    }
}

/// One client of nix-daemon, building all of these.
pub fn build(derivations: &[&Derivation], options: &str) -> Process {
    let list: Vec<_> = derivations.iter().map(|d| d.expression()).collect();
    let label = derivations[0].name();
    build_expression(label, &format!("[ {} ]", list.join(" ")), options)
}

pub fn build_as(user: &str, derivation: &Derivation) -> Process {
    let command = as_user(user, &command_for(&derivation.expression(), ""));
    // Debian lets only this group reach the daemon.
    Process::spawn(derivation.name(), &command.replace("--init-groups", "--groups nix-users"))
}

pub fn build_expression(label: &str, expression: &str, options: &str) -> Process {
    Process::spawn(label, &command_for(expression, options))
}

fn command_for(expression: &str, options: &str) -> String {
    restart_daemon_if_stale();
    // Left to itself, root's client would build without the daemon.
    let mut command = "env NIX_REMOTE=daemon nix-build --no-out-link".to_owned();
    // Nix's own hook would only decline, and takes long to start. The old Nix cannot do without.
    let has_use_for_a_hook = options.contains("--builders") || settings().contains("build-hook");
    if Guest::here() == Guest::Current && !has_use_for_a_hook {
        command += " --option build-hook ''";
    }
    format!("{command} {options} -E '{expression}'")
}

/// The nix.conf of a user who has not heard of the agent.
pub fn own_config() -> String {
    let experiments = match Guest::here() {
        Guest::Current => {
            "extra-experimental-features = cgroups auto-allocate-uids recursive-nix\n"
        }
        Guest::Old => "",
    };
    format!(
        "sandbox = true\n\
         build-users-group = nixbld\n\
         substituters =\n\
         max-jobs = 4\n\
         fsync-metadata = false\n\
         compress-build-log = false\n\
         extra-sandbox-paths = {TOOLS} {SHARED_DIRECTORY}\n\
         {experiments}"
    )
}

/// While this lives, the guest's Nix passes for another.
pub struct PretendedVersion;

impl PretendedVersion {
    const PROGRAM: &str = "/usr/local/bin/nix";

    pub fn new(version: &str) -> PretendedVersion {
        let script = format!(
            "#!/bin/sh\ncase $* in *--version) exec echo '{version}' ;; esac\nexec /usr/bin/nix \"$@\"\n"
        );
        fs::write(Self::PROGRAM, script).unwrap();
        sh(&format!("chmod +x {}", Self::PROGRAM));
        PretendedVersion
    }
}

impl Drop for PretendedVersion {
    fn drop(&mut self) {
        let _ = fs::remove_file(Self::PROGRAM);
    }
}

/// As a client has it now.
pub fn setting(name: &str) -> String {
    sh(&format!(
        "nix --extra-experimental-features nix-command show-config | sed -n 's/^{name} = //p'"
    ))
}

/// Records that nix-daemon is to be trusted to have the present settings.
pub fn assume_daemon_is_fresh() {
    fs::write(DAEMON_SETTINGS, settings()).unwrap();
}

pub fn restart_daemon_if_stale() {
    if fs::read_to_string(DAEMON_SETTINGS).ok() != Some(settings()) {
        restart_daemon();
    }
}

/// `doctor` asks for this after any change to the offer, even one that an earlier case has undone.
pub fn restart_daemon() {
    // Cases restart it faster than systemd's rate limit allows.
    sh("systemctl reset-failed nix-daemon.service nix-daemon.socket 2>/dev/null || true
        systemctl restart nix-daemon.service");
    assume_daemon_is_fresh();
}

fn settings() -> String {
    let files = [CONFIG, AGENT_CONFIG].map(|path| fs::read_to_string(path).unwrap_or_default());
    let words = files.iter().flat_map(|text| text.split_whitespace());
    let words: Vec<_> = words.filter(|word| !word.contains(agent::MARKER)).collect();
    words.join(" ")
}
