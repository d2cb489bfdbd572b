//! Answering those who look. Looking changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use wildmatch::WildMatch;

use crate::device::Unit;
use crate::feature::{Amounts, is_mount_point};
use crate::scheduler::Timetable;
use crate::{
    Activity, Admitted, Build, DIRECTORY_VARIABLE, FORMAT, Governor, GrantView, Host, HostView, Id,
    Location, Now, RestartsView, Stage, State, Status, Story, UnitView, UsageView, WaitView,
    health,
};

impl Governor {
    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub fn has_builds(&self) -> bool {
        !self.builds.is_empty()
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.all.is_empty()
    }

    pub fn has_devices(&self, id: Id) -> bool {
        self.admitted(id).is_some_and(|it| !self.access(it, &BTreeSet::new()).nodes.is_empty())
    }

    pub fn host_view(&self) -> HostView {
        let (offer, inventory) = (&self.scheduler.offered().offer, &self.host.inventory);
        let uncounted = offer.features().filter(|it| it.amount.is_none()).map(|it| it.name);
        let (limits, vitals) = (&self.host.config.health, &self.vitals);
        let mut objections = health::objections(limits, vitals, self.steering.drained);
        objections.extend(self.steering.paused.then(|| "paused".to_owned()));
        HostView {
            capacity: self.scheduler.capacity().of_features(),
            remaining: self.scheduler.remaining().of_features(),
            features: uncounted.filter(|name| !inventory.is_out_of_order(name)).collect(),
            waiting: saturating(self.scheduler.waiting()),
            load: vitals.load,
            offer: offer.features().map(|feature| feature.to_string()).collect(),
            groups: self.host.config.groups.clone(),
            running: saturating(self.scheduler.grants().count()),
            overload_threshold: limits.overload_threshold,
            overloaded: health::is_overloaded(limits, vitals.load),
            free_disk: vitals.free_disk,
            minimum_free_disk: limits.minimum_free_disk,
            pressure: vitals.pressure.clone(),
            speed: limits.speed,
            accepting: objections.is_empty(),
            reason: objections.join(", "),
            drained: self.steering.drained,
            paused: self.steering.paused,
            stopped_daemons: vitals.stopped_daemons(),
        }
    }

    /// Without `daemon_uids` and each grant's `handles`, which only the system can tell.
    pub fn status(&self, now: Now) -> Status {
        let units = self.host.inventory.devices.iter().flat_map(|(feature, device)| {
            let numbered = device.units().iter().enumerate();
            numbered.map(|(index, unit)| self.unit_view(feature, index, unit))
        });
        let unconfined = self.with_processes().find_map(|Admitted { id, build, .. }| {
            let obstacle = build.origin.daemon_limits.obstacle.as_ref();
            let obstacle = obstacle.filter(|_| build.location() == Some(Location::Daemon))?;
            Some(format!("build {id} is counted, not confined: {obstacle}"))
        });
        let timetable = self.timetable_at(now.awake);
        Status {
            version: FORMAT,
            host: self.host_view(),
            overrides: self.steering.overrides.describe(now.uptime),
            restarts: RestartsView {
                count: self.restarts.0,
                lost_cpu_seconds: self.restarts.1.as_secs(),
            },
            daemon_uids: Vec::new(),
            paused_users: self.steering.paused_users.iter().copied().collect(),
            unenforced: self.problems.values().flatten().cloned().chain(unconfined).collect(),
            troubles: health::troubles(&self.host.config.health, &self.vitals),
            seconds_left: timetable.last_end.map(|end| seconds_until(end, now)),
            without_history: self.builds_without_history(),
            units: units.collect(),
            grants: self
                .builds
                .keys()
                .filter_map(|id| self.inspect_with(*id, &timetable, now))
                .collect(),
        }
    }

    pub fn grant_ids(&self) -> impl Iterator<Item = Id> {
        self.builds.values().filter(|it| it.stage.ticket().is_some()).map(|it| it.origin.id)
    }

