//! Putting waits and kills into words.

use std::fmt;
use std::time::Duration;

use crate::feature::{DISK, MEM, is_mount_point, spell_amount, spell_rounded};
use crate::history::had_all;
use crate::scheduler::{FreezeCause, Job, Obstacle, Restraint, Shortage, Wait};
use crate::text::{join, label, ordinal, roughly, size, whole_seconds};
use crate::{Admitted, Governor, Id, MemoryKill, Restarting, Retry};

const HOLDERS_NAMED: usize = 3;

/// The user whose log it is, or else anyone.
type Reader = Option<u32>;

impl Governor {
    pub(super) fn reason_for_waiting(&self, id: Id) -> Option<String> {
        let build = self.builds.get(&id)?;
        let reader = build.requester();
        let Some(run) = build.stage.run() else {
            return Some(self.describe_wait(&self.scheduler.wait_for_admission(id)?, None, reader));
        };
        if let Some(uid) = run.terms.paused_by {
            Some(format!("paused by user {uid}; `buildgovernor resume {id}` continues it"))
        } else if let Some(restarting) = &run.restarting {
            Some(self.describe_restart(restarting))
        } else if let Some((cause, _)) = run.relief.frozen {
            let freeze = self.describe_freeze(cause, run.reading.peak_bytes, reader);
            Some(freeze + &self.why_not_restarted(id))
        } else if let Some(disk) = &run.awaited_disk {
            let why = format!("frozen while other builds have the rest of {}", label(disk));
            Some(format!("waiting for disk ({why}){}", self.why_not_restarted(id)))
        } else {
            let (group, wait) = self.scheduler.waits_for_groups(id).next()?;
            Some(self.describe_wait(&wait, Some(group), reader))
        }
    }

    pub(crate) fn describe_wait(&self, wait: &Wait, group: Option<&str>, reader: Reader) -> String {
        let prefix = group.map_or(String::new(), |group| format!("{group}."));
        let word = |name: &str| {
            let is_estimated = wait.estimated.iter().any(|estimated| estimated == name);
            let about = if is_estimated { "an estimated " } else { "" };
            let feature = if is_mount_point(name) { DISK } else { name };
            format!("{about}{prefix}{feature}:{}", spell_amount(name, wait.wanted.get(name)))
        };
        let features = wait.wanted.clone().of_features();
        let everything = join(features.iter().map(|(name, _)| word(name)), ",");
        let all_of_it = |why: &str| format!("{everything} ({why})");
        let short_of =
            |it: &Shortage| format!("{} ({})", word(&it.name), self.describe_shortage(it, reader));
        let obstacle = match &wait.obstacle {
            Obstacle::Short(shortages) => join(shortages.iter().map(short_of), " and "),
            Obstacle::Behind(older) => all_of_it(&format!(
                "kept for {}, which has waited longer",
                self.name_of(*older, reader)
            )),
            Obstacle::Drained => "`buildgovernor undrain` (the host is drained)".to_owned(),
            Obstacle::Paused => self.describe_pause(),
            Obstacle::SharedLimit(name) => {
                all_of_it(&format!("its daemon's other builds fill the limit of {name}"))
            }
            Obstacle::Unsafe => all_of_it("kept for the groups of running builds"),
            Obstacle::Restrained(restraint) => match restraint {
                Restraint::Cores { foreign: 0 } => "a core (each has a build)".to_owned(),
                Restraint::Cores { foreign } => {
                    format!("a core (other programs use {foreign}, and builds the rest)")
                }
                Restraint::Pressure => all_of_it("running builds are short of memory"),
                Restraint::ForeignMemory(room) => {
                    all_of_it(&format!("other programs leave only {}", memory(*room)))
                }
                Restraint::Unknowns => {
                    all_of_it("it has no history, and other such builds may still grow")
                }
            },
        };
        let expected =
            wait.expected.map(|time| format!(", {} to go", roughly(time))).unwrap_or_default();
        format!("waiting for {obstacle}; {} in line{expected}", ordinal(wait.place))
    }

