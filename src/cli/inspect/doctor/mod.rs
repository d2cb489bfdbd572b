//! `doctor` checks the configuration, the agent and the build daemons against the host.
//! `check-config` checks the file alone.

mod daemons;
mod dispatcher;
mod kernel;
mod test_build;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::Result;
use governor::config::EACH_USER;
use governor::device::Gpu;
use governor::feature::{MEM, spell_rounded};
use governor::text::label;
use governor::{Host, ONLY_OBSERVING};

use crate::cli::arguments::Doctor;
use crate::cli::{Exit, complain, locate};
use crate::config_file::{self, Folder};
use crate::dbus::Client;
use crate::device::Discovery;
use crate::enforcer::site::unenforced_without_agent;
use crate::sampler::survey::survey;
use crate::state::Paths;

/// Those printed so far. The agent reports some that we also find ourselves.
#[derive(Default)]
struct Problems(BTreeSet<String>);

impl Problems {
    fn add(&mut self, problem: impl Display) {
        if self.0.insert(problem.to_string()) {
            print_line!("problem  {problem}");
        }
    }
}

fn fine(finding: impl Display) {
    print_line!("ok       {finding}");
}

fn note(finding: impl Display) {
    print_line!("note     {finding}");
}

pub fn check_config(file: Option<&Path>) -> Result<()> {
    let (config, path) = (config_file::load(file)?, config_file::path(file));
    // Whatever the file leaves to the host is taken to be plenty.
    let plenty = config.offer(u64::MAX, u64::MAX);
    for warning in [config.hopeless_rules(&plenty), config.allowances.idle_limits(&plenty)].concat()
    {
        complain(format_args!("warning: {warning}"));
    }
    let (name, offer) = (path.display(), config.features.to_string());
    let Folder { fragments, ignored } = Folder::list(path)?;
    let shown = |path: &PathBuf| label(&path.to_string_lossy());
    fragments.iter().for_each(|it| print_line!("with the fragment {}", shown(it)));
    for path in ignored.iter().map(shown) {
        print_line!("ignoring {path}, which is hidden or does not end in .toml");
    }
    match (path.exists() || !fragments.is_empty(), offer.is_empty()) {
        (false, _) => print_line!("{name} does not exist, so the defaults apply"),
        (true, true) => print_line!("{name} is valid; it offers the host's cpu and mem"),
        (true, false) => print_line!("{name} is valid; it offers {offer}"),
    }
    Ok(())
}

pub async fn examine(arguments: &Doctor) -> Result<()> {
    let mut problems = Problems::default();
    let dispatches = arguments.builders.machines.exists();
    if dispatches && locate::socket().is_none() {
        note("no agent is installed, so this host is checked only as a dispatcher");
    } else {
        problems = examine_host(arguments.config.path.as_deref()).await?;
    }
    if dispatches {
        dispatcher::examine(arguments, &mut problems).await;
    }
    if problems.0.is_empty() { Ok(()) } else { Err(Exit(1).into()) }
}

async fn examine_host(config_path: Option<&Path>) -> Result<Problems> {
    let mut problems = Problems::default();
    let discovery = Discovery::scan(Path::new("/"));
    discovery.problems.iter().for_each(note);
    let mut host = Host::default();
    match config_file::load(config_path) {
        Ok(config) => {
            host = survey(config, &host.inventory)?;
            examine_offer(&host, &mut problems);
        }
        Err(refusal) => problems.add(refusal),
    }
    if let Err(error) = examine_agent(&mut problems).await {
        problems.add(format!("{error:#}"));
        unenforced_without_agent().into_iter().for_each(|problem| problems.add(problem));
    }
    kernel::examine(&mut problems);
    if locate::socket().is_none_or(|socket| socket == Paths::system().socket()) {
        daemons::examine(&host.config, &mut problems).await?;
    }
    if discovery.gpus.iter().any(|gpu| !gpu.overlaps(&host.inventory.watched_paths())) {
        note(
            "this host has GPUs that are not governed; to offer them, add this to the configuration:",
        );
        print_line!("\n{}", ready_configuration(&discovery));
    }
    Ok(problems)
}

