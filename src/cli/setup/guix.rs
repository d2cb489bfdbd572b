//! Connecting guix-daemon: a drop-in that puts the gate's node over its /dev/full.

use std::path::Path;

use anyhow::{Result, bail};
use nix::unistd::Group;

use super::installer::{Installer, is_active, user_of};
use crate::daemon::{guix_is_connected, unit_property};
use crate::gate::FULL;
use crate::state::Paths;

pub const SERVICE: &str = "guix-daemon.service";
const DROP_IN: &str = "/etc/systemd/system/guix-daemon.service.d/buildgovernor.conf";
const USER_PREFIX: &str = "guixbuilder";
/// Build users are provided for this many job slots, unless the daemon has more.
const JOB_SLOTS: usize = 16;
/// There are fewer than 1000 ids for system users.
const MOST_USERS: usize = 480;

pub struct Daemon {
    /// The user that it runs as, unless that is root.
    pub user: Option<String>,
    build_users_group: Option<Group>,
    job_slots: Option<usize>,
}

impl Daemon {
    pub fn find() -> Self {
        let command = unit_property(SERVICE, "ExecStart").replace('=', " ");
        let mut rest = command.split_whitespace().skip_while(|word| *word != "--build-users-group");
        let build_users_group = rest.nth(1).and_then(|name| Group::from_name(name).ok()?);
        Self { user: user_of(SERVICE), build_users_group, job_slots: stated_job_slots(&command) }
    }

    /// True if its unit has changed.
    pub fn prepare(&self, installer: &mut Installer, slots: u64) -> Result<bool> {
        let mut slots = slots as usize;
        if let Some(group) = self.build_users_group.as_ref().filter(|_| self.user.is_none()) {
            slots = slots.min(self.add_build_users(installer, group)?);
        }
        if self.job_slots.is_none() && slots > 1 {
            installer.say(format_args!(
                "advice: guix-daemon runs one build at a time for each client; to use more of the host, you can add --max-jobs={slots} to {SERVICE}"
            ));
        }
        let drop_in = format!(
            "# Written by `buildgovernor setup`. Each sandbox looks at /dev/full, and so announces itself.\n\
             [Unit]\nWants=buildgovernor.service\nAfter=buildgovernor.service\n\n[Service]\nBindPaths=-{}:/dev/full\n",
            Paths::system().gate().join(FULL).display()
        );
        installer.write(Path::new(DROP_IN), drop_in.as_bytes(), 0o644)
    }

    /// A build keeps its user while it waits, and Guix fails a client outright when none is free.
    /// With one job slot, the daemon could serve as many clients as it had build users, and more
    /// slots must not lower that. Returns the slots that each of those clients can now fill.
    fn add_build_users(&self, installer: &mut Installer, group: &Group) -> Result<usize> {
        let ours = format!("{USER_PREFIX}-extra");
        let clients = group.mem.iter().filter(|user| !user.starts_with(&ours)).count().max(1);
        let stated = self.job_slots.unwrap_or(1);
        let slots = stated.max(JOB_SLOTS).min(MOST_USERS / clients).max(1);
        installer.add_build_users(group, USER_PREFIX, clients * slots)?;
        if stated > slots {
            installer.say(format_args!(
                "advice: guix-daemon fails a build when no build user is free; for {clients} busy clients, lower its --max-jobs to {slots}"
            ));
        }
        Ok(slots)
    }
}

/// `command` has a space for each `=`. The last option wins.
fn stated_job_slots(command: &str) -> Option<usize> {
    let command = command.replace(" -M", " --max-jobs ");
    command.rsplit_once(" --max-jobs ")?.1.split_whitespace().next()?.parse().ok()
}

pub fn connect(installer: &Installer, unit_changed: bool) -> Result<()> {
    if unit_changed || guix_is_connected() == Some(false) {
        restart(installer)?;
    }
    if !installer.dry_run && guix_is_connected() == Some(false) {
        bail!("guix-daemon is not connected; see `systemctl status {SERVICE}`");
    }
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
    if !is_active(SERVICE) {
        return Ok(());
    }
    print_line!("guix-daemon must restart, which ends any build that it is running");
    installer.systemctl(&["restart", SERVICE])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_job_slots() {
        let examples = ["guix-daemon -M2 --max-jobs 24 ;", "guix-daemon --max-jobs 2 -M24"];
        assert_eq!(examples.map(stated_job_slots), [Some(24); 2]);
        governor::fuzz::text(&examples, |command| stated_job_slots(command).is_some());
    }
}