    fn describe_freeze(&self, cause: FreezeCause, size: u64, reader: Reader) -> String {
        let (plan, size) = (self.scheduler.plan(), memory(size));
        let pool =
            format!("a pool of mem:{}", memory(self.pool_memory().unwrap_or(plan.pool_bytes)));
        let why = match cause {
            FreezeCause::Behind(leader) => {
                format!("so that {} has room to finish in {pool}", self.name_of(leader, reader))
            }
            _ if plan.is_squeezed => "while other programs have the host's memory".to_owned(),
            FreezeCause::NoRoom => format!("while other builds have the rest of {pool}"),
        };
        format!("waiting for mem (frozen at {size}, {why}); a declared mem is never frozen")
    }

    fn describe_restart(&self, restarting: &Restarting) -> String {
        if let Some(disk) = &restarting.full_disk {
            let had = spell_rounded(DISK, restarting.next.reached_bytes);
            return format!("restarting at disk:{had}, since {} is about to fill", label(disk));
        }
        let pool = memory(self.pool_memory().unwrap_or(self.scheduler.plan().pool_bytes));
        let why = match restarting.is_too_wide {
            true => format!("it needs more than mem:{pool} with this many cores"),
            false if self.scheduler.plan().is_squeezed => "the host is short of memory".to_owned(),
            false => {
                format!("the builds that declare no mem have used up their pool of mem:{pool}")
            }
        };
        format!("restarting at mem:{}, since {why}", memory(restarting.next.reached_bytes))
    }

    /// Empty for a command, which nobody expects to be.
    fn why_not_restarted(&self, id: Id) -> String {
        let sandbox = self.admitted(id).filter(|it| it.build.origin.source.is_sandbox());
        let obstacle = sandbox.and_then(|it| self.obstacle_to_restart(it));
        obstacle.map(|it| format!("; it cannot be restarted, because {it}")).unwrap_or_default()
    }

    fn describe_shortage(&self, shortage: &Shortage, reader: Reader) -> String {
        let Shortage { name, free, capacity, holders } = shortage;
        let (offered, spell) = (self.scheduler.offered(), |amount| spell_rounded(name, amount));
        let mut text = format!("{} of {} free", spell(*free), spell(*capacity));
        let disk = self.disks.keys().find(|it| self.name_in_ledger(it) == name);
        text.extend(disk.map(|mount_point| format!(" on {}", label(mount_point))));
        let out_of_service = offered.offer.amount(name).unwrap_or(0).saturating_sub(*capacity);
        let cause = match name.as_str() {
            _ if offered.units.contains_key(name) => "drained or missing",
            DISK if offered.ceilings.stated(DISK) != Some(*capacity) => "taken by files",
            _ => "held back by `buildgovernor set`",
        };
        text.extend((out_of_service > 0).then(|| format!(", {} {cause}", spell(out_of_service))));
        let named = holders.iter().take(HOLDERS_NAMED).enumerate().map(|(index, (id, amount))| {
            let left = self.scheduler.grant(*id).and_then(|grant| grant.time_left(self.now.awake));
            let left = left.filter(|left| index == 0 && !left.is_zero());
            let left = left.map(|left| format!(", {} left", roughly(left))).unwrap_or_default();
            format!("{} holds {}{left}", self.name_of(*id, reader), spell(*amount))
        });
        let unnamed = holders.len().saturating_sub(HOLDERS_NAMED);
        let others = (unnamed > 0).then(|| format!("and {unnamed} more"));
        text.extend(
            (!holders.is_empty()).then(|| format!("; {}", join(named.chain(others), ", "))),
        );
        text
    }

    /// Why all of a build's jobs wait, if they have for this long.
    pub(super) fn describe_stall(&self, id: Id, least: Duration) -> Option<String> {
        self.stalled.get(&id).filter(|since| self.now.awake >= **since + least)?;
        let held = || self.jobs.of(id).filter(|job| !job.runs());
        let short = held().filter(|job| job.passed_over.is_some() || job.was_started);
        let what = short.max_by_key(|job| job.expected_peak()).map_or("a core".to_owned(), |job| {
            format!("about {} of memory for {}", size(job.expected_peak()), job.birth.call)
        });
        Some(format!("waiting for {what} (jobs held: {})", held().count()))
    }

