//! What nix.conf includes. It is written here, because the amounts are only known on the host.

use std::path::Path;
use std::{fs, io};

use governor::config::WhenStopped;
use governor::feature::CPU;
use governor::{Host, job_slots};
use tracing::warn;

use super::Site;
use crate::gate::{DOORBELL, SANDBOX_PATH};
use crate::host;
use crate::state::Paths;

/// Called by this name, the program is the hook. Nix 2.8 can give a hook no arguments.
pub const BUILD_HOOK: &str = "build-hook";
const HEADING: &str = "# Written by buildgovernor, for nix.conf to include.\n";

/// Takes back our `max-jobs`, for when builds are not governed. That works at once, because each
/// client reads the setting anew.
pub fn withdraw_job_slots(paths: &Paths) {
    if paths.nix_job_slots().exists() {
        write(&paths.nix_job_slots(), "");
    }
}

impl Site {
    pub fn advertise_to_nix(&self, host: &Host) {
        let (config, paths) = (&host.config, &self.paths);
        if !self.wants_gate() {
            return;
        }
        let mut features = host.offer().advertised(&config.groups);
        let for_cards = host.inventory.words_for_cards().filter(|it| !config.features.names(it));
        features.extend(for_cards.map(str::to_owned));
        let mut settings = format!(
            "extra-system-features = {}\nextra-sandbox-paths = {SANDBOX_PATH}={}{}\n",
            features.join(" "),
            paths.gate().join(DOORBELL).display(),
            if config.when_stopped == WhenStopped::Open { "?" } else { "" },
        );
        let link = paths.directory.join(BUILD_HOOK);
        // The link is made even when the hook is turned off, since a running daemon may still have
        // the earlier settings.
        match link_to_this_program(&link) {
            _ if !config.nix_build_hook || host.hook_obstacle.is_some() => {}
            Ok(()) => settings += &format!("build-hook = {}\n", link.display()),
            Err(error) => {
                warn!("cannot make {}, so Nix keeps its own hook: {error}", link.display())
            }
        }
        write(&paths.nix_settings(), &settings);
        let can_catch = self.gate.unavailable.is_none() && !host::forbids_tracing();
        let slots = job_slots(config.features.amount(CPU).unwrap_or(host.resources.cpu));
        let setting = (can_catch && !config.observe_only).then(|| format!("max-jobs = {slots}\n"));
        write(&paths.nix_job_slots(), &setting.unwrap_or_default());
    }
}

fn write(path: &Path, settings: &str) {
    let text = [HEADING, settings].concat();
    // Left alone when it is the same, so that its age tells `doctor` whether Nix has read it.
    if std::fs::read(path).ok().as_deref() != Some(text.as_bytes()) {
        if let Err(error) = host::replace_file(path, text.as_bytes(), 0o644) {
            warn!("cannot write {}, so Nix will not know the offer: {error}", path.display());
        }
    }
}

fn link_to_this_program(link: &Path) -> io::Result<()> {
    let (program, draft) = (std::env::current_exe()?, link.with_extension("new"));
    // After an upgrade our own path reads as deleted, and the link leads to the new program.
    if !program.exists() && link.exists() {
        return Ok(());
    }
    let _ = fs::remove_file(&draft);
    std::os::unix::fs::symlink(program, &draft)?;
    fs::rename(draft, link)
}
