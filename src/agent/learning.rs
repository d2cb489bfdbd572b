//! Sizing requests from history, and adding to history when builds end.

use std::os::unix::process::ExitStatusExt;

use governor::feature::{CPU, Feature, MEM, MIB, Needs, spell_amount};
use governor::scheduler::{Applicant, Id, Outcome, Request};
use tokio::sync::oneshot;

use super::build::Build;
use super::{Agent, Denial, Mode, Settings};
use crate::cgroup::Place;
use crate::history::{Entry, History, Key, Page};
use crate::host;

/// A second try gets a multiple of this.
const RETRY_STEP: u64 = 64 * MIB;

/// Who asks, and for what.
#[derive(Clone, Debug, Default)]
pub(super) struct Petition {
    pub name: String,
    /// As declared.
    pub needs: Needs,
    pub user: u32,
    pub key: Option<Key>,
    /// Set for a grant that has no processes.
    pub only_counts: bool,
}

pub(super) fn open_history(settings: &Settings) -> History {
    let usual = || (settings.mode == Mode::Standing).then(super::paths::history).flatten();
    History::open(settings.config.history.clone().or_else(usual))
}

impl Agent {
    /// `needs` are those of the petition, after rules.
    pub(super) fn request_for(&self, petition: &Petition, needs: Needs) -> Request {
        let history =
            petition.key.as_ref().map(|key| self.history.samples(key)).unwrap_or_default();
        let applicant = Applicant {
            user: petition.user,
            priority: self.settings.config.priority(&petition.name, &petition.needs),
            arrived: host::now(),
            history: &history,
        };
        if self.settings.config.observe_only {
            self.scheduler.waive(needs, applicant)
        } else if petition.only_counts {
            self.scheduler.size_exactly(needs, applicant)
        } else {
            self.scheduler.size(needs, applicant)
        }
    }

    /// For a build that has ended, while its cgroup and its grant are still there.
    pub(super) fn remember(&mut self, build: &mut Build) {
        let Some(grant) = self
            .scheduler
            .grant(build.record.id)
            .filter(|_| build.is_granted() && build.has_confined_processes())
            // Nothing has measured it there.
            .filter(|_| build.record.place != Some(Place::Daemon))
        else {
            return;
        };
        let (since, capacity) = (grant.holding.since, self.scheduler.capacity());
        build.end_hold();
        let cgroup = build.cgroup(&self.site.tree).unwrap_or_default();
        build.meter.finish(&cgroup, host::now().saturating_sub(since));
        let offered = self.scheduler.offered_cores().len() as u64;
        build.meter.sample.cores = build
            .cores(grant)
            .unwrap_or(build.core_limit().map_or(offered, |limit| limit.min(offered)));
        build.meter.sample.outcome = build.outcome();
        let record = &build.record;
        self.history.record(Entry {
            id: 0,
            name: record.name.clone(),
            package: record.package.clone().unwrap_or_default(),
            source: record.source.name().to_owned(),
            user: grant.request.turn.user,
            ended_ms: host::unix_milliseconds(),
            wait_ms: since.saturating_sub(record.arrived).as_millis() as u64,
            granted_bytes: grant.held.get(MEM),
            was_declared: grant.cap(MEM).is_some(),
            offered_bytes: capacity.stated(MEM).unwrap_or(self.resources.memory_bytes),
            offered_cores: capacity.stated(CPU).unwrap_or(self.resources.cpu),
            sample: build.meter.sample,
            profile: std::mem::take(&mut build.meter.profile),
        });
    }

    pub fn history_page(&self, before: u64, count: u32) -> oneshot::Receiver<Result<Page, String>> {
        self.history.page(before, count)
    }

    /// The `mem` to declare after a kill for want of it. Nothing, if that is not how it ended.
    pub fn next_try(&self, id: Id) -> Result<Option<u64>, Denial> {
        let live = self.builds.get(&id).map(|build| (&build.record.name, &build.starvation));
        let ended = || {
            self.ended
                .iter()
                .rfind(|story| story.id == id)
                .map(|story| (&story.name, &story.starvation))
        };
        let (name, starvation) = live.or_else(ended).ok_or(Denial::NoSuchGrant(id))?;
        let Some((needs, had)) = starvation else { return Ok(None) };
        let offered = self.scheduler.capacity().stated(MEM).unwrap_or(self.resources.memory_bytes);
        let more = had.saturating_mul(2).next_multiple_of(RETRY_STEP).min(offered);
        let mut larger = needs.clone();
        larger.insert(Feature { group: None, name: MEM.to_owned(), amount: Some(more) });
        let was_all =
            if needs.base.amount(MEM).is_some() { offered } else { offered - offered / 16 };
        if *had >= was_all {
            Err(Denial::Invalid(format!(
                "it had all of mem:{} that this host offers",
                spell_amount(MEM, offered)
            )))
        } else if self.settings.config.apply_rules(name, &larger).base.amount(MEM) != Some(more) {
            Err(Denial::Invalid("a [[rule]] sets its mem; raise it there".to_owned()))
        } else {
            Ok(Some(more))
        }
    }
}

impl Build {
    fn outcome(&self) -> Outcome {
        match self.exit {
            _ if self.starvation.is_some() => Outcome::OutOfMemory,
            _ if self.fate.is_some() => Outcome::Stopped,
            Some(status) if status.success() => Outcome::Succeeded,
            Some(status) if status.signal().is_some() => Outcome::Stopped,
            Some(_) => Outcome::Failed,
            None => Outcome::Ended,
        }
    }
}
