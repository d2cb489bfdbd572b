//! Connecting nix-daemon: the end of nix.conf includes what the agent writes.

use std::path::Path;

use anyhow::{Result, bail};

use super::installer::Installer;
use crate::agent::Paths;
use crate::cli::daemons::{NIX_CONF, NixSettings, nix_daemon_is_stale};

/// Restarting it kills only the listening process, so builds go on.
const SERVICE: &str = "nix-daemon.service";

/// The agent's slots are for each client, and two clients may be at work.
const USERS_PER_SLOT: u64 = 2;
const MOST_USERS: u64 = 256;

pub fn connect(installer: &mut Installer, settings: &NixSettings, slots: u64) -> Result<()> {
    if let Some(group) = settings.build_users_group() {
        installer.add_build_users(
            &group,
            "nixbld",
            (slots * USERS_PER_SLOT).min(MOST_USERS) as usize,
        )?;
    }
    let (paths, own) = (Paths::system(), std::fs::read_to_string(NIX_CONF).unwrap_or_default());
    let mut lines =
        "# Added by `buildgovernor setup`. Keep it last, so that it adds to the settings above.\n"
            .to_owned();
    let stated = stated_job_slots(&own);
    let leaves_slots_to_us = match stated {
        Some(value) => value == "auto",
        // Another file may state them.
        None => {
            settings.job_slots() == Some(1)
                || own.contains(&*paths.nix_job_slots().to_string_lossy())
        }
    };
    if leaves_slots_to_us {
        lines += &format!("!include {}\n", paths.nix_job_slots().display());
    } else if let Some(few) = settings.job_slots().filter(|stated| (1..slots).contains(stated)) {
        print_line!(
            "Nix has max-jobs = {few}, and a build that waits keeps its slot; take that out of {NIX_CONF} and run setup again, for {slots}"
        );
    }
    lines += &format!("!include {}\n", paths.nix_settings().display());
    if installer.append(Path::new(NIX_CONF), &lines)? || nix_daemon_is_stale() {
        installer.restart_if_active(SERVICE)?;
    }
    match NixSettings::read().and_then(|settings| settings.connection_problem()) {
        Some(problem) if !installer.dry_run => bail!(problem),
        _ => Ok(()),
    }
}

pub fn disconnect(installer: &mut Installer) -> Result<()> {
    if installer.unappend(Path::new(NIX_CONF))? {
        installer.restart_if_active(SERVICE)
    } else {
        Ok(())
    }
}

fn stated_job_slots(text: &str) -> Option<&str> {
    let mut settings = text.lines().filter_map(|line| line.split('#').next()?.split_once('='));
    settings
        .rfind(|(key, _)| ["max-jobs", "build-max-jobs"].contains(&key.trim()))
        .map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nix_conf() {
        crate::fuzz::text(&["a = b\nmax-jobs = 4 # few\n"], |text| {
            stated_job_slots(text).inspect(|value| assert!(!value.contains(['#', '\n']))).is_some()
        });
    }
}