fn examine_offer(host: &Host, problems: &mut Problems) {
    let (Host { config, resources, inventory, .. }, offer) = (host, host.offer());
    fine(format_args!("the configuration offers {offer}"));
    if let Some(offered) = offer.amount(MEM).filter(|offered| *offered > resources.memory_bytes) {
        let [offered, present] = [offered, resources.memory_bytes].map(|it| spell_rounded(MEM, it));
        problems.add(format!("mem:{offered} cannot be guaranteed, since there is only mem:{present}; offer less in `features`"));
    }
    let faults = inventory.faults().into_iter().chain(config.hopeless_rules(&offer));
    faults.for_each(|fault| problems.add(fault));
    config.allowances.idle_limits(&offer).into_iter().for_each(note);
    for group in config.allowances.unix_groups.keys().filter(|it| !crate::host::has_group(it)) {
        problems.add(format!("there is no group `{group}`; correct the configuration"));
    }
    let allowed = config.allowances.users.keys().filter(|name| *name != EACH_USER);
    for user in config.daemon_users.iter().chain(&config.acquire_users).chain(allowed) {
        if crate::host::uids_of(std::slice::from_ref(user)).is_empty() {
            problems.add(format!("there is no user `{user}`; correct the configuration"));
        }
    }
}

async fn examine_agent(problems: &mut Problems) -> Result<()> {
    let status = locate::connect().await?.status().await?;
    if status.unenforced.is_empty() {
        fine("the agent is running, and enforces its limits");
    }
    for warning in &status.unenforced {
        if warning == ONLY_OBSERVING { note(warning) } else { problems.add(warning) }
    }
    if status.host.paused {
        note("the host is paused, so no build starts until `buildgovernor resume`");
    }
    if status.host.drained {
        note("the host is drained, so no build starts until `buildgovernor undrain`");
    }
    if locate::socket() == Some(Paths::system().socket()) {
        daemons::examine_users(&status.daemon_uids, problems);
        match Client::is_on_system_bus().await {
            Ok(true) => fine("the agent is on the system bus"),
            Ok(false) => problems.add("the agent is not on the system bus; install its policy file, as `buildgovernor setup` does"),
            Err(_) => note("there is no system bus, so clients need the socket"),
        }
    }
    Ok(())
}

fn ready_configuration(discovery: &Discovery) -> String {
    let list = |paths: Vec<&PathBuf>| {
        toml::Value::from(Vec::from_iter(paths.iter().map(|path| path.display().to_string())))
    };
    let unit =
        |gpu: &Gpu| format!("  {}, # {}\n", list(gpu.nodes.iter().collect()), gpu.vendor.name());
    let units: String = discovery.gpus.iter().map(unit).collect();
    let shared = list(discovery.shared.iter().map(|(_, node)| node).collect());
    format!(
        "[devices.gpu] # or only `discover = true`, which also takes libraries from CDI files\nunits = [\n{units}]\nshared = {shared}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use governor::config::Vendor;

    #[test]
    fn the_printed_configuration_is_accepted() {
        let gpu = |node: &str| Gpu { vendor: Vendor::Amd, nodes: vec![node.into()], uuid: None };
        let discovery = Discovery {
            gpus: vec![gpu("/dev/a"), gpu("/dev/\"b")],
            shared: vec![(Vendor::Amd, "/dev/kfd".into())],
            ..Discovery::default()
        };
        let config = governor::config::Config::parse(
            Path::new("printed"),
            ready_configuration(&discovery).as_bytes(),
        )
        .unwrap();
        assert_eq!(config.features.to_string(), "gpu:2");
        assert_eq!(config.devices["gpu"].shared, [Path::new("/dev/kfd")]);
    }
}
