//! `doctor`: holds the configuration, the agent and the build daemons against the host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use governor::config::Config;
use governor::feature::{MEM, spell_rounded};
use governor::text::{join, label};

use crate::agent::{Paths, Resources, unenforced_without_agent};
use crate::cgroup::Cgroup;
use crate::cli::build_daemons::{
    self, NixSettings, guix_daemon_is_connected, guix_daemon_uid, nix_daemon_is_stale,
};
use crate::cli::locate;
use crate::dbus::Client;
use crate::device::{Discovery, Inventory};
use crate::gate::Helper;

#[derive(Default)]
struct Findings {
    problems: BTreeSet<String>,
}

impl Findings {
    fn fine(&self, finding: impl std::fmt::Display) {
        print_line!("ok       {finding}");
    }

    fn note(&self, finding: impl std::fmt::Display) {
        print_line!("note     {finding}");
    }

    /// The agent knows of some that we also find ourselves.
    fn problems(&mut self, problems: impl IntoIterator<Item = String>) {
        problems
            .into_iter()
            .filter(|problem| self.problems.insert(problem.clone()))
            .for_each(|problem| print_line!("problem  {problem}"));
    }
}

pub async fn examine(config_path: Option<&Path>) -> Result<ExitCode> {
    let mut findings = Findings::default();
    let discovery = Discovery::scan(Path::new("/"));
    discovery.problems.iter().for_each(|problem| findings.note(problem));
    let mut inventory = Inventory::default();
    match crate::config_file::load(config_path) {
        Ok(config) => {
            inventory = Inventory::probe(&config.devices, &discovery, &inventory);
            examine_offer(&config, &inventory, &mut findings)?;
        }
        Err(refusal) => findings.problems([refusal.to_string()]),
    }
    examine_agent(&mut findings).await;
    if locate::socket().is_none_or(|socket| socket == Paths::system().socket()) {
        examine_daemons(&mut findings);
        examine_daemon_limits(&mut findings);
    }
    if discovery.gpus.iter().any(|gpu| !gpu.overlaps(&inventory.node_paths())) {
        findings.note("this host has GPUs that are not governed; to offer them, add this to the configuration:");
        print_line!("\n{}", ready_configuration(&discovery));
    }
    Ok(if findings.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine_offer(config: &Config, inventory: &Inventory, findings: &mut Findings) -> Result<()> {
    let resources = Resources::read()?;
    let offer = resources.offer(config, inventory);
    findings.fine(format_args!("the configuration offers {offer}"));
    if let Some(offered) = offer.amount(MEM).filter(|offered| *offered > resources.memory_bytes) {
        let (offered, present) =
            (spell_rounded(MEM, offered), spell_rounded(MEM, resources.memory_bytes));
        findings.problems([format!("mem:{offered} cannot be guaranteed, since there is only mem:{present}; offer less in `features`")]);
    }
    findings.problems(inventory.faults().into_iter().chain(config.hopeless_rules(&offer)));
    let unknown_users = config
        .daemon_users
        .iter()
        .chain(&config.acquire_users)
        .filter(|user| crate::host::uids_of([*user]).is_empty());
    findings.problems(
        unknown_users.map(|user| format!("there is no user `{user}`; correct the configuration")),
    );
    Ok(())
}

async fn examine_agent(findings: &mut Findings) {
    let is_system = locate::socket() == Some(Paths::system().socket());
    match async { locate::connect().await?.status().await }.await {
        Ok(status) => {
            if status.unenforced.is_empty() {
                findings.fine("the agent is running, and enforces its limits");
            }
            findings.problems(status.unenforced);
            let distrusted = guix_daemon_uid()
                .filter(|uid| *uid != 0 && !status.daemon_uids.contains(uid) && is_system);
            findings.problems(distrusted.map(|uid| format!("guix-daemon runs as user {uid}, whose builds are not governed; add it to `daemon_users`")));
        }
        Err(error) => {
            return findings
                .problems([format!("{error:#}")].into_iter().chain(unenforced_without_agent()));
        }
    }
    if is_system {
        match Client::is_on_system_bus().await {
            Ok(true) => findings.fine("the agent is on the system bus"),
            Ok(false) => findings.problems(["the agent is not on the system bus; install its policy file, as `buildgovernor setup` does".to_owned()]),
            Err(_) => findings.note("there is no system bus, so clients need the socket"),
        }
    }
}

fn examine_daemons(findings: &mut Findings) {
    if let Some(nix) = NixSettings::read() {
        let stale = || {
            nix_daemon_is_stale().then(|| "nix-daemon started before the offer last changed, and does not know it; restart nix-daemon".to_owned())
        };
        match nix
            .sandbox_problem()
            .or_else(|| nix.connection_problem())
            .or_else(stale)
            .or_else(|| nix.loophole())
        {
            Some(problem) => findings.problems([problem]),
            None => findings.fine("Nix's builds are governed"),
        }
    }
    match guix_daemon_is_connected() {
        Some(true) => findings.fine("guix-daemon is connected"),
        Some(false) => findings.problems([
            "guix-daemon is not connected; restart it, or run `buildgovernor setup`".to_owned(),
        ]),
        None => {}
    }
}

fn examine_daemon_limits(findings: &mut Findings) {
    // The gate is in the agent's subtree, so limits that are around both are lost to no build.
    let gate = Helper::Gate { mount_point: &Paths::system().gate() }.running().pop();
    let destination = gate.and_then(|gate| Cgroup::of_process(gate.pid()).ok());
    for name in ["nix-daemon", "guix-daemon"] {
        let Some(daemon) = build_daemons::cgroup_of(name) else { continue };
        let destination = destination.clone().unwrap_or_else(|| daemon.at(Path::new("/")));
        for imposed in daemon.limits_lost_in(&destination) {
            match imposed.obstacle() {
                Some(obstacle) => findings.problems([format!("{name}'s builds stay in its cgroup, one at a time and with no limits of their own: {obstacle}; set it on buildgovernor.slice instead")]),
                None => findings.fine(format_args!("{name}'s builds keep the limits of {}: {}", label(&imposed.name.to_string_lossy()), join(imposed.kinds(), ", "))),
            }
        }
    }
    if crate::host::firewall_knows_cgroups() {
        findings.note("the firewall may have rules for a daemon's cgroup, so builds that use the network stay in it, with no limits of their own");
    }
}

fn ready_configuration(discovery: &Discovery) -> String {
    let list = |paths: Vec<&PathBuf>| {
        toml::Value::from(
            paths.iter().map(|path| path.display().to_string()).collect::<Vec<String>>(),
        )
    };
    let units = join(
        discovery.gpus.iter().map(|gpu| {
            format!("  {}, # {}\n", list(gpu.nodes.iter().collect()), gpu.vendor.name())
        }),
        "",
    );
    let shared = list(discovery.shared.iter().map(|(_, node)| node).collect());
    format!(
        "[devices.gpu] # or only `discover = true`, which also takes libraries from CDI files\nunits = [\n{units}]\nshared = {shared}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Gpu;
    use governor::config::Vendor;

    #[test]
    fn the_printed_configuration_is_accepted() {
        let gpu = |node: &str| Gpu { vendor: Vendor::Amd, nodes: vec![node.into()], uuid: None };
        let discovery = Discovery {
            gpus: vec![gpu("/dev/a"), gpu("/dev/\"b")],
            shared: vec![(Vendor::Amd, "/dev/kfd".into())],
            ..Discovery::default()
        };
        let config =
            Config::parse(Path::new("printed"), ready_configuration(&discovery).as_bytes())
                .unwrap();
        assert_eq!(config.features.to_string(), "gpu:2");
        assert_eq!(config.devices["gpu"].shared, [Path::new("/dev/kfd")]);
    }
}