    /// Nothing for a build that has none now.
    pub(super) fn describe_jobs(&self, id: Id) -> Option<String> {
        let (running, held): (Vec<&Job>, Vec<&Job>) = self.jobs.of(id).partition(|job| job.runs());
        let list = |what: &str, jobs: Vec<&Job>| {
            let named = jobs
                .iter()
                .take(HOLDERS_NAMED)
                .map(|it| format!("{}, {}", it.birth.call, size(it.reading.bytes)));
            let more = (jobs.len() > HOLDERS_NAMED).then(|| "...".to_owned());
            (!jobs.is_empty())
                .then(|| format!("{} {what} ({})", jobs.len(), join(named.chain(more), "; ")))
        };
        let lists =
            join([list("running", running), list("held", held)].into_iter().flatten(), " and ");
        (!lists.is_empty()).then(|| format!("jobs: {lists}"))
    }

    /// Logs are published, so one user's says nothing of what another builds.
    pub(crate) fn name_of(&self, id: Id, reader: Reader) -> String {
        let own = self.builds.get(&id).filter(|it| reader.is_some() && it.requester() == reader);
        own.map_or_else(|| format!("build {id}"), |build| build.origin.name.clone())
    }

    pub(crate) fn explain_disk_cap(&self, admitted: Admitted<'_>) -> String {
        let disks = admitted.build.origin.workplace.iter().flat_map(|it| &it.disks);
        let fullest = disks.max_by_key(|disk| admitted.bytes_on(disk)).map_or("", String::as_str);
        let had = spell_rounded(DISK, admitted.run.reading.disk_bytes.iter().sum());
        let cap = spell_amount(DISK, admitted.disk_cap().unwrap_or(0));
        format!(
            "out of disk: it has written disk:{had}, most of it to {}, past the declared disk:{cap}; raise it, or add a [[rule]]",
            label(fullest)
        )
    }

    pub(crate) fn explain_full_disk(&self, mount_point: &str) -> String {
        let name = label(mount_point);
        format!("out of disk: {name} is full; free some of it, or have the daemon build elsewhere")
    }

    pub(crate) fn explain_out_of_memory(&self, id: Id, kill: &MemoryKill) -> String {
        let grant = self.scheduler.grant(id);
        let cap = grant.and_then(|grant| grant.cap(MEM)).map(|cap| spell_amount(MEM, cap));
        let pool = self.pool_memory().filter(|_| !self.scheduler.plan().is_squeezed).map(memory);
        let had = memory(kill.peak_bytes);
        let circumstances = match (cap, &kill.daemon_limit, pool) {
            _ if grant.is_none() => {
                "before it was admitted, because the host itself ran out".into()
            }
            (Some(cap), ..) if kill.was_at_own_limit => {
                format!("at the declared mem:{cap}; raise it, or add a [[rule]]")
            }
            (_, Some((name, limit)), _) => {
                format!("at the limit of mem:{} on {name}; raise it there", memory(*limit))
            }
            (Some(cap), ..) => format!(
                "within its declared mem:{cap}, because the host itself ran out; offer less mem in `features`"
            ),
            (None, None, Some(_)) if had_all(kill.peak_bytes, self.offered_memory()) => format!(
                "at mem:{had}, and this host offers mem:{}, which is too little for it; add memory or swap, offer more in `features`, or build it elsewhere",
                memory(self.offered_memory())
            ),
            (None, None, Some(pool)) => format!(
                "at mem:{had}, when the builds that declare no mem had used up their pool of mem:{pool}; try again, or declare mem, or add a [[rule]]{}",
                self.why_not_restarted(id)
            ),
            (None, None, None) => format!(
                "at mem:{had}, because the host itself ran out; stop other programs, or declare mem"
            ),
        };
        format!("out of memory: {} was killed {circumstances}", kill.victim)
    }
}

impl fmt::Display for Retry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (number, lost) = (self.restarts + 1, whole_seconds(self.lost_cpu_time));
        write!(
            out,
            "restarted in a clean sandbox; this is try {number}, and {lost} of CPU time is lost"
        )
    }
}

fn memory(bytes: u64) -> String {
    spell_rounded(MEM, bytes)
}
