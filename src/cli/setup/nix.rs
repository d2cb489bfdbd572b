//! Connecting nix-daemon: the end of nix.conf includes what the agent writes.

use std::path::Path;

use anyhow::{Result, bail};

use super::installer::Installer;
use super::store::store_of;
use crate::cli::build_daemons::{NIX_CONF, NixSettings, nix_daemon_is_stale};
use crate::state::Paths;

/// Restarting it kills only the listening process, so builds go on.
const SERVICE: &str = "nix-daemon.service";

/// The agent's slots are for each client, and two clients may be at work.
const USERS_PER_SLOT: u64 = 2;
const MOST_USERS: u64 = 256;

/// True if nix.conf has changed.
pub fn prepare(installer: &mut Installer, settings: &NixSettings, slots: u64) -> Result<bool> {
    if let Some(group) = settings.build_users_group() {
        let total = (slots * USERS_PER_SLOT).min(MOST_USERS);
        installer.add_build_users(&group, "nixbld", total as usize)?;
    }
    let own = std::fs::read_to_string(NIX_CONF).unwrap_or_default();
    let slots_file = Paths::system().nix_job_slots().display().to_string();
    let mut lines =
        "# Added by `buildgovernor setup`. Keep it last, so that it adds to the settings above.\n"
            .to_owned();
    // If this file states no slots, another may.
    let leaves_slots_to_us = match stated_job_slots(&own) {
        Some(value) => value == "auto",
        None => settings.job_slots() == Some(1) || own.contains(&slots_file),
    };
    if leaves_slots_to_us {
        lines += &format!("!include {slots_file}\n");
    } else if let Some(few) = settings.job_slots().filter(|stated| (1..slots).contains(stated)) {
        installer.say(format_args!(
            "Nix has max-jobs = {few}, and a build that waits keeps its slot; take that out of {NIX_CONF} and run setup again, for {slots}"
        ));
    }
    // Whatever manages the file has been given our lines, and puts them where it likes.
    if store_of(Path::new(NIX_CONF)).is_some() && has_include(&own) {
        return Ok(false);
    }
    installer.append(Path::new(NIX_CONF), &format!("{lines}{}\n", include_line()))
}

pub fn connect(installer: &mut Installer, settings: &NixSettings, slots: u64) -> Result<()> {
    if prepare(installer, settings, slots)? || nix_daemon_is_stale() {
        installer.restart_if_active(SERVICE)?;
    }
    match NixSettings::read().and_then(|settings| settings.connection_problem()) {
        Some(problem) if !installer.dry_run => bail!(problem),
        _ => Ok(()),
    }
}

pub fn disconnect(installer: &mut Installer) -> Result<()> {
    let was_restored = installer.unappend(Path::new(NIX_CONF))?;
    let is_left = has_include(&std::fs::read_to_string(NIX_CONF).unwrap_or_default());
    if is_left {
        print_line!(
            "{NIX_CONF} keeps its `!include` of the agent's settings, which now does nothing"
        );
        let _ = std::fs::remove_file(Paths::system().nix_settings());
    }
    if was_restored || is_left { installer.restart_if_active(SERVICE) } else { Ok(()) }
}

fn include_line() -> String {
    format!("!include {}", Paths::system().nix_settings().display())
}

fn has_include(text: &str) -> bool {
    text.lines().any(|line| line.trim() == include_line())
}

fn stated_job_slots(text: &str) -> Option<&str> {
    let mut settings = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
    let last = settings.rfind(|(key, _)| ["max-jobs", "build-max-jobs"].contains(&key.trim()));
    last.map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nix_conf() {
        governor::fuzz::text(&["a = b\nmax-jobs = 4 # few\n"], |text| {
            stated_job_slots(text).inspect(|value| assert!(!value.contains(['#', '\n']))).is_some()
        });
    }
}
