//! Nix's settings. They are spread over files and variables that only Nix can read rightly, so it is asked.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::unistd::Group;

use super::{NIX, answer_of, program, unit_property};
use crate::gate::DOORBELL;
use crate::host;
use crate::state::Paths;

const USUAL_DIRECTORY: &str = "/etc/nix";
const VARIABLES: [&str; 3] = ["NIX_CONFIG", "NIX_CONF_DIR", "TMPDIR"];
/// From this version on, Lix speaks Cap'n Proto to its build hook.
const FIRST_LIX_WITH_NEW_HOOK: (u32, u32) = (2, 94);
/// A `max-jobs` that nobody would set.
const UNHEARD_OF: &str = "987654";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flavour {
    Nix,
    Determinate,
    Lix(u32, u32),
}

/// The settings that nix-daemon would have if it started now.
pub struct Nix {
    flavour: Flavour,
    program: PathBuf,
    /// The values that the daemon has for `VARIABLES`.
    environment: BTreeMap<&'static str, std::ffi::OsString>,
    settings: BTreeMap<String, String>,
}

impl Flavour {
    /// From what `nix --version` prints.
    fn of(version: &str) -> Self {
        let numbers = version.split_once(')').unwrap_or_default().1.trim().split(['.', '-']);
        match Vec::from_iter(numbers.map_while(|number| number.parse().ok()))[..] {
            [major, minor, ..] if version.contains("Lix") => Flavour::Lix(major, minor),
            _ if version.contains("Determinate") => Flavour::Determinate,
            _ => Flavour::Nix,
        }
    }
}

impl Nix {
    /// Nothing, where there is no Nix.
    pub fn read() -> Option<Self> {
        let (program, environment) = (program("nix")?, environment_of_daemon());
        let mut nix =
            Self { flavour: Flavour::Nix, program, environment, settings: BTreeMap::new() };
        nix.flavour = Flavour::of(&answer_of(nix.command().arg("--version")).ok()?);
        nix.settings = nix.show(None)?;
        Some(nix)
    }

