//! The configuration file, judged alone. What depends on the host is filled in by `Config::offer`.

mod allowances;
mod devices;
mod file;
mod health;
mod rule;
mod source;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Deserialize;

pub use allowances::{Account, Allowances, EACH_USER, MAX_WEIGHT};
pub use health::{Health, MAX_SPEED};
pub use rule::Rule;
pub use source::ConfigError;

use crate::feature::{CPU, GIB, MEM, MIB, Needs, Offer};
use crate::history::Role;
use crate::tool::USUAL_TOOLS;

pub const DEFAULT_PATH: &str = "/etc/buildgovernor/config.toml";

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// What the file offers, listed devices included.
    pub features: Offer,
    pub groups: Vec<String>,
    pub devices: BTreeMap<String, Device>,
    pub rules: Vec<Rule>,
    pub allowances: Allowances,
    pub memory_reserve: Option<u64>,
    pub acquire_group: String,
    pub acquire_users: Vec<String>,
    pub build_control_listen: Option<SocketAddr>,
    pub metrics_listen: Option<SocketAddr>,
    pub health: Health,
    pub nix_build_hook: bool,
    pub daemon_users: Vec<String>,
    pub cgroup: Option<PathBuf>,
    pub when_stopped: WhenStopped,
    pub history: Option<PathBuf>,
    pub observe_only: bool,
    pub restart_builds: bool,
    pub count_vms: bool,
    pub build_directory: Option<PathBuf>,
    pub max_tasks: Option<u64>,
    pub max_requests: usize,
    /// The programs whose runs are jobs, by their plain names.
    pub tools: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub units: Vec<Vec<PathBuf>>,
    pub shared: Vec<PathBuf>,
    pub proxy: Option<PathBuf>,
    pub paths: Vec<PathBuf>,
    pub discover: Vec<Vendor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

impl Vendor {
    pub const ALL: [Vendor; 3] = [Vendor::Nvidia, Vendor::Amd, Vendor::Intel];

    pub fn name(self) -> &'static str {
        match self {
            Vendor::Nvidia => "nvidia",
            Vendor::Amd => "amd",
            Vendor::Intel => "intel",
        }
    }
}

/// What happens to sandboxes once the agent has been away for a while.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenStopped {
    /// They build, ungoverned.
    #[default]
    Open,
    /// New ones fail, and waiting ones go on waiting.
    Closed,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            features: Offer::default(),
            groups: vec!["test".to_owned()],
            devices: BTreeMap::new(),
            rules: Vec::new(),
            allowances: Allowances::default(),
            memory_reserve: None,
            acquire_group: "buildgovernor".to_owned(),
            acquire_users: Vec::new(),
            build_control_listen: None,
            metrics_listen: None,
            health: Health::default(),
            nix_build_hook: false,
            daemon_users: Vec::new(),
            cgroup: None,
            when_stopped: WhenStopped::default(),
            history: None,
            observe_only: false,
            restart_builds: true,
            count_vms: false,
            build_directory: None,
            max_tasks: None,
            max_requests: 10_000,
            tools: USUAL_TOOLS.map(str::to_owned).into(),
        }
    }
}

impl Config {
    /// The file's offer, with `cpu` and `mem` taken from the host where the file is silent.
    pub fn offer(&self, cores: u64, memory_bytes: u64) -> Offer {
        let mut offer = self.features.clone();
        if !offer.names(CPU) {
            offer.set(CPU, Some(cores.max(1)));
        }
        if !offer.names(MEM) {
            let usual_reserve = (memory_bytes / 10).clamp(256 * MIB, 4 * GIB).min(memory_bytes / 2);
            let left = memory_bytes.saturating_sub(self.memory_reserve.unwrap_or(usual_reserve));
            let step = if left >= 16 * GIB { GIB } else { 64 * MIB };
            offer.set(MEM, Some((left - left % step).max(64 * MIB)));
        }
        offer
    }

    /// Resource by resource: the first matching rule that states it, else the declaration.
    pub fn apply_rules(&self, name: &str, role: Role, declared: &Needs) -> Needs {
        let mut needs = Needs::default();
        for rule in self.rules.iter().filter(|rule| rule.matches(name, declared)) {
            needs.fill_from(&rule.needs_for(name, role));
        }
        needs.fill_from(declared);
        needs
    }

    /// The pattern and the needs of each rule that goes by a build's name alone, in their order.
    pub fn rules_by_name(&self) -> Vec<(String, Vec<String>)> {
        let pattern = |rule: &Rule| rule.name.as_ref().map_or("*".to_owned(), |it| it.to_string());
        let by_name = self.rules.iter().filter(|rule| rule.feature.is_none());
        by_name.map(|rule| (pattern(rule), rule.needs.words())).collect()
    }

    /// That of the first matching rule that states one.
    pub fn priority(&self, name: &str, declared: &Needs) -> i32 {
        let mut matching = self.rules.iter().filter(|rule| rule.matches(name, declared));
        matching.find_map(|rule| rule.priority).unwrap_or(0)
    }

    /// The first matching rule that says so decides, and otherwise the key.
    pub fn may_restart(&self, name: &str, declared: &Needs) -> bool {
        let mut stating = self.rules.iter().filter(|rule| rule.restart.is_some());
        let rule = stating.find(|rule| rule.matches(name, declared));
        rule.and_then(|rule| rule.restart).unwrap_or(self.restart_builds)
    }

    /// One sentence for each rule whose builds `offer` would always refuse.
    pub fn hopeless_rules(&self, offer: &Offer) -> Vec<String> {
        let describe = |rule: &Rule| {
            let (misfit, place) = (offer.check(&rule.needs).err()?, rule.place());
            Some(format!("a build that matches the rule on {place} can never run: {misfit}"))
        };
        self.rules.iter().filter_map(describe).collect()
    }
}
