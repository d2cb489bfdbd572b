//! Connecting distccd: wrappers for the compilers that it allows, and a drop-in that names them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::installer::{Installer, unit_property};
use crate::cli::distcc::{COMMAND_LIST, wrapper_files};

const SERVICES: [&str; 2] = ["distcc.service", "distccd.service"];
const WRAPPERS: &str = "/usr/local/libexec/buildgovernor-distcc";
/// distccd runs only the compilers that have a link here, unless it is given a list.
const ALLOWED: &str = "/usr/lib/distcc";
/// It takes these for the default compilers.
const ALWAYS_ALLOWED: [&str; 2] = ["cc", "c++"];

pub struct Daemon {
    service: &'static str,
    pub user: String,
    compilers: Vec<PathBuf>,
}

fn drop_in(service: &str) -> PathBuf {
    format!("/etc/systemd/system/{service}.d/buildgovernor.conf").into()
}

pub fn is_connected(installer: &Installer) -> bool {
    SERVICES.iter().any(|service| installer.has_written(&drop_in(service)))
}

impl Daemon {
    pub fn find() -> Result<Self> {
        let Some(service) =
            SERVICES.into_iter().find(|service| unit_property(service, "LoadState") == "loaded")
        else {
            anyhow::bail!("there is no distcc service; install distcc, and run setup again");
        };
        let names = fs::read_dir(ALLOWED)
            .into_iter()
            .flatten()
            .flatten()
            .map(|link| link.file_name())
            .chain(ALWAYS_ALLOWED.map(Into::into));
        let mut compilers: Vec<PathBuf> = names
            .map(|name| Path::new("/usr/bin").join(name))
            .filter(|compiler| compiler.is_file())
            .collect();
        compilers.sort();
        compilers.dedup();
        ensure!(
            !compilers.is_empty(),
            "distccd has no compiler to run; install one, and run update-distcc-symlinks"
        );
        // Started as root, it becomes this user.
        let user = Some(unit_property(service, "User"))
            .filter(|user| !user.is_empty())
            .unwrap_or("distcc".to_owned());
        Ok(Self { service, user, compilers })
    }

    /// True if anything has changed.
    pub fn prepare(&self, installer: &mut Installer, program: &Path) -> Result<bool> {
        let mut changed = false;
        for file in wrapper_files(program, Path::new(WRAPPERS), &self.compilers)? {
            changed |= installer.write(&file.path, file.contents.as_bytes(), file.mode)?;
        }
        let settings = format!(
            "# Written by `buildgovernor setup --distcc`.\n[Unit]\nWants=buildgovernor.service\nAfter=buildgovernor.service\n\n\
             [Service]\nEnvironment=DISTCC_CMDLIST={WRAPPERS}/{COMMAND_LIST}\n"
        );
        Ok(installer.write(&drop_in(self.service), settings.as_bytes(), 0o644)? || changed)
    }

    pub fn restart(&self, installer: &Installer) -> Result<()> {
        installer.restart_if_active(self.service)
    }
}

pub fn disconnect(installer: &mut Installer) -> Result<()> {
    for service in SERVICES {
        if installer.restore(&drop_in(service))? {
            installer.systemctl(&["daemon-reload"])?;
            installer.restart_if_active(service)?;
        }
    }
    Ok(())
}
