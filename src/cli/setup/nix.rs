//! Connecting nix-daemon: the end of nix.conf includes what the agent writes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::installer::Installer;
use super::store::store_of;
use crate::daemon::Nix;
use crate::state::Paths;

/// Restarting it kills only the listening process, so builds go on.
pub const SERVICE: &str = "nix-daemon.service";
const USUAL_FILES: [&str; 2] = ["/etc/nix/nix.conf", "/etc/nix/nix.custom.conf"];

/// The agent's slots are for each client, and two clients may be at work.
const USERS_PER_SLOT: u64 = 2;
const MOST_USERS: u64 = 256;

/// True if nix.conf has changed.
pub fn prepare(installer: &mut Installer, settings: &Nix, slots: u64) -> Result<bool> {
    if let Some(group) = settings.build_users_group() {
        let total = (slots * USERS_PER_SLOT).min(MOST_USERS);
        installer.add_build_users(&group, "nixbld", total as usize)?;
    }
    let file = settings.own_file();
    let mut lines =
        "# Added by `buildgovernor setup`. Keep it last, so that it adds to the settings above.\n"
            .to_owned();
    match settings.stated_job_slots()?.filter(|stated| !is_automatic(*stated, settings)) {
        None => lines += &format!("!include {}\n", Paths::system().nix_job_slots().display()),
        Some(few) if (1..slots).contains(&few) => installer.say(format_args!(
            "Nix has max-jobs = {few}, and a build that waits keeps its slot; take that out of its settings and run setup again, for {slots}"
        )),
        Some(_) => {}
    }
    // A file in a store is managed by something else. If it has our `!include` anywhere, that is
    // enough.
    if store_of(&file).is_some() && has_include(&file) {
        return Ok(false);
    }
    // If we once added to a different file, the host has changed to another kind of Nix since.
    if !installer.dry_run {
        for earlier in installer.appended_files().into_iter().filter(|it| *it != file) {
            installer.unappend(&earlier)?;
        }
    }
    installer.append(&file, &format!("{lines}{}\n", include_line()))
}

/// Nix shows `auto` as the number of cores, so only the text tells the two apart.
fn is_automatic(stated: u64, settings: &Nix) -> bool {
    let text = [settings.main_file(), settings.own_file()].map(|it| read(&it)).join("\n");
    let cores = [
        crate::host::busy_time().map(|(_, all)| all),
        std::thread::available_parallelism().ok().map(usize::from),
    ];
    last_job_slots(&text) == Some("auto") && cores.contains(&Some(stated as usize))
}

pub fn connect(installer: &mut Installer, settings: &Nix, slots: u64) -> Result<()> {
    if prepare(installer, settings, slots)? || Nix::is_daemon_stale() {
        installer.restart_if_active(SERVICE)?;
    }
    match Nix::read().and_then(|settings| settings.connection_problem()) {
        Some(problem) if !installer.dry_run => bail!(problem),
        _ => Ok(()),
    }
}

pub fn disconnect(installer: &mut Installer) -> Result<()> {
    let (mut was_restored, mut is_left) = (false, false);
    let files = USUAL_FILES.map(PathBuf::from).into_iter().chain(installer.appended_files());
    for file in BTreeSet::from_iter(files) {
        was_restored |= installer.unappend(&file)?;
        if has_include(&file) {
            let file = file.display();
            print_line!(
                "{file} keeps its `!include` of the agent's settings, which now does nothing"
            );
            let _ = std::fs::remove_file(Paths::system().nix_settings());
            is_left = true;
        }
    }
    if was_restored || is_left { installer.restart_if_active(SERVICE) } else { Ok(()) }
}

fn include_line() -> String {
    format!("!include {}", Paths::system().nix_settings().display())
}

fn read(file: &Path) -> String {
    crate::host::read_text(file).unwrap_or_default()
}

fn has_include(file: &Path) -> bool {
    read(file).lines().any(|line| line.trim() == include_line())
}

fn last_job_slots(text: &str) -> Option<&str> {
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
            last_job_slots(text).inspect(|value| assert!(!value.contains(['#', '\n']))).is_some()
        });
    }
}
