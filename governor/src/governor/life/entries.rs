//! What history is told of a build that has ended.

use std::time::Duration;

use crate::feature::MEM;
use crate::history::{Entry, Outcome, Point, Sample};
use crate::{Admitted, Build, Governor, Id, Location, Stage};

/// In this time a new agent has found out which builds ended while there was none.
const TAKEOVER: Duration = Duration::from_secs(5);

impl Governor {
    /// `used` is what the sampler has measured.
    pub(super) fn record_end(&mut self, id: Id, used: Option<(Sample, Vec<Point>)>) {
        let Some(build) = self.builds.get(&id) else { return };
        let entry = match (self.admitted(id), used) {
            (Some(ended), Some((sample, profile))) => self.entry_of_run(ended, sample, profile),
            _ if never_started(build) && !self.may_have_run_unseen(build) => {
                self.entry_of_wait(build, self.now.awake)
            }
            _ => return,
        };
        let (source, outcome) = (build.origin.source, entry.sample.outcome);
        self.totals.count_end(source, outcome);
        if outcome == Outcome::NeverStarted {
            self.totals.count_wait(source, Duration::from_millis(entry.wait_ms));
        }
        // Nothing has measured a build in its daemon's cgroup.
        if build.location() != Some(Location::Daemon) {
            self.history.add(&entry);
            self.output.effects.finished.push(entry);
        }
    }

    /// The caretaker lets waiting builds run, and tells nobody.
    fn may_have_run_unseen(&self, build: &Build) -> bool {
        let is_inherited =
            build.origin.arrived < self.began && self.now.awake < self.began + TAKEOVER;
        is_inherited && !matches!(build.stage, Stage::Killed { .. })
    }

    /// All that is known of a build that has waited until then.
    fn entry_of_wait(&self, Build { origin, stage, .. }: &Build, until: Duration) -> Entry {
        let asked = stage.ticket().map(|ticket| ticket.asked_for());
        let declared = asked.filter(|needs| needs.base.amount(MEM).is_some());
        Entry {
            name: origin.name.clone(),
            package: origin.package.clone().unwrap_or_default(),
            variant: origin.variant,
            source: origin.source.name().to_owned(),
            user: stage.ticket().map_or(origin.uid, |ticket| ticket.turn.user),
            ended_ms: self.now.unix_ms,
            wait_ms: until.saturating_sub(origin.arrived).as_millis() as u64,
            was_declared: declared.is_some(),
            offered_bytes: self.offered_memory(),
            offered_cores: self.offered_cpu(),
            sample: Sample { outcome: Outcome::NeverStarted, ..Sample::default() },
            ..Entry::default()
        }
    }

    fn entry_of_run(&self, ended: Admitted<'_>, mut sample: Sample, profile: Vec<Point>) -> Entry {
        let Admitted { build, run, grant, .. } = ended;
        let offered = self.scheduler.offered_cores().len() as u64;
        let shared = ended.core_limit().map_or(offered, |limit| limit.min(offered));
        sample.cores = ended.own_cores().unwrap_or(shared);
        sample.frozen_ms = run.relief.time_frozen(self.now.awake).as_millis() as u64;
        let age = Duration::from_millis(sample.duration_ms);
        sample.alone_ms = ended.run.pace.time_alone(age).as_millis() as u64;
        sample.cpu_ms = sample.cpu_ms.saturating_sub(run.pace.rewound.as_millis() as u64);
        if let Stage::Killed { memory_had, .. } = &build.stage {
            sample.outcome = memory_had.map_or(Outcome::Stopped, |_| Outcome::OutOfMemory);
        }
        let jobs = run.jobs.summary(sample.is_complete());
        sample.job_bytes = jobs.first().map_or(0, |largest| largest.shape.peak_bytes.max(1));
        let waived = run.ticket.waived.as_ref().filter(|needs| needs.base.amount(MEM).is_some());
        Entry {
            granted_bytes: waived.map_or(grant.held.get(MEM), |needs| needs.peak().get(MEM)),
            observed: run.is_only_observed().then(|| run.shortages.clone()),
            sample,
            profile,
            jobs,
            ..self.entry_of_wait(build, grant.holding.since)
        }
    }
}

/// One that joins its parent does start, and a request with no process is no build.
fn never_started(Build { origin, stage, .. }: &Build) -> bool {
    let was_in_line = stage.ticket().is_some() && stage.run().is_none();
    was_in_line && origin.process.is_some() && !matches!(stage, Stage::Joining { .. })
}
