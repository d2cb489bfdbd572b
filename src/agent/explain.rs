//! Putting waits and kills into words, and those into the build's log.

use std::time::Duration;

use super::Agent;
use crate::cgroup::{Cgroup, OutOfMemory};
use crate::feature::{MEM, spell_amount, spell_rounded};
use crate::host;
use crate::scheduler::{Id, Obstacle, Shortage, Wait};
use crate::text::{join, ordinal, whole_seconds};

/// Well inside any `max-silent-time` that is in real use.
const REMINDER: Duration = Duration::from_secs(10);
const LINES_KEPT: usize = 8;
const HOLDERS_NAMED: usize = 3;

impl Agent {
    pub(super) fn say(&mut self, id: Id, line: String) {
        self.say_with(id, line, "");
    }

    pub(super) fn say_once(&mut self, id: Id, line: String) {
        if self.builds.get(&id).is_some_and(|build| !build.said.contains(&line)) {
            self.say(id, line);
        }
    }

    /// `postscript` goes to a sandbox's log alone, and does not make an old line new.
    fn say_with(&mut self, id: Id, line: String, postscript: &str) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        build.log.as_ref().inspect(|log| log.say(&format!("{line}{postscript}")));
        if build.said.back() != Some(&line) {
            build.said.push_back(line.clone());
            build.said.drain(..build.said.len().saturating_sub(LINES_KEPT));
            self.announce_notice(id, line);
        }
    }

    pub(super) fn explain_wait(&mut self, id: Id) {
        let (Some(reason), Some(build)) = (self.reason_for_waiting(id), self.builds.get_mut(&id))
        else {
            return;
        };
        let now = host::now();
        let since = build
            .waiting
            .map_or(if build.is_granted() { now } else { build.record.arrived }, |(since, _)| {
                since
            });
        let is_reminder = build.waiting.replace((since, now)).is_some();
        let postscript = if is_reminder {
            format!("; {} so far", whole_seconds(now.saturating_sub(since)))
        } else {
            String::new()
        };
        self.say_with(id, reason, &postscript);
    }

    pub(super) fn explain_end_of_wait(&mut self, id: Id, what: &str) {
        if let Some((since, _)) = self.builds.get_mut(&id).and_then(|build| build.waiting.take()) {
            self.say(
                id,
                format!("{what} after {}", whole_seconds(host::now().saturating_sub(since))),
            );
            self.explain_wait(id);
        }
    }

    pub(super) fn remind_waiters(&mut self) {
        let now = host::now();
        let due = self
            .builds
            .values()
            .filter(|build| build.waiting.is_some_and(|(_, reminded)| now >= reminded + REMINDER));
        due.map(|build| build.record.id)
            .collect::<Vec<Id>>()
            .into_iter()
            .for_each(|id| self.explain_wait(id));
    }

    pub(super) fn reason_for_waiting(&self, id: Id) -> Option<String> {
        if let Some(uid) = self.builds.get(&id)?.record.paused_by {
            return Some(format!("paused by user {uid}; `buildgovernor resume {id}` continues it"));
        }
        match self.scheduler.waits_for_groups(id).next() {
            Some((group, wait)) => Some(self.describe_wait(&wait, Some(group))),
            None => Some(self.describe_wait(&self.scheduler.wait_for_admission(id)?, None)),
        }
    }

    pub(super) fn describe_wait(&self, wait: &Wait, group: Option<&str>) -> String {
        let prefix = group.map_or(String::new(), |group| format!("{group}."));
        let word = |name: &str| {
            let about = if wait.estimated.iter().any(|estimated| estimated == name) {
                "an estimated "
            } else {
                ""
            };
            format!("{about}{prefix}{name}:{}", spell_amount(name, wait.wanted.get(name)))
        };
        let everything = join(wait.wanted.iter().map(|(name, _)| word(name)), ",");
        let obstacle = match &wait.obstacle {
            Obstacle::Short(shortages) => join(
                shortages.iter().map(|short| {
                    format!("{} ({})", word(&short.name), self.describe_shortage(short))
                }),
                " and ",
            ),
            Obstacle::Behind(older) => {
                format!("{everything} (kept for {}, which has waited longer)", self.name_of(*older))
            }
            Obstacle::Drained => "`buildgovernor undrain` (the host is drained)".to_owned(),
            Obstacle::Unsafe => format!("{everything} (kept for the groups of running builds)"),
        };
        format!("waiting for {obstacle}; {} in line", ordinal(wait.place))
    }

    fn describe_shortage(&self, Shortage { name, free, capacity, holders }: &Shortage) -> String {
        let mut text =
            format!("{} of {} free", spell_rounded(name, *free), spell_rounded(name, *capacity));
        let out_of_service =
            self.scheduler.offered().offer.amount(name).unwrap_or(0).saturating_sub(*capacity);
        if out_of_service > 0 {
            let cause = if self.scheduler.offered().units.contains_key(name) {
                "drained or missing"
            } else {
                "held back by `buildgovernor set`"
            };
            text += &format!(", {} {cause}", spell_rounded(name, out_of_service));
        }
        let named = holders.iter().take(HOLDERS_NAMED).map(|(id, amount)| {
            format!("{} holds {}", self.name_of(*id), spell_rounded(name, *amount))
        });
        let others = (holders.len() > HOLDERS_NAMED)
            .then(|| format!("and {} more", holders.len() - HOLDERS_NAMED));
        if !holders.is_empty() {
            text += &format!("; {}", join(named.chain(others), ", "));
        }
        text
    }

    fn name_of(&self, id: Id) -> &str {
        self.builds.get(&id).map_or("a build", |build| &build.record.name)
    }

    pub(super) fn explain_out_of_memory(
        &mut self,
        id: Id,
        cgroup: &Cgroup,
        cause: OutOfMemory,
    ) -> String {
        let victim = cgroup
            .memory_name()
            .and_then(|name| self.kernel_log.victim_in(name))
            .unwrap_or("a process")
            .to_owned();
        let circumstances = match (self.scheduler.grant(id).and_then(|grant| grant.cap(MEM)), cause)
        {
            (Some(cap), OutOfMemory::AtOwnLimit) => format!(
                "at the declared mem:{}; raise it, or add a [[rule]]",
                spell_amount(MEM, cap)
            ),
            (Some(cap), OutOfMemory::Above) => {
                format!(
                    "within its declared mem:{}, because the host itself ran out; offer less mem in `features`",
                    spell_amount(MEM, cap)
                )
            }
            (None, _) => {
                let pool = self.pool_memory().map_or("the host's memory".to_owned(), |bytes| {
                    format!("their pool of mem:{}", spell_rounded(MEM, bytes))
                });
                format!(
                    "when the builds that declare no mem had used up {pool}; declare mem, or add a [[rule]]"
                )
            }
        };
        format!("out of memory: {victim} was killed {circumstances}")
    }
}
