//! Connecting guix-daemon: a drop-in that puts the gate's node over its /dev/full.

use std::path::Path;

use anyhow::{Result, ensure};
use nix::unistd::Group;

use super::installer::{Installer, unit_property};
use crate::agent::Paths;
use crate::cli::daemons::guix_daemon_is_connected;
use crate::gate::FULL;

const SERVICE: &str = "guix-daemon.service";
const DROP_IN: &str = "/etc/systemd/system/guix-daemon.service.d/buildgovernor.conf";
/// A build has its user while it waits, and Guix fails a client outright when none is free.
const BUILD_USERS: usize = 64;

pub struct Daemon {
    /// Set if it is rootless.
    pub user: Option<String>,
    build_users_group: Option<Group>,
    has_job_slots: bool,
}

impl Daemon {
    pub fn find() -> Option<Self> {
        if unit_property(SERVICE, "LoadState") != "loaded" {
            return None;
        }
        let command = unit_property(SERVICE, "ExecStart").replace('=', " ");
        let group =
            command.split_whitespace().skip_while(|word| *word != "--build-users-group").nth(1);
        Some(Self {
            has_job_slots: command
                .split_whitespace()
                .any(|word| word == "--max-jobs" || word.starts_with("-M")),
            user: Some(unit_property(SERVICE, "User"))
                .filter(|user| !["", "root", "0"].contains(&user.as_str())),
            build_users_group: group.and_then(|name| Group::from_name(name).ok().flatten()),
        })
    }

    /// True if its unit has changed.
    pub fn prepare(&self, installer: &mut Installer, slots: u64) -> Result<bool> {
        if let Some(group) = self.build_users_group.as_ref().filter(|_| self.user.is_none()) {
            installer.add_build_users(group, "guixbuilder", BUILD_USERS)?;
        }
        if !self.has_job_slots {
            print_line!(
                "guix-daemon runs one build at a time for each client; add --max-jobs={slots} to {SERVICE} to use the whole host"
            );
        }
        let drop_in = format!(
            "# Written by `buildgovernor setup`. Each sandbox looks at /dev/full, and so announces itself.\n\
             [Unit]\nWants=buildgovernor.service\nAfter=buildgovernor.service\n\n[Service]\nBindPaths=-{}:/dev/full\n",
            Paths::system().gate().join(FULL).display()
        );
        installer.write(Path::new(DROP_IN), drop_in.as_bytes(), 0o644)
    }
}

pub fn connect(installer: &Installer, unit_changed: bool) -> Result<()> {
    if unit_changed || guix_daemon_is_connected() == Some(false) {
        restart(installer)?;
    }
    let is_connected = || guix_daemon_is_connected() != Some(false);
    ensure!(
        installer.dry_run || is_connected(),
        "guix-daemon is not connected; see `systemctl status {SERVICE}`"
    );
    Ok(())
}

pub fn disconnect(installer: &mut Installer) -> Result<()> {
    if installer.restore(Path::new(DROP_IN))? {
        installer.systemctl(&["daemon-reload"])?;
        restart(installer)?;
    }
    Ok(())
}

fn restart(installer: &Installer) -> Result<()> {
    if unit_property(SERVICE, "ActiveState") != "active" {
        return Ok(());
    }
    print_line!("guix-daemon must restart, which ends any build that it is running");
    installer.systemctl(&["restart", SERVICE])
}
