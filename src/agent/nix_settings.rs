//! What nix.conf includes. It is written here, because the amounts are only known on the host.

use std::path::Path;

use governor::config::{Config, WhenStopped};
use governor::feature::{CPU, Offer};
use tracing::warn;

use super::{Agent, Paths};
use crate::gate::{DOORBELL, SANDBOX_PATH};
use crate::host;

const HEADING: &str = "# Written by buildgovernor, for nix.conf to include.\n";
const LEAST_JOB_SLOTS: u64 = 8;

/// A build keeps its daemon's job slot while it waits, so there must be more slots than cores.
pub fn job_slots(cores: u64) -> u64 {
    cores.saturating_mul(2).max(LEAST_JOB_SLOTS)
}

/// Each client reads this setting anew, so it can be taken back when builds are not governed.
pub(super) fn withdraw_job_slots(paths: &Paths) {
    if paths.nix_job_slots().exists() {
        write(&paths.nix_job_slots(), "");
    }
}

impl Agent {
    pub(super) fn advertise_to_nix(&self, offer: &Offer) {
        let Config { groups, when_stopped, observe_only, .. } = &self.settings.config;
        let settings = format!(
            "extra-system-features = {}\nextra-sandbox-paths = {SANDBOX_PATH}={}{}\n{}",
            offer.advertised(groups).join(" "),
            self.settings.paths.gate().join(DOORBELL).display(),
            if *when_stopped == WhenStopped::Open { "?" } else { "" },
            self.build_hook_setting(),
        );
        self.write_for_nix(&self.settings.paths.nix_settings(), &settings);
        let can_catch = self.site.gate.unavailable.is_none() && !host::forbids_tracing();
        self.offer_job_slots(can_catch && !observe_only);
    }

    fn offer_job_slots(&self, is_governing: bool) {
        let cores = self.settings.config.features.amount(CPU).unwrap_or(self.resources.cpu);
        let setting =
            if is_governing { format!("max-jobs = {}\n", job_slots(cores)) } else { String::new() };
        self.write_for_nix(&self.settings.paths.nix_job_slots(), &setting);
    }

    fn write_for_nix(&self, path: &Path, settings: &str) {
        if self.site.wants_gate {
            write(path, settings);
        }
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