    /// `grant_view` with what changes too often to announce.
    pub fn inspect(&self, id: Id, now: Now) -> Option<GrantView> {
        self.inspect_with(id, &self.timetable, now)
    }

    fn inspect_with(&self, id: Id, timetable: &Timetable, now: Now) -> Option<GrantView> {
        let (build, view) = (self.builds.get(&id)?, self.grant_view(id)?);
        let [seconds_to_start, seconds_left] = [&timetable.starts, &timetable.ends]
            .map(|times| times.get(&id).map(|time| seconds_until(*time, now)));
        let in_line = build.stage.ticket().filter(|_| view.activity == Activity::Waiting);
        let wait = in_line.map(|it| WaitView {
            wanted: it.base().of_features(),
            seconds_to_start,
            seconds_left,
        });
        let running = self.admitted(id).filter(|it| it.build.origin.process.is_some());
        let usage = running.map(|Admitted { run, grant, .. }| UsageView {
            memory_bytes: run.reading.resident,
            peak_bytes: run.reading.peak_bytes,
            cores: (run.reading.cores * 100.0).round() / 100.0,
            running_seconds: now.awake.saturating_sub(grant.holding.since).as_secs(),
            seconds_left,
            frozen: run.is_frozen_for_room(),
            running_jobs: self.jobs.of(id).filter(|job| job.runs()).count(),
            held_jobs: self.jobs.of(id).filter(|job| !job.runs()).count(),
            disk_bytes: run.reading.disk_bytes.iter().sum(),
            vms: run.reading.vms,
        });
        let overrides = running.map(|it| it.run.terms.overrides.describe(now.uptime));
        Some(GrantView {
            age_seconds: now.awake.saturating_sub(build.origin.arrived).as_secs(),
            overrides: overrides.unwrap_or_default(),
            place: self.scheduler.place_of(id).map_or(0, saturating),
            usage,
            wait,
            ..view
        })
    }

    /// The last lines that were said of a build, which may have ended.
    pub fn lines_of(&self, id: Id) -> Option<Vec<String>> {
        Some(self.live_or_ended(id)?.said.iter().cloned().collect())
    }

    /// Builds with this id, or whose name matches it as a pattern or has it in it. Oldest first.
    pub fn stories(&self, wanted: &str) -> Vec<Story> {
        let live = self.builds.values().filter(|build| build.stage.ticket().is_some());
        let all = self.ended.iter().map(|build| (build, State::Ended));
        let all = all.chain(live.map(|build| (build, state_of(&build.stage))));
        let named = wanted.parse().ok().filter(|id| self.live_or_ended(*id).is_some());
        let pattern = WildMatch::new(wanted);
        let is_wanted = |(Build { origin, .. }, _): &(&Build, State)| match named {
            Some(id) => origin.id == id,
            None => origin.name.contains(wanted) || pattern.matches(&origin.name),
        };
        let story = |(Build { origin, said, .. }, state): (&Build, State)| {
            let mut lines: Vec<String> = said.iter().cloned().collect();
            if let Some(reason) = self.reason_for_waiting(origin.id).map(|it| it.line) {
                lines.retain(|line| !line.starts_with("waiting for ") && *line != reason);
                lines.push(reason);
            }
            lines.extend(self.describe_jobs(origin.id));
            Story { id: origin.id, name: origin.name.clone(), state, lines }
        };
        all.filter(is_wanted).map(story).collect()
    }

