//! Putting waits and kills into words, and those into the build's log.

use std::time::Duration;

use governor::feature::{DISK, MEM, spell_amount, spell_rounded};
use governor::scheduler::{Hold, Id, Obstacle, Restraint, Shortage, Wait};
use governor::text::{join, ordinal, roughly, whole_seconds};

use super::Agent;
use crate::cgroup::OutOfMemory;
use crate::host;

/// Well inside any `max-silent-time` that is in real use.
pub(super) const REMINDER: Duration = Duration::from_secs(10);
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
        let build = self.builds.get(&id)?;
        if let Some(uid) = build.record.paused_by {
            return Some(format!("paused by user {uid}; `buildgovernor resume {id}` continues it"));
        }
        let reader = build.record.requester();
        if let Some((hold, _)) = build.relief.hold {
            return Some(self.describe_hold(hold, build.meter.sample.peak_bytes, reader));
        }
        match self.scheduler.waits_for_groups(id).next() {
            Some((group, wait)) => Some(self.describe_wait(&wait, Some(group), reader)),
            None => Some(self.describe_wait(&self.scheduler.wait_for_admission(id)?, None, reader)),
        }
    }

    /// For the log of the user `reader`, or else of anyone.
    pub(super) fn describe_wait(
        &self,
        wait: &Wait,
        group: Option<&str>,
        reader: Option<u32>,
    ) -> String {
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
                    format!("{} ({})", word(&short.name), self.describe_shortage(short, reader))
                }),
                " and ",
            ),
            Obstacle::Behind(older) => {
                format!(
                    "{everything} (kept for {}, which has waited longer)",
                    self.name_of(*older, reader)
                )
            }
            Obstacle::Drained => "`buildgovernor undrain` (the host is drained)".to_owned(),
            Obstacle::SharedLimit(name) => {
                format!("{everything} (its daemon's other builds fill the limit of {name})")
            }
            Obstacle::Unsafe => format!("{everything} (kept for the groups of running builds)"),
            Obstacle::Restrained(Restraint::Cores { foreign: 0 }) => {
                "a core (each has a build)".to_owned()
            }
            Obstacle::Restrained(Restraint::Cores { foreign }) => {
                format!("a core (other programs use {foreign}, and builds the rest)")
            }
            Obstacle::Restrained(Restraint::Pressure) => {
                format!("{everything} (running builds are short of memory)")
            }
            Obstacle::Restrained(Restraint::ForeignMemory(room)) => {
                format!("{everything} (other programs leave only {})", spell_rounded(MEM, *room))
            }
            Obstacle::Restrained(Restraint::Unknowns) => {
                format!("{everything} (it has no history, and other such builds may still grow)")
            }
        };
        let expected =
            wait.expected.map(|time| format!(", {} to go", roughly(time))).unwrap_or_default();
        format!("waiting for {obstacle}; {} in line{expected}", ordinal(wait.place))
    }

    fn describe_hold(&self, hold: Hold, size: u64, reader: Option<u32>) -> String {
        let plan = self.scheduler.plan();
        let pool = spell_rounded(MEM, self.pool_memory().unwrap_or(plan.pool_bytes));
        let why = match hold {
            Hold::Behind(leader) => format!(
                "so that {} has room to finish in a pool of mem:{pool}",
                self.name_of(leader, reader)
            ),
            Hold::NoRoom if plan.is_squeezed => {
                "while other programs have the host's memory".to_owned()
            }
            Hold::NoRoom => format!("while other builds have the rest of a pool of mem:{pool}"),
        };
        format!(
            "waiting for mem (frozen at {}, {why}); a declared mem is never frozen",
            spell_rounded(MEM, size)
        )
    }

    pub(super) fn explain_job_limit(&mut self, id: Id, jobs: u64) {
        let cores = self.scheduler.offered_cores().len();
        self.say(id, format!("it gets {jobs} of {cores} cores, since by its history more would not fit in memory; declare cpu to choose"));
    }

    fn describe_shortage(
        &self,
        Shortage { name, free, capacity, holders }: &Shortage,
        reader: Option<u32>,
    ) -> String {
        let mut text =
            format!("{} of {} free", spell_rounded(name, *free), spell_rounded(name, *capacity));
        let out_of_service =
            self.scheduler.offered().offer.amount(name).unwrap_or(0).saturating_sub(*capacity);
        if out_of_service > 0 {
            let cause = if self.scheduler.offered().units.contains_key(name) {
                "drained or missing"
            } else if name == DISK
                && self.scheduler.offered().ceilings.stated(DISK) != Some(*capacity)
            {
                "taken by files"
            } else {
                "held back by `buildgovernor set`"
            };
            text += &format!(", {} {cause}", spell_rounded(name, out_of_service));
        }
        let named = holders.iter().take(HOLDERS_NAMED).enumerate().map(|(index, (id, amount))| {
            let left = self.scheduler.grant(*id).and_then(|grant| grant.time_left(host::now()));
            let left = left
                .filter(|left| index == 0 && !left.is_zero())
                .map(|left| format!(", {} left", roughly(left)));
            format!(
                "{} holds {}{}",
                self.name_of(*id, reader),
                spell_rounded(name, *amount),
                left.unwrap_or_default()
            )
        });
        let others = (holders.len() > HOLDERS_NAMED)
            .then(|| format!("and {} more", holders.len() - HOLDERS_NAMED));
        if !holders.is_empty() {
            text += &format!("; {}", join(named.chain(others), ", "));
        }
        text
    }

    /// Logs are published, so one user's says nothing of what another builds.
    pub(super) fn name_of(&self, id: Id, reader: Option<u32>) -> String {
        let record = self.builds.get(&id).map(|build| &build.record);
        let own = record.filter(|record| reader.is_some() && record.requester() == reader);
        own.map_or_else(|| format!("build {id}"), |record| record.name.clone())
    }

    pub(super) fn explain_out_of_memory(
        &self,
        id: Id,
        cause: OutOfMemory,
        victim: &str,
        had: u64,
    ) -> String {
        let is_declared = self.scheduler.grant(id).is_some_and(|grant| grant.cap(MEM).is_some());
        let had = if is_declared { spell_amount(MEM, had) } else { spell_rounded(MEM, had) };
        let is_own_fault = is_declared && cause == OutOfMemory::AtOwnLimit;
        if let Some(limit) = self.daemon_limit_reached(id).filter(|_| !is_own_fault) {
            return format!("out of memory: {victim} was killed at {limit}; raise it there");
        }
        let circumstances = match (is_declared, cause, self.pool_memory()) {
            (true, OutOfMemory::AtOwnLimit, _) => {
                format!("at the declared mem:{had}; raise it, or add a [[rule]]")
            }
            (true, OutOfMemory::Above, _) => {
                format!(
                    "within its declared mem:{had}, because the host itself ran out; offer less mem in `features`"
                )
            }
            (false, _, Some(pool)) if !self.scheduler.plan().is_squeezed => format!(
                "at mem:{had}, when the builds that declare no mem had used up their pool of mem:{}; try again, or declare mem, or add a [[rule]]",
                spell_rounded(MEM, pool)
            ),
            (false, ..) => format!(
                "at mem:{had}, because the host itself ran out; stop other programs, or declare mem"
            ),
        };
        format!("out of memory: {victim} was killed {circumstances}")
    }
}
