//! What the governor knows of the machine, and the offer that follows from it.

use std::path::PathBuf;

use crate::config::Config;
use crate::device::Inventory;
use crate::feature::{DISK, GIB, Needs, Offer};
use crate::history::Role;
use crate::scheduler::Topology;

const LEAST_JOB_SLOTS: u64 = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub config: Config,
    pub resources: Resources,
    pub inventory: Inventory,
    /// Where builds work, and that file system's mount point and size. Absent unless `disk` is offered.
    pub build_directory: Option<PathBuf>,
    pub build_disk: Option<String>,
    pub disk_bytes: u64,
    /// Why `nix_build_hook` cannot be obeyed.
    pub hook_obstacle: Option<String>,
    /// Each grant's directory is in this one, under its id.
    pub grants_directory: PathBuf,
    pub has_cgroups: bool,
}

/// What the host has, or the cgroup around the agent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resources {
    /// In the order of `topology`.
    pub cores: Vec<u32>,
    pub topology: Topology,
    pub cpu: u64,
    pub memory_bytes: u64,
    pub tasks: u64,
}

/// A build keeps its daemon's job slot while it waits, so there must be more slots than cores.
pub fn job_slots(cores: u64) -> u64 {
    cores.saturating_mul(2).max(LEAST_JOB_SLOTS)
}

/// Among the warnings of what is not enforced, this one is the operator's own choice.
pub const ONLY_OBSERVING: &str = "builds are recorded, and nothing is limited: `observe_only` is set; `buildgovernor history` has the verdict";

impl Host {
    /// The totals, with the units that are out of service.
    pub fn offer(&self) -> Offer {
        let mut offer = self.config.offer(self.resources.cpu, self.resources.memory_bytes);
        if offer.names(DISK) && offer.amount(DISK).is_none() {
            let size = self.disk_bytes;
            offer.set(DISK, Some(if size > GIB { size - size % GIB } else { size }));
        }
        for (name, device) in &self.inventory.devices {
            device.units.as_ref().inspect(|units| offer.set(name, Some(units.len() as u64)));
        }
        offer
    }

    pub(crate) fn needs_of_derivation(&self, name: &str, role: Role, declared: &Needs) -> Needs {
        self.inventory.with_cards(self.config.apply_rules(name, role.or_by_name(name), declared))
    }

    /// So that a fork bomb leaves some processes and threads to other builds.
    pub(crate) fn tasks_for_one_build(&self) -> u64 {
        self.config.max_tasks.unwrap_or(self.resources.tasks / 2)
    }

    /// So that all builds together leave some processes and threads to the host.
    pub fn tasks_for_all_builds(&self) -> Option<u64> {
        let most = (self.resources.tasks / 4 * 3).max(self.tasks_for_one_build());
        (!self.config.observe_only).then_some(most)
    }
}