    /// With the daemon's settings, and not the caller's own.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        VARIABLES.into_iter().for_each(|name| _ = command.env_remove(name));
        command.envs(&self.environment).env("NIX_USER_CONF_FILES", "/dev/null");
        command.args(["--extra-experimental-features", "nix-command"]);
        command
    }

    fn show(&self, last_file: Option<&Path>) -> Option<BTreeMap<String, String>> {
        let text = [&["show-config"][..], &["config", "show"]].into_iter().find_map(|words| {
            let config = last_file.map(|file| ("NIX_USER_CONF_FILES", file));
            answer_of(self.command().args(words).envs(config)).ok()
        })?;
        let settings = text.lines().filter_map(|line| line.split_once(" = "));
        Some(settings.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
    }

    pub fn main_file(&self) -> PathBuf {
        let directory = self.environment.get("NIX_CONF_DIR").map(Path::new);
        directory.unwrap_or(Path::new(USUAL_DIRECTORY)).join("nix.conf")
    }

    /// Where a person's settings go. Determinate Nix writes the main file anew whenever it starts.
    pub fn own_file(&self) -> PathBuf {
        match self.flavour {
            Flavour::Determinate => self.main_file().with_file_name("nix.custom.conf"),
            _ => self.main_file(),
        }
    }

    pub fn sandbox_problem(&self) -> Option<String> {
        self.has("sandbox", "false").then(|| {
            format!("Nix's sandbox is off, and only sandboxed builds can be governed; set `sandbox = true` in {}", self.own_file().display())
        })
    }

    pub fn connection_problem(&self) -> Option<String> {
        let paths = Paths::system();
        let doorbell = paths.gate().join(DOORBELL).display().to_string();
        let is_connected = self.get("sandbox-paths").is_some_and(|it| it.contains(&doorbell))
            && self.has("system-features", "mem");
        (!is_connected).then(|| format!("Nix is not connected; make `!include {}` the last line of {}, as `buildgovernor setup` does", paths.nix_settings().display(), self.own_file().display()))
    }

    /// Why our build hook would keep it from building anything.
    pub fn hook_obstacle(&self) -> Option<String> {
        let Flavour::Lix(major, minor) = self.flavour else { return None };
        ((major, minor) >= FIRST_LIX_WITH_NEW_HOOK)
            .then(|| format!("Lix {major}.{minor} cannot speak to our build hook"))
    }

    pub fn job_slots(&self) -> Option<u64> {
        self.get("max-jobs")?.parse().ok()
    }

    /// The `max-jobs` that a person has set in any file. If we are root, the file with our own
    /// value is hidden while Nix is asked.
    pub fn stated_job_slots(&self) -> std::io::Result<Option<u64>> {
        let config = format!("max-jobs = {UNHEARD_OF}\n!include {}\n", self.main_file().display());
        let ask = || {
            let file = tempfile::NamedTempFile::new().ok()?;
            std::fs::write(&file, config).ok()?;
            let hide = || rustix::mount::mount_bind("/dev/null", Paths::system().nix_job_slots());
            let _ = host::leave_mount_namespace().map(|()| hide());
            self.show(Some(file.path()))?.remove("max-jobs")
        };
        Ok(match host::on_own_thread("settings", ask)? {
            Some(slots) => slots.parse().ok().filter(|_| slots != UNHEARD_OF),
            None => self.job_slots(),
        })
    }

    /// Where Nix makes its build directories. It may not exist yet.
    pub fn build_directory(&self) -> PathBuf {
        let of_recent_nix = Some(Path::new("/nix/var/nix/builds")).filter(|it| it.is_dir());
        let temporary = self.environment.get("TMPDIR").map_or(Path::new("/tmp"), Path::new);
        self.get("build-dir").map(Path::new).or(of_recent_nix).unwrap_or(temporary).to_owned()
    }

    /// Nothing, where Nix makes up its own ids or has no build users.
    pub fn build_users_group(&self) -> Option<Group> {
        let name =
            self.get("build-users-group").filter(|_| !self.has("auto-allocate-uids", "true"))?;
        Group::from_name(name).ok().flatten()
    }

    pub fn get(&self, setting: &str) -> Option<&str> {
        self.settings.get(setting).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn words(&self, setting: &str) -> Vec<String> {
        self.get(setting).unwrap_or_default().split_whitespace().map(str::to_owned).collect()
    }

    pub fn has(&self, setting: &str, word: &str) -> bool {
        self.words(setting).iter().any(|listed| listed == word)
    }

    /// Whether nix-daemon started before the agent last wrote its settings, which it reads only once.
    pub fn is_daemon_stale() -> bool {
        let is_stale = || {
            let written = Paths::system().nix_settings().metadata().ok()?.modified().ok()?;
            // Rounded up, so that a daemon that started in the same tick as the write is not older.
            let ticks = NIX.running()?.stat().ok()?.starttime + 1;
            let started = Duration::from_millis(ticks * 1000 / procfs::ticks_per_second().max(1));
            Some(host::uptime().saturating_sub(started) > written.elapsed().ok()?)
        };
        is_stale().unwrap_or(false)
    }
}

/// Settings can load code, and anyone can give a process the daemon's name, even a set-uid one. So
/// only the process that systemd has started is believed, and only if it is root's.
fn environment_of_daemon() -> BTreeMap<&'static str, std::ffi::OsString> {
    let pid = host::runs_systemd().then(|| unit_property("nix-daemon.service", "MainPID"));
    let daemon = pid.and_then(|pid| host::Process::open(pid.parse().ok()?).ok());
    let is_roots = |it: &host::Process| it.status().is_ok_and(|it| [it.ruid, it.euid] == [0, 0]);
    let block = daemon.filter(is_roots).and_then(|daemon| daemon.read("environ").ok());
    let block = block.unwrap_or_default();
    let entry = |name: &'static str| {
        host::variable(&block, name).map(|(_, value)| (name, OsStr::from_bytes(value).to_owned()))
    };
    VARIABLES.into_iter().filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_versions() {
        let versions = [
            "nix (Nix) 2.34.1\n",
            "nix (Determinate Nix 3.11.2) 2.31.1\n",
            "nix (Lix, like Nix) 2.96.0-dev\nSystem type: x86_64-linux\nFeatures: gc (x)\n",
        ];
        let flavours = [Flavour::Nix, Flavour::Determinate, Flavour::Lix(2, 96)];
        assert_eq!(versions.map(Flavour::of), flavours);
        governor::fuzz::text(&versions[1..], |version| Flavour::of(version) != Flavour::Nix);
    }
}
