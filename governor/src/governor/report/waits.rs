//! Putting a wait into words. The cause comes first, since `nix build` shows only the start of a line.

use crate::feature::{CPU, DISK, MEM};
use crate::scheduler::{FreezeCause, Obstacle, Restraint, Shortage, Wait};
use crate::text::{at_most, join, label, ordinal, plain_name, roughly, size, with_unit};
use crate::{Governor, Id};

const HOLDERS_NAMED: usize = 3;

/// The user whose log it is, or else anyone.
type Reader = Option<u32>;

pub(super) struct Reason {
    /// What it waits for, in a word or two.
    pub cause: String,
    pub line: String,
}

impl Governor {
    pub(super) fn reason_for_waiting(&self, id: Id) -> Option<Reason> {
        let build = self.builds.get(&id)?;
        let reader = build.requester();
        let reason = |cause: &str, line: String| Some(Reason { cause: cause.to_owned(), line });
        let Some(run) = build.stage.run() else {
            let wait = self.scheduler.wait_for_admission(id)?;
            // The timetable may be from before a person stopped the line.
            let is_stopped = matches!(wait.obstacle, Obstacle::Drained | Obstacle::Paused);
            let start = self.timetable.starts.get(&id).filter(|_| !is_stopped);
            let time = start.map(|at| format!(", {}", roughly(at.saturating_sub(self.now.awake))));
            return Some(self.describe_wait(&wait, &time.unwrap_or_default(), reader));
        };
        if let Some(uid) = run.terms.paused_by {
            let who = if uid == 0 { "root" } else { "its user" };
            reason("resume", format!("paused by {who}; `buildgovernor resume {id}` continues it"))
        } else if let Some(restarting) = &run.restarting {
            let cause = if restarting.full_disk.is_some() { DISK } else { plain_name(MEM) };
            reason(cause, self.describe_restart(restarting))
        } else if let Some((cause, _)) = run.relief.frozen {
            let freeze = self.describe_freeze(cause, run.reading.peak_bytes, reader);
            reason(plain_name(MEM), freeze + &self.why_not_restarted(id))
        } else if let Some(disk) = &run.awaited_disk {
            let why = format!("frozen while other builds have the rest of {}", label(disk));
            reason(DISK, format!("waiting for disk ({why}){}", self.why_not_restarted(id)))
        } else {
            let (group, wait) = self.scheduler.waits_for_groups(id).next()?;
            Some(self.describe_wait(&wait, &format!(" to enter `{group}`"), reader))
        }
    }

    /// Of a request that has not been made.
    pub(crate) fn describe_forecast(&self, wait: &Wait) -> String {
        self.describe_wait(wait, "", None).line
    }

    /// Logs are published, so one user's says nothing of what another builds.
    pub(crate) fn name_of(&self, id: Id, reader: Reader) -> String {
        let own = self.builds.get(&id).filter(|it| reader.is_some() && it.requester() == reader);
        own.map_or_else(|| format!("build {id}"), |build| build.origin.name.clone())
    }

    /// `remark` comes straight after the cause.
    fn describe_wait(&self, wait: &Wait, remark: &str, reader: Reader) -> Reason {
        let (cause, details) = self.describe_obstacle(wait, reader);
        let line =
            format!("waiting for {cause}{remark} ({details}); {} in line", ordinal(wait.place));
        Reason { cause, line }
    }

    fn describe_obstacle(&self, wait: &Wait, reader: Reader) -> (String, String) {
        let needs = |name: &str| {
            let about = if wait.estimated.iter().any(|it| it == name) { "about " } else { "" };
            format!("needs {about}{}", with_unit(name, wait.wanted.get(name)))
        };
        let (memory, cores) = (plain_name(MEM), plain_name(CPU));
        let (cause, details): (&str, String) = match &wait.obstacle {
            Obstacle::Short(shortages) => {
                let describe = |it: &Shortage| {
                    let topic =
                        (shortages.len() > 1).then(|| format!("{}: ", plain_name(&it.name)));
                    let (needs, has) = (needs(&it.name), self.describe_shortage(it, reader));
                    format!("{}{needs}; {has}", topic.unwrap_or_default())
                };
                let mut names: Vec<&str> =
                    shortages.iter().map(|it| plain_name(&it.name)).collect();
                names.sort_unstable();
                names.dedup();
                return (names.join(" and "), join(shortages.iter().map(describe), ". "));
            }
            Obstacle::Behind(older) => {
                let older = self.name_of(*older, reader);
                ("its turn", format!("the room is kept for {older}, which is ahead of it"))
            }
            Obstacle::Unsafe => {
                ("its turn", "the room is kept for the groups of running builds".into())
            }
            Obstacle::Drained => {
                ("undrain", "the host is drained until `buildgovernor undrain`".into())
            }
            Obstacle::Paused if self.steering.paused => {
                ("resume", "root has paused the host until `buildgovernor resume`".into())
            }
            Obstacle::Paused => {
                ("resume", "its user has paused their builds until `buildgovernor resume`".into())
            }
            Obstacle::Allowance(limit) => ("its user's limit", limit.to_string()),
            Obstacle::SharedLimit(name) => {
                ("its daemon's limit", format!("other builds fill the limit of {name}"))
            }
            Obstacle::Restrained(Restraint::Cores { foreign: 0 }) => (cores, "all are busy".into()),
            Obstacle::Restrained(Restraint::Cores { foreign }) => {
                (cores, format!("other programs use {foreign}, and builds the rest"))
            }
            Obstacle::Restrained(Restraint::Pressure) => {
                (memory, "running builds are short of it".into())
            }
            Obstacle::Restrained(Restraint::ForeignMemory(room)) => {
                (memory, format!("{}; other programs leave only {}", needs(MEM), size(*room)))
            }
            Obstacle::Restrained(Restraint::Unknowns) => {
                (memory, "it has no history, and other such builds may still grow".into())
            }
        };
        (cause.to_owned(), details)
    }

    fn describe_shortage(&self, shortage: &Shortage, reader: Reader) -> String {
        let Shortage { name, free, capacity, holders } = shortage;
        let (offered, spell) = (self.scheduler.offered(), |amount| with_unit(name, amount));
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
        let holds = |(id, amount): &(Id, u64)| {
            format!("{} holds {}", self.name_of(*id, reader), spell(*amount))
        };
        let named = join(at_most(HOLDERS_NAMED, holders.iter().map(holds)), ", ");
        text.extend((!holders.is_empty()).then(|| format!("; {named}")));
        text
    }

    fn describe_freeze(&self, cause: FreezeCause, bytes: u64, reader: Reader) -> String {
        let plan = self.scheduler.plan();
        let pool = size(self.pool_memory().unwrap_or(plan.pool_bytes));
        let why = match cause {
            FreezeCause::Behind(leader) => {
                format!("so that {} has room to finish in {pool}", self.name_of(leader, reader))
            }
            _ if plan.is_squeezed => "while other programs have the host's memory".to_owned(),
            FreezeCause::NoRoom => format!("while other builds have the rest of {pool}"),
        };
        format!(
            "waiting for memory (frozen at {}, {why}); a declared mem is never frozen",
            size(bytes)
        )
    }
}
