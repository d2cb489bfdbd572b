//! Builds entering and leaving their groups, and the gate's other reports.

use std::collections::{BTreeMap, BTreeSet};

use governor::feature::{MEM, spell_amount};
use governor::scheduler::{Barred, Event, Id};
use governor::text::{join, label};

use super::Agent;
use super::build::Build;
use crate::cgroup::{Cgroup, DeviceNumber};
use crate::device::{GrantedNode, open_handles};
use crate::gate::{Entrance, Report};

/// A process that forks during a look could carry a handle past it, so its children get one too.
const LOOKS: usize = 4;

impl Agent {
    pub(super) fn hear(&mut self, report: Report) {
        match report {
            Report::Rang { ring, pid } => self.answer_doorbell(ring, pid),
            Report::Entering { id, group, visit } => self.knock(id, group, visit),
            Report::Left { id, group } => self.leave(id, group),
            Report::UnknownGroup { id, name } => {
                let name = label(&name);
                self.say(id, format!("there is no group `{name}` in this build's needs; ask for one, as in {name}.gpu:1, and list it in the host's `groups`"));
            }
            Report::ProxyFull { id, feature, limit } => {
                self.say(id, format!("waiting for a handle on {feature} (all of its {feature}:{limit} are open); close one, or ask for more"));
            }
            Report::ProxyHandles { id, feature, open } => {
                if let Some(build) = self.builds.get_mut(&id) {
                    build.proxy_handles.insert(feature, open);
                }
                self.return_left_groups();
            }
        }
    }

    pub(super) fn let_in(&mut self, id: Id, group: &str) {
        self.explain_end_of_wait(id, &format!("entered `{group}`"));
        self.follow_holding(id);
        self.tell_entrance(id, group, Entrance::Inside);
    }

    pub(super) fn bar(&mut self, id: Id, group: &str, why: Barred) {
        self.say(id, format!("cannot enter the group `{group}`: {why}"));
        self.tell_entrance(id, group, Entrance::Barred);
    }

    pub(super) fn return_left_groups(&mut self) {
        let running = self.scheduler.grants().filter_map(|(id, _)| self.builds.get(&id));
        let left: Vec<(Id, String)> = running
            .flat_map(|build| build.leaving.iter().map(|group| (build.record.id, group.clone())))
            .collect();
        for (id, group) in left {
            if self.still_used(id, &group).is_none() {
                self.return_group(id, group);
            }
        }
    }

    fn knock(&mut self, id: Id, group: String, visit: u64) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        build.visits.insert(group.clone(), visit);
        build.leaving.remove(&group);
        self.observe();
        self.feed(Event::Entering { id, group: group.clone() });
        if self.scheduler.waits_for_groups(id).any(|(waited_for, _)| waited_for == group) {
            self.explain_wait(id);
            self.tell_entrance(id, &group, Entrance::MustWait);
        }
    }

    /// The filter closes first, so that what is seen to be unused stays so.
    fn leave(&mut self, id: Id, group: String) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        if !self.scheduler.grant(id).is_some_and(|grant| grant.holding.groups.contains(&group)) {
            build.waiting = None;
            return self.feed(Event::Left { id, group });
        }
        build.leaving.insert(group.clone());
        self.enforce_or_kill(id);
        match self.still_used(id, &group) {
            Some(what) => self
                .say(id, format!("left the group `{group}`, which is not returned while {what}")),
            None => self.return_group(id, group),
        }
    }

    fn return_group(&mut self, id: Id, group: String) {
        self.feed(Event::Left { id, group: group.clone() });
        if let Some(build) = self.builds.get_mut(&id) {
            build.leaving.remove(&group);
        }
        self.follow_holding(id);
    }

    pub(super) fn follow_holding(&mut self, id: Id) {
        let (Some(build), Some(grant)) = (self.builds.get_mut(&id), self.scheduler.grant(id))
        else {
            return;
        };
        build.record.holding = Some(grant.holding.clone());
        self.save(id);
        self.enforce_or_kill(id);
        self.subscribers.touch(id);
    }

    fn tell_entrance(&mut self, id: Id, group: &str, entrance: Entrance) {
        if let Some(visit) = self.builds.get(&id).and_then(|build| build.visits.get(group)) {
            self.site.gate.tell_entrance(id, group, *visit, entrance);
        }
    }

    /// What the build uses that it holds only through `group`. If nothing, its memory limit is
    /// lowered already.
    fn still_used(&self, id: Id, group: &str) -> Option<String> {
        let (build, grant) = (self.builds.get(&id)?, self.scheduler.grant(id)?);
        let cgroup = build.cgroup(&self.site.tree)?;
        let (with, without) = (
            self.access(grant, &BTreeSet::new()),
            self.access(grant, &BTreeSet::from([group.to_owned()])),
        );
        let lost: Vec<&GrantedNode> =
            with.nodes.iter().filter(|node| !without.nodes.contains(node)).collect();
        let Some(handles) =
            (if lost.is_empty() { Some(BTreeMap::new()) } else { handles_in(&cgroup) })
        else {
            return Some("it has too many threads and open files to look through".to_owned());
        };
        let is_open = |node: &&GrantedNode| match node.handles {
            None => handles.contains_key(&node.number),
            Some(_) => {
                let kept = without
                    .nodes
                    .iter()
                    .find(|kept| kept.path == node.path)
                    .and_then(|kept| kept.handles);
                build.proxy_handles.get(&node.feature).is_some_and(|open| *open > kept.unwrap_or(0))
            }
        };
        let open: Vec<_> =
            lost.into_iter().filter(is_open).map(|node| node.path.display()).collect();
        if !open.is_empty() {
            return Some(format!("a process has {} open", join(open, " and ")));
        }
        let cap_outside =
            grant.cap(MEM)?.saturating_sub(grant.request.needs.groups.get(group)?.amount(MEM)?);
        (!cgroup.try_lowering_memory(cap_outside))
            .then(|| format!("it uses more than mem:{}", spell_amount(MEM, cap_outside)))
    }

    /// By feature, for the devices that it holds.
    pub(super) fn handles_of(&self, build: &Build) -> BTreeMap<String, u32> {
        let (Some(grant), Some(cgroup)) =
            (self.scheduler.grant(build.record.id), build.cgroup(&self.site.tree))
        else {
            return BTreeMap::new();
        };
        let nodes = self.access(grant, &BTreeSet::new()).nodes;
        let seen = (!nodes.is_empty()).then(|| handles_in(&cgroup)).flatten().unwrap_or_default();
        let mut handles: BTreeMap<String, u32> = BTreeMap::new();
        for node in nodes {
            let proxied =
                node.handles.and(build.proxy_handles.get(&node.feature)).map(|open| *open as u32);
            *handles.entry(node.feature).or_default() +=
                proxied.or(seen.get(&node.number).copied()).unwrap_or(0);
        }
        handles
    }
}

fn handles_in(cgroup: &Cgroup) -> Option<BTreeMap<DeviceNumber, u32>> {
    let mut looked_at: BTreeSet<u32> = BTreeSet::new();
    let mut handles: BTreeMap<DeviceNumber, u32> = BTreeMap::new();
    for _ in 0..LOOKS {
        let fresh: Vec<u32> =
            cgroup.members().into_iter().filter(|pid| looked_at.insert(*pid)).collect();
        if fresh.is_empty() {
            break;
        }
        open_handles(&fresh)?
            .into_iter()
            .for_each(|(number, count)| *handles.entry(number).or_default() += count);
    }
    Some(handles)
}
