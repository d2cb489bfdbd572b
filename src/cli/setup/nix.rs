//! Connecting nix-daemon: one line at the end of nix.conf, which includes what the agent writes.

use std::path::Path;

use anyhow::{Result, bail};

use super::installer::Installer;
use crate::agent::Paths;
use crate::cli::daemons::{NIX_CONF, NixSettings, nix_daemon_is_stale};

/// Restarting it kills only the listening process, so builds go on.
const SERVICE: &str = "nix-daemon.service";

pub fn connect(installer: &mut Installer) -> Result<()> {
    let lines = format!(
        "# Added by `buildgovernor setup`. Keep it last, so that it adds to the settings above.\n!include {}\n",
        Paths::system().nix_settings().display()
    );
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
