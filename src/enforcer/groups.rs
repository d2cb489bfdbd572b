//! Finding out whether a build still uses something of a group that it has left.

use std::collections::BTreeMap;

use governor::device::{DeviceNumber, GrantedNode};
use governor::feature::{MEM, spell_amount};
use governor::text::join;
use governor::{Confinement, Goal, Id, Input, LeftGroup, News};
use tokio::sync::oneshot;

use super::{Build, Enforcer};
use crate::cgroup::Cgroup;
use crate::device::open_handles;
use crate::host::in_rounds;

/// A process that forks during a look could carry a handle past it, so its children get one too.
const LOOKS: usize = 4;

impl Build {
    /// The device filter has closed by now, so what is seen to be unused stays so.
    pub(super) fn check_left_groups(&mut self, cgroup: &Cgroup, wanted: &Confinement) {
        let mut earlier = std::mem::take(&mut self.done.left_groups);
        for left in &wanted.left_groups {
            let (group, visit) = (left.name.clone(), left.visit);
            let before = earlier.remove(&(group.clone(), visit));
            let in_use = (before != Some(true)).then(|| self.still_used(cgroup, left)).flatten();
            self.done.left_groups.insert((group.clone(), visit), in_use.is_none());
            match in_use {
                Some(what) if before.is_none() => self.report_notice(format!(
                    "left the group `{group}`, which is not returned while {what}"
                )),
                None if before != Some(true) => self
                    .threads
                    .tell_after_sample(Input::Build(self.id(), News::GroupUnused(group, visit))),
                _ => {}
            }
        }
    }

    /// Whether its memory limit may have been lowered for a group that it has since entered again,
    /// or that has been returned.
    pub(super) fn has_stale_cap(&self, wanted: &Confinement) -> bool {
        let is_last = |(group, visit): &(String, u64)| {
            wanted.left_groups.iter().any(|it| (&it.name, it.visit) == (group, *visit))
        };
        self.done.left_groups.iter().any(|(left, is_unused)| *is_unused && !is_last(left))
    }

    /// Describes what the build still uses of the group. If that is nothing, this has also lowered
    /// its memory limit.
    fn still_used(&self, cgroup: &Cgroup, left: &LeftGroup) -> Option<String> {
        let Some(handles) = handles_in(cgroup, &left.nodes) else {
            return Some("it has too many threads and open files to look through".to_owned());
        };
        let is_open = |node: &&GrantedNode| match node.handles {
            None => handles.contains_key(&node.number),
            Some(kept) => self.shown.proxy_handles.get(&node.feature) > Some(&kept),
        };
        let open = join(left.nodes.iter().filter(is_open).map(|it| it.path.display()), " and ");
        if !open.is_empty() {
            return Some(format!("a process has {open} open"));
        }
        let cap = left.memory_bytes.filter(|cap| !cgroup.try_lowering_memory(*cap))?;
        Some(format!("it uses more than mem:{}", spell_amount(MEM, cap)))
    }
}

impl Enforcer {
    /// Anyone may ask, so the looking is done on another thread.
    pub(super) fn count_handles(&self, id: Id, reply: oneshot::Sender<BTreeMap<String, u32>>) {
        let Some(build @ Build { goal: Goal::Run(wanted), .. }) = self.builds.get(&id) else {
            return;
        };
        let (own, left) =
            (&wanted.access.nodes, wanted.left_groups.iter().flat_map(|it| &it.nodes));
        let lost = left.filter(|node| own.iter().all(|it| it.path != node.path));
        let nodes: Vec<GrantedNode> = own.iter().chain(lost).cloned().collect();
        let (cgroup, proxied) = (build.cgroup(&self.site), build.shown.proxy_handles.clone());
        tokio::task::spawn_blocking(move || {
            let seen = handles_in(&cgroup, &nodes).unwrap_or_default();
            let mut handles: BTreeMap<String, u32> = BTreeMap::new();
            for node in nodes {
                let open = node.handles.and(proxied.get(&node.feature)).map(|open| *open as u32);
                *handles.entry(node.feature).or_default() +=
                    open.or(seen.get(&node.number).copied()).unwrap_or(0);
            }
            reply.send(handles)
        });
    }
}

/// Counts the open handles on each device. Returns `None` if there is too much to look at.
fn handles_in(cgroup: &Cgroup, wanted: &[GrantedNode]) -> Option<BTreeMap<DeviceNumber, u32>> {
    let mut handles: BTreeMap<DeviceNumber, u32> = BTreeMap::new();
    for fresh in in_rounds(if wanted.is_empty() { 0 } else { LOOKS }, || cgroup.members()) {
        for (number, count) in open_handles(&fresh)? {
            *handles.entry(number).or_default() += count;
        }
    }
    Some(handles)
}
