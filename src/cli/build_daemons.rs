//! Looking at the Nix and Guix daemons, for `setup` and `doctor`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Group;
use procfs::process::Stat;

use crate::gate::{DOORBELL, FILE_SYSTEM_TYPE};
use crate::host::{self, Process};
use crate::sandbox::has_mount;
use crate::state::Paths;

pub const NIX_CONF: &str = "/etc/nix/nix.conf";
const NIX_PROGRAMS: [&str; 3] =
    ["nix", "/nix/var/nix/profiles/default/bin/nix", "/run/current-system/sw/bin/nix"];

/// The settings that nix-daemon would have if it started now.
pub struct NixSettings(BTreeMap<String, String>);

impl NixSettings {
    /// Nothing, where there is no Nix.
    pub fn read() -> Option<Self> {
        let show = |program: &str, subcommand: &[&str]| {
            let mut command = Command::new(program);
            command.args(["--extra-experimental-features", "nix-command"]).args(subcommand);
            // The caller's own settings are not the daemon's.
            command.env_remove("NIX_CONFIG").env_remove("NIX_CONF_DIR");
            output_of(command.env("NIX_USER_CONF_FILES", "/dev/null")).ok()
        };
        let text = NIX_PROGRAMS.iter().find_map(|program| {
            show(program, &["show-config"]).or_else(|| show(program, &["config", "show"]))
        })?;
        let settings = text.lines().filter_map(|line| line.split_once(" = "));
        Some(Self(settings.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()))
    }

    pub fn sandbox_problem(&self) -> Option<String> {
        self.has("sandbox", "false").then(|| {
            format!("Nix's sandbox is off, and only sandboxed builds can be governed; set `sandbox = true` in {NIX_CONF}")
        })
    }

    pub fn connection_problem(&self) -> Option<String> {
        let paths = Paths::system();
        let doorbell = paths.gate().join(DOORBELL).display().to_string();
        let is_connected = self.0.get("sandbox-paths").is_some_and(|it| it.contains(&doorbell))
            && self.has("system-features", "mem");
        (!is_connected).then(|| format!("Nix is not connected; make `!include {}` the last line of {NIX_CONF}, as `buildgovernor setup` does", paths.nix_settings().display()))
    }

    pub fn job_slots(&self) -> Option<u64> {
        self.0.get("max-jobs")?.parse().ok()
    }

    /// Nothing, where Nix makes up its own ids or has no build users.
    pub fn build_users_group(&self) -> Option<Group> {
        let name =
            self.0.get("build-users-group").filter(|_| !self.has("auto-allocate-uids", "true"))?;
        Group::from_name(name).ok().flatten()
    }

    pub fn words(&self, setting: &str) -> Vec<String> {
        self.0.get(setting).iter().flat_map(|it| it.split_whitespace()).map(str::to_owned).collect()
    }

    pub fn has(&self, setting: &str, word: &str) -> bool {
        self.words(setting).iter().any(|listed| listed == word)
    }
}

/// What it prints. If it fails, the error has what it said.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    ensure!(output.status.success(), "{program} failed: {}", text(&output.stderr).trim());
    Ok(text(&output.stdout))
}

/// Whether nix-daemon started before the agent last wrote its settings, which it reads only once.
pub fn nix_daemon_is_stale() -> bool {
    let is_stale = || {
        let written = Paths::system().nix_settings().metadata().ok()?.modified().ok()?;
        // Rounded up, so that a daemon that started in the same tick as the write is not older.
        let ticks = running("nix-daemon")?.stat().ok()?.starttime + 1;
        let started = Duration::from_millis(ticks * 1000 / procfs::ticks_per_second().max(1));
        Some(host::uptime().saturating_sub(started) > written.elapsed().ok()?)
    };
    is_stale().unwrap_or(false)
}

/// Nothing, if it is not running.
pub fn guix_daemon_is_connected() -> Option<bool> {
    Some(has_mount(&running("guix-daemon")?, FILE_SYSTEM_TYPE, Path::new("/dev/full")))
}

/// The listening daemon. It forks for each client, and forks may outlive a restart.
pub fn running(name: &str) -> Option<Process> {
    let stats = Process::all().filter_map(|process| Some((process.stat().ok()?, process)));
    let daemons: Vec<(Stat, Process)> = stats.filter(|(stat, _)| stat.comm == name).collect();
    let pids: Vec<i32> = daemons.iter().map(|(stat, _)| stat.pid).collect();
    let is_service = |stat: &Stat| !pids.contains(&stat.ppid) && stat.session == stat.pid;
    let services = daemons.into_iter().filter(|(stat, _)| is_service(stat));
    services.max_by_key(|(stat, _)| stat.starttime).map(|(_, daemon)| daemon)
}
