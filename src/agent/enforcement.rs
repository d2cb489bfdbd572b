//! Saying what this host does not let us enforce.

use std::path::Path;

use governor::feature::DISK;
use procfs::{Current, Meminfo};

use super::Agent;
use super::site::Site;
use crate::cgroup::Cgroup;
use crate::host;

impl Site {
    pub fn unenforced(&self) -> Vec<String> {
        let builds = self.tree.builds();
        let mut sentences = missing_controllers(&builds);
        if builds.has("memory")
            && !builds.limits_swap()
            && Meminfo::current().is_ok_and(|memory| memory.swap_total > 0)
        {
            sentences.push("a build can swap beyond its mem: the kernel does not account swap; boot with swapaccount=1".to_owned());
        }
        if let Some(why) = self.gate.unavailable.as_ref().filter(|_| self.wants_gate) {
            sentences.push(no_gate(why));
        }
        sentences
    }
}

impl Agent {
    pub(super) fn unenforced(&self) -> Vec<String> {
        let mut sentences = self.site.unenforced();
        sentences.extend(self.settings.problem().into_iter().chain(self.unconfined_builds()));
        sentences.extend(self.offer_problems().into_iter().chain(self.history.problem()));
        sentences
    }

    /// The part that can change with the configuration or the hardware.
    pub(super) fn offer_problems(&self) -> Vec<String> {
        let mut sentences = self.inventory.faults();
        if let Some(why) =
            self.site.device_filter_error.as_ref().filter(|_| !self.inventory.devices.is_empty())
        {
            sentences.push(format!("devices are counted, but not denied to other builds: {why}"));
        }
        let config = &self.settings.config;
        if config.observe_only {
            sentences.push(
                "builds are recorded, and nothing is limited: `observe_only` is set".to_owned(),
            );
        }
        let directory = crate::config_file::build_directory(config);
        if let Some(Err(error)) = config.features.names(DISK).then(|| host::disk_space(directory)) {
            sentences.push(format!(
                "no disk can be granted: {}: {error}; correct `build_directory`",
                directory.display()
            ));
        }
        sentences.extend(config.hopeless_rules(&self.scheduler.offered().offer));
        sentences
    }
}

/// What an agent would lack here, as far as can be told without starting one.
pub fn unenforced_without_agent() -> Vec<String> {
    let mut sentences = missing_controllers(
        &Cgroup::of_process(std::process::id()).unwrap_or_default().at(Path::new("/")),
    );
    if !Path::new("/dev/fuse").exists() {
        sentences.push(no_gate("/dev/fuse is missing; load the fuse module"));
    }
    sentences
}

fn no_gate(why: &str) -> String {
    format!(
        "sandboxes are not caught, and groups and proxied devices do not work: there is no gate ({why})"
    )
}

fn missing_controllers(cgroup: &Cgroup) -> Vec<String> {
    let remedy = if host::is_root() {
        "delegate it to the agent"
    } else {
        "run as root, or have systemd delegate it to your user"
    };
    if !cgroup.is_usable() {
        return vec![format!(
            "cpu and mem are counted, not enforced: there is no cgroup to write to; {remedy}"
        )];
    }
    let consequences = [
        ("memory", "mem is counted, not enforced"),
        ("cpu", "cpu has no quota or weight"),
        ("cpuset", "a build with cpu:n still sees every core"),
        ("pids", "a build can start any number of processes"),
    ];
    let missing = consequences.into_iter().filter(|(controller, _)| !cgroup.has(controller));
    let mut sentences: Vec<String> = missing
        .map(|(controller, consequence)| {
            format!("{consequence}: there is no {controller} controller; {remedy}")
        })
        .collect();
    if !cgroup.has_unified() {
        sentences.push("builds are held with SIGSTOP and watched by polling: this is pure cgroup v1; boot with cgroup v2".to_owned());
    }
    sentences
}