    /// Nothing for a sandbox that has not said what it needs.
    pub fn grant_view(&self, id: Id) -> Option<GrantView> {
        let build @ Build { origin, stage, .. } = self.builds.get(&id)?;
        let (ticket, admitted) = (stage.ticket()?, self.admitted(id));
        let grant = admitted.map(|it| it.grant);
        let mut units: BTreeMap<String, Vec<u32>> = BTreeMap::new();
        for held in grant.iter().flat_map(|grant| &grant.holding.units) {
            let device = self.host.inventory.devices.get(&held.feature);
            let index = device.and_then(|it| it.units().iter().position(|it| it.key == held.key));
            units.entry(held.feature.clone()).or_default().extend(index.map(saturating));
        }
        let state = state_of(stage);
        let confined = admitted.filter(|_| origin.process.is_some() && state == State::Granted);
        let environment = confined.map(|confined| {
            let mut environment = self.access(confined, &confined.run.left_groups()).environment;
            let directory = self.host.grants_directory.join(id.to_string());
            environment.insert(DIRECTORY_VARIABLE.to_owned(), directory.display().to_string());
            environment
        });
        let held = grant.map(|it| it.held.iter().map(|(name, _)| (name, it.charged(name))));
        let (cause, reason) = match stage {
            Stage::Killed { reason, .. } => (String::new(), reason.clone()),
            _ => self.reason_for_waiting(id).map(|it| (it.cause, it.line)).unwrap_or_default(),
        };
        Some(GrantView {
            id,
            name: origin.name.clone(),
            source: origin.source,
            uid: origin.uid,
            user: ticket.turn.user,
            state,
            activity: activity_of(build),
            age_seconds: 0,
            needs: ticket.asked_for().words(),
            held: Amounts::from_iter(held.into_iter().flatten()).of_features(),
            estimated: ticket.estimated().into_iter().filter(|it| !is_mount_point(it)).collect(),
            groups: grant.iter().flat_map(|grant| grant.holding.groups.iter().cloned()).collect(),
            units,
            handles: BTreeMap::new(),
            jobs: confined.map_or(0, |it| it.run.job_slots.max(1)),
            paused: stage.run().is_some_and(|run| run.terms.paused_by.is_some()),
            overrides: Vec::new(),
            reason,
            cause,
            environment: environment.unwrap_or_default(),
            place: 0,
            restarts: origin.retry.map_or_else(RestartsView::default, |retry| RestartsView {
                count: retry.restarts,
                lost_cpu_seconds: retry.lost_cpu_time.as_secs(),
            }),
            usage: None,
            wait: None,
        })
    }

    fn unit_view(&self, feature: &str, index: usize, unit: &Unit) -> UnitView {
        let mut grants = self.scheduler.grants();
        let holder = grants.find(|(_, it)| it.holding.units.iter().any(|it| it.key == unit.key));
        let works = self.host.inventory.working_units(feature).any(|it| it.key == unit.key);
        let state = match holder {
            _ if !works => "missing",
            _ if self.steering.drained_units.contains(&unit.key) => "drained",
            Some(_) => "held",
            None => "free",
        };
        UnitView {
            feature: feature.to_owned(),
            index,
            nodes: unit.paths(),
            state: state.to_owned(),
            holder: holder.map(|(id, _)| id),
        }
    }
}

/// Whoever sees `granted` may count on the build being confined.
fn state_of(stage: &Stage) -> State {
    match stage {
        Stage::Running(_) => State::Granted,
        Stage::Killed { was, .. } => state_of(was),
        _ => State::Waiting,
    }
}

fn activity_of(build: &Build) -> Activity {
    match &build.stage {
        Stage::Arriving | Stage::Waiting(_) => Activity::Waiting,
        Stage::Joining { .. } | Stage::Starting(_) => Activity::Starting,
        Stage::Killed { .. } => Activity::Ending,
        Stage::Running(_) if build.origin.process.is_none() => Activity::Holding,
        Stage::Running(run) if run.terms.paused_by.is_some() => Activity::Paused,
        Stage::Running(run) if run.restarting.is_some() => Activity::Restarting,
        Stage::Running(run) if run.is_frozen_for_room() => Activity::Frozen,
        Stage::Running(_) => Activity::Running,
    }
}

fn seconds_until(time: Duration, now: Now) -> u64 {
    time.saturating_sub(now.awake).as_secs_f64().round() as u64
}

fn saturating(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
