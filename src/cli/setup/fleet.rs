//! Installing the dispatcher's service.

use std::path::Path;

use anyhow::{Context, Result};

use super::installer::{Installer, is_active};
use super::{generate, store};
use crate::daemon::unit_property;
use crate::fleet::{DIRECTORY, MACHINES};

const SERVICE: &str = "buildgovernor-fleet.service";
const UNIT_PATH: &str = "/etc/systemd/system/buildgovernor-fleet.service";
const USUAL_MACHINES: &str =
    "# The remote builders, in the grammar of Nix's machines file.\n@/etc/nix/machines\n";

pub fn is_installed(installer: &Installer) -> bool {
    installer.has_written(Path::new(UNIT_PATH))
}

/// True if the unit has changed.
pub fn prepare(installer: &mut Installer, program: &Path) -> Result<bool> {
    let machines = Path::new(MACHINES);
    if machines.symlink_metadata().is_err() && store::store_of(machines).is_none() {
        installer.write_defaults(machines, USUAL_MACHINES.as_bytes())?;
    }
    installer.write(Path::new(UNIT_PATH), generate::fleet_unit(program).as_bytes(), 0o644)
}

/// Which builders Nix uses is its owner's choice, so nix.conf is left alone.
pub fn start(installer: &Installer, has_changed: bool) -> Result<()> {
    if unit_property(SERVICE, "UnitFileState") != "enabled" {
        installer.systemctl(&["enable", "--no-reload", SERVICE])?;
        installer.say(format_args!(
            "list the builders in {MACHINES}; for Nix to use them, set `builders = @{DIRECTORY}/nix-machines` in nix.conf, and `nix_build_hook = true` in the agent's configuration"
        ));
    }
    if has_changed || !is_active(SERVICE) {
        let restart = installer.systemctl(&["restart", SERVICE]);
        restart.context("`fleet serve` did not start; see `journalctl -u buildgovernor-fleet`")?;
    }
    Ok(())
}

pub fn stop(installer: &mut Installer) -> Result<()> {
    if is_installed(installer) && Path::new(UNIT_PATH).exists() {
        installer.systemctl(&["disable", "--now", "--no-reload", SERVICE])?;
    }
    installer.give_up_if_edited(Path::new(MACHINES))
}
