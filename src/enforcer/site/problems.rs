//! Saying what this host does not let us enforce.

use std::path::Path;

use governor::{Host, ONLY_OBSERVING};

use super::Site;
use crate::cgroup::Cgroup;
use crate::host::{self, AtPath};
use crate::job::Execs;

impl Site {
    pub fn unenforced(&self, host: &Host) -> Vec<String> {
        let (builds, config) = (self.tree.builds(), &host.config);
        let can_swap = builds.has("memory") && !builds.limits_swap() && host::swap_bytes() > 0;
        let gate = self.gate.unavailable.as_deref().filter(|_| self.wants_gate());
        let filter =
            self.device_filter_error.as_ref().filter(|_| !host.inventory.devices.is_empty());
        let disk = host.build_directory.as_deref().map(|it| host::disk_space(it).at(it));
        let has_tools = !config.tools.is_empty() && builds.is_usable();
        let unseen = has_tools.then(Execs::listen).and_then(Result::err);
        let sentences: [Option<String>; 7] = [
            host.hook_obstacle.as_ref().map(|why| format!("`nix_build_hook` is ignored: {why}; take it out")),
            unseen.map(|error| format!("compilers are not scheduled: the kernel does not tell us of them ({error}); run as root outside a container, or set `tools = []`")),
            can_swap.then(|| "a build can swap beyond its mem: the kernel does not account swap; boot with swapaccount=1".into()),
            gate.map(no_gate),
            filter.map(|why| format!("devices are counted, but not denied to other builds: {why}")),
            config.observe_only.then(|| ONLY_OBSERVING.into()),
            disk.and_then(Result::err).map(|error| format!("no disk can be granted: {error}; correct `build_directory`")),
        ];
        let own = missing_controllers(&builds).into_iter().chain(sentences.into_iter().flatten());
        own.chain(host.inventory.faults()).chain(config.hopeless_rules(&host.offer())).collect()
    }
}

/// What an agent would lack here, as far as can be told without starting one.
pub fn unenforced_without_agent() -> Vec<String> {
    let top = Cgroup::of_process(std::process::id()).unwrap_or_default().at(Path::new("/"));
    let lacks_fuse = !Path::new("/dev/fuse").exists();
    let gate = lacks_fuse.then(|| no_gate("/dev/fuse is missing; load the fuse module"));
    missing_controllers(&top).into_iter().chain(gate).collect()
}

fn no_gate(why: &str) -> String {
    format!(
        "sandboxes are not caught, and groups and proxied devices do not work: there is no gate ({why})"
    )
}

fn missing_controllers(cgroup: &Cgroup) -> Vec<String> {
    let remedy = match host::is_root() {
        true => "delegate it to the agent",
        false => "run as root, or have systemd delegate it to your user",
    };
    let lack = |consequence, of: &str| format!("{consequence}: there is no {of}; {remedy}");
    if !cgroup.is_usable() {
        return vec![lack("cpu and mem are counted, not enforced", "cgroup to write to")];
    }
    let consequences = [
        ("memory", "mem is counted, not enforced"),
        ("cpu", "cpu has no quota or weight"),
        ("cpuset", "builds can use the cores that are not offered"),
        ("pids", "a build can start any number of processes"),
    ];
    let missing = consequences.into_iter().filter(|(controller, _)| !cgroup.has(controller));
    let missing =
        missing.map(|(name, consequence)| lack(consequence, &format!("{name} controller")));
    let pure_v1 = "builds are held with SIGSTOP and watched by polling: this is pure cgroup v1; boot with cgroup v2";
    missing.chain((!cgroup.has_unified()).then(|| pure_v1.to_owned())).collect()
}
