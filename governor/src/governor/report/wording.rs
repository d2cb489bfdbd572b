//! Putting jobs, restarts and kills into words.

use std::fmt;
use std::time::Duration;

use crate::feature::{DISK, MEM, spell_amount};
use crate::history::had_all;
use crate::scheduler::Job;
use crate::text::{counted, join, label, size, whole_seconds};
use crate::{Admitted, Governor, Id, MemoryKill, Restarting, Retry};

const JOBS_NAMED: usize = 3;

impl Governor {
    pub(super) fn describe_restart(&self, restarting: &Restarting) -> String {
        let had = size(restarting.next.reached_bytes);
        if let Some(disk) = &restarting.full_disk {
            return format!(
                "short of disk: restarting at {had}, since {} is about to fill",
                label(disk)
            );
        }
        let pool = size(self.pool_memory().unwrap_or(self.scheduler.plan().pool_bytes));
        let why = match restarting.is_too_wide {
            true => format!("it needs more than {pool} with this many cores"),
            false if self.scheduler.plan().is_squeezed => "other programs have the rest".to_owned(),
            false => format!("the builds that declare no mem have used up their {pool}"),
        };
        format!("short of memory: restarting at {had}, since {why}")
    }

    /// Empty for a command, which nobody expects to be.
    pub(super) fn why_not_restarted(&self, id: Id) -> String {
        let sandbox = self.admitted(id).filter(|it| it.build.origin.source.is_sandbox());
        let obstacle = sandbox.and_then(|it| self.obstacle_to_restart(it));
        obstacle.map(|it| format!("; it cannot be restarted, because {it}")).unwrap_or_default()
    }

    /// Why all of a build's jobs wait, if they have for this long.
    pub(super) fn describe_stall(&self, id: Id, least: Duration) -> Option<String> {
        self.stalled.get(&id).filter(|since| self.now.awake >= **since + least)?;
        let held = || self.jobs.of(id).filter(|job| !job.runs());
        let short = held().filter(|job| job.passed_over.is_some() || job.was_started);
        let jobs = counted(held().count(), "job");
        Some(match short.max_by_key(|job| job.expected_peak()) {
            Some(job) => {
                let (call, peak) = (&job.birth.call, size(job.expected_peak()));
                format!("waiting for memory ({call} needs about {peak}; {jobs} held)")
            }
            None => format!("waiting for cores ({jobs} held)"),
        })
    }

    /// Nothing for a build that has none now.
    pub(super) fn describe_jobs(&self, id: Id) -> Option<String> {
        let (running, held): (Vec<&Job>, Vec<&Job>) = self.jobs.of(id).partition(|job| job.runs());
        let list = |what: &str, jobs: Vec<&Job>| {
            let named = jobs
                .iter()
                .take(JOBS_NAMED)
                .map(|it| format!("{}, {}", it.birth.call, size(it.reading.bytes)));
            let more = (jobs.len() > JOBS_NAMED).then(|| "...".to_owned());
            (!jobs.is_empty())
                .then(|| format!("{} {what} ({})", jobs.len(), join(named.chain(more), "; ")))
        };
        let lists =
            join([list("running", running), list("held", held)].into_iter().flatten(), " and ");
        (!lists.is_empty()).then(|| format!("jobs: {lists}"))
    }

    pub(crate) fn explain_disk_cap(&self, admitted: Admitted<'_>) -> String {
        let disks = admitted.build.origin.workplace.iter().flat_map(|it| &it.disks);
        let fullest = disks.max_by_key(|disk| admitted.bytes_on(disk)).map_or("", String::as_str);
        let had = size(admitted.run.reading.disk_bytes.iter().sum());
        let cap = spell_amount(DISK, admitted.disk_cap().unwrap_or(0));
        format!(
            "out of disk: it has written {had}, most of it to {}, past the declared disk:{cap}; {}",
            label(fullest),
            self.how_to_raise(admitted.id, DISK)
        )
    }

    fn how_to_raise(&self, id: Id, resource: &str) -> String {
        let rule = self.admitted(id).and_then(|Admitted { build, run, .. }| {
            let (name, needs) = (&build.origin.name, &run.ticket.needs);
            let mut matching = self.host.config.rules.iter().filter(|it| it.matches(name, needs));
            matching.find(|rule| rule.needs.base.amount(resource) == needs.base.amount(resource))
        });
        rule.map_or("raise it, or add a [[rule]]".to_owned(), |rule| {
            format!("raise it in the host's [[rule]] on {}", rule.place())
        })
    }

    pub(crate) fn explain_full_disk(&self, mount_point: &str) -> String {
        let name = label(mount_point);
        format!("out of disk: {name} is full; free some of it, or have the daemon build elsewhere")
    }

    pub(crate) fn explain_out_of_memory(&self, id: Id, kill: &MemoryKill) -> String {
        let grant = self.scheduler.grant(id);
        let cap = grant.and_then(|grant| grant.cap(MEM)).map(|cap| spell_amount(MEM, cap));
        let pool = self.pool_memory().filter(|_| !self.scheduler.plan().is_squeezed).map(size);
        let had = size(kill.peak_bytes);
        let circumstances = match (cap, &kill.daemon_limit, pool) {
            _ if grant.is_none() => {
                "before it was admitted, because the host itself ran out".into()
            }
            (Some(cap), ..) if kill.was_at_own_limit => {
                format!("at the declared mem:{cap}; {}", self.how_to_raise(id, MEM))
            }
            (_, Some((name, limit)), _) => {
                format!("at the limit of {} on {name}; raise it there", size(*limit))
            }
            (Some(cap), ..) => format!(
                "within its declared mem:{cap}, because the host itself ran out; offer less mem in `features`"
            ),
            (None, None, Some(_)) if had_all(kill.peak_bytes, self.offered_memory()) => format!(
                "at {had}, and this host offers {}, which is too little for it; add memory or swap, offer more in `features`, or build it elsewhere",
                size(self.offered_memory())
            ),
            (None, None, Some(pool)) => format!(
                "at {had}, when the builds that declare no mem had used up their {pool}; try again, or declare mem, or add a [[rule]]{}",
                self.why_not_restarted(id)
            ),
            (None, None, None) => format!(
                "at {had}, because the host itself ran out; stop other programs, or declare mem"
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
