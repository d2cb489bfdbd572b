//! Counting each build's VMs.

use std::collections::BTreeMap;

use tracing::warn;

use super::{Sampler, Task};
use crate::cgroup::Cgroup;
use crate::host::vms::{self, Event};

#[derive(Default)]
pub(super) struct Vms {
    /// By the thread that made them.
    counts: BTreeMap<u32, u64>,
    /// Those from before this agent, by the process that has them open.
    found: BTreeMap<u32, u64>,
    pub most: u64,
}

impl Vms {
    /// For a build that may have run under the last agent.
    pub fn found_in(cgroup: &Cgroup) -> Self {
        let counts = cgroup.members().into_iter().map(|pid| (pid, vms::count_open(pid)));
        let found: BTreeMap<u32, u64> = counts.filter(|(_, count)| *count > 0).collect();
        Self { most: found.values().sum(), found, ..Self::default() }
    }

    pub fn now(&self) -> u64 {
        self.counts.values().chain(self.found.values()).sum()
    }

    fn forget_one_of(&mut self, thread: u32) {
        if let Some(count) = self.counts.get_mut(&thread).or(self.found.get_mut(&thread)) {
            *count -= 1;
        }
        // The maker of one that was found need not be its process's main thread.
        self.found.iter_mut().for_each(|(pid, count)| *count = vms::count_open(*pid).min(*count));
        for counts in [&mut self.counts, &mut self.found] {
            counts.retain(|_, count| *count > 0);
        }
    }
}

impl Sampler {
    pub(super) fn watch_vms(&mut self) {
        if self.vm_watch.is_empty() {
            let own = self.threads.clone();
            self.vm_watch.spawn(async move {
                if let Err(error) = vms::listen(|event| own.to_sampler(Task::Vm(event))).await {
                    warn!("VMs are not counted: the kernel does not tell us of them ({error})");
                }
            });
        }
    }

    pub(super) fn count_vm(&mut self, event: Event) {
        match event {
            Event::Made(thread) => {
                let build = self.tree.build_of(thread).and_then(|id| self.running.get_mut(&id));
                let Some(vms) = build.map(|build| &mut build.meter.vms) else { return };
                *vms.counts.entry(thread).or_default() += 1;
                vms.most = vms.most.max(vms.now());
            }
            Event::Destroyed(thread) => {
                self.running.values_mut().for_each(|build| build.meter.vms.forget_one_of(thread));
            }
        }
    }
}
