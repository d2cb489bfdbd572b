//! The agent's state as others see it. `Status` and `GrantFile` are public JSON formats.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use governor::feature::{Amounts, Needs};
use governor::scheduler::{Grant, Id};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::build::Build;
use super::furnish::SANDBOX_CONTROL_DIRECTORY;
use super::{Agent, Source, health};
use crate::device::{Access, Unit};
use crate::host;

const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Waiting,
    Granted,
    Ended,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            State::Waiting => "waiting",
            State::Granted => "granted",
            State::Ended => "ended",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostView {
    pub capacity: Amounts,
    pub remaining: Amounts,
    /// Those that are offered without a count.
    pub features: Vec<String>,
    /// The totals, whatever is set, drained or missing for now.
    pub offer: Vec<String>,
    pub groups: Vec<String>,
    pub running: u32,
    pub waiting: u32,
    pub load: f64,
    pub overload_threshold: Option<f64>,
    pub overloaded: bool,
    pub free_disk: u64,
    pub minimum_free_disk: u64,
    pub pressure: BTreeMap<String, f64>,
    pub speed: f64,
    pub accepting: bool,
    /// Why it is not accepting.
    pub reason: String,
    pub drained: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantView {
    pub id: Id,
    pub name: String,
    pub source: Source,
    pub uid: u32,
    pub state: State,
    pub age_seconds: u64,
    pub needs: Vec<String>,
    pub held: Amounts,
    pub estimated: Vec<String>,
    pub groups: Vec<String>,
    pub units: BTreeMap<String, Vec<u32>>,
    pub handles: BTreeMap<String, u32>,
    /// Its job slots; 0 if it has no running processes.
    pub jobs: u64,
    pub paused: bool,
    pub overrides: Vec<String>,
    pub reason: String,
    pub environment: BTreeMap<String, String>,
    /// 1 for the first in line; 0 once it is admitted.
    #[serde(default)]
    pub place: u32,
    /// Absent unless it has running processes.
    #[serde(default)]
    pub usage: Option<UsageView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageView {
    pub memory_bytes: u64,
    pub peak_bytes: u64,
    pub cores: f64,
    pub running_seconds: u64,
    /// By its history.
    pub seconds_left: Option<u64>,
    /// For want of memory.
    pub frozen: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnitView {
    pub feature: String,
    pub index: usize,
    pub nodes: Vec<PathBuf>,
    pub state: String,
    pub holder: Option<Id>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    #[serde(flatten)]
    pub host: HostView,
    pub overrides: Vec<String>,
    pub daemon_uids: Vec<u32>,
    pub unenforced: Vec<String>,
    pub units: Vec<UnitView>,
    pub grants: Vec<GrantView>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantFile {
    pub version: u32,
    pub id: Id,
    pub name: String,
    pub needs: Vec<String>,
    pub held: Amounts,
    pub groups: Vec<String>,
    pub devices: BTreeMap<String, Vec<PathBuf>>,
    pub environment: BTreeMap<String, String>,
    /// It is not held to its needs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observed: bool,
}

/// What has been said about one build.
#[derive(Clone, Debug, PartialEq)]
pub struct Story {
    pub id: Id,
    pub name: String,
    pub state: State,
    pub lines: Vec<String>,
    pub(super) starvation: Option<(Needs, u64)>,
}

impl Build {
    pub(super) fn story(&self, state: State) -> Story {
        Story {
            id: self.record.id,
            name: self.record.name.clone(),
            state,
            lines: self.said.iter().cloned().collect(),
            starvation: self.starvation.clone(),
        }
    }

    fn state(&self) -> State {
        if self.is_granted() { State::Granted } else { State::Waiting }
    }
}

impl Agent {
    pub fn host_view(&self) -> HostView {
        let uncounted =
            self.scheduler.offered().offer.features().filter(|feature| feature.amount.is_none());
        let (limits, vitals) = (&self.settings.config.health, &self.reading.vitals);
        let objections = health::objections(limits, self.load, vitals, self.store.host().drained);
        HostView {
            capacity: self.scheduler.capacity(),
            remaining: self.scheduler.remaining(),
            features: uncounted
                .map(|feature| feature.name)
                .filter(|name| !self.inventory.is_out_of_order(name))
                .collect(),
            waiting: u32::try_from(self.scheduler.waiting()).unwrap_or(u32::MAX),
            load: self.load,
            offer: self.scheduler.offered().offer.features().map(|it| it.to_string()).collect(),
            groups: self.settings.config.groups.clone(),
            running: u32::try_from(self.scheduler.grants().count()).unwrap_or(u32::MAX),
            overload_threshold: limits.overload_threshold,
            overloaded: health::is_overloaded(limits, self.load),
            free_disk: vitals.free_disk,
            minimum_free_disk: limits.minimum_free_disk,
            pressure: vitals.pressure.clone(),
            speed: limits.speed,
            accepting: objections.is_empty(),
            reason: objections.join(", "),
            drained: self.store.host().drained,
        }
    }

    pub fn status(&mut self) -> Status {
        self.observe();
        let units = self.inventory.devices.iter().flat_map(|(feature, device)| {
            device.units().iter().enumerate().map(move |unit| (feature, unit))
        });
        Status {
            version: FORMAT,
            host: self.host_view(),
            overrides: self.store.host().overrides.describe(host::uptime()),
            daemon_uids: self.daemon_uids(),
            unenforced: self.unenforced(),
            units: units
                .map(|(feature, (index, unit))| self.unit_view(feature, index, unit))
                .collect(),
            grants: self.grant_views(),
        }
    }

    pub fn grant_ids(&self) -> Vec<Id> {
        self.builds
            .values()
            .filter(|build| build.record.request.is_some())
            .map(|build| build.record.id)
            .collect()
    }

    pub fn grant_views(&self) -> Vec<GrantView> {
        self.builds.keys().filter_map(|id| self.inspect(*id)).collect()
    }

    /// `grant_view` with what is costly to find, or changes too often to announce.
    pub fn inspect(&self, id: Id) -> Option<GrantView> {
        let (build, now) = (self.builds.get(&id)?, host::now());
        let usage =
            self.scheduler.grant(id).filter(|_| build.has_confined_processes()).map(|grant| {
                UsageView {
                    memory_bytes: build.meter.resident,
                    peak_bytes: build.meter.sample.peak_bytes,
                    cores: (build.meter.cores * 100.0).round() / 100.0,
                    running_seconds: now.saturating_sub(grant.holding.since).as_secs(),
                    seconds_left: grant.time_left(now).map(|left| left.as_secs()),
                    frozen: build.relief.hold.is_some(),
                }
            });
        let place =
            self.scheduler.place_of(id).map_or(0, |place| u32::try_from(place).unwrap_or(u32::MAX));
        Some(GrantView { handles: self.handles_of(build), place, usage, ..self.grant_view(id)? })
    }

    /// Builds with this id, or whose name matches it as a pattern or has it in it. Oldest first.
    pub fn stories(&self, wanted: &str) -> Vec<Story> {
        let live =
            self.builds.values().filter(|build| build.record.request.is_some()).map(|build| {
                let mut story = build.story(build.state());
                if let Some(reason) = self.reason_for_waiting(story.id) {
                    story.lines.retain(|line| !line.starts_with("waiting for "));
                    story.lines.push(reason);
                }
                story
            });
        let pattern = WildMatch::new(wanted);
        let mut stories: Vec<Story> = self.ended.iter().cloned().chain(live).collect();
        let is_id = stories.iter().any(|story| story.id.to_string() == wanted);
        stories.retain(|story| {
            if is_id {
                story.id.to_string() == wanted
            } else {
                story.name.contains(wanted) || pattern.matches(&story.name)
            }
        });
        stories
    }

    /// Nothing for a sandbox that has not said what it needs.
    pub(super) fn grant_view(&self, id: Id) -> Option<GrantView> {
        let build = self.builds.get(&id)?;
        let (record, request) = (&build.record, build.record.request.as_ref()?);
        let grant = self.scheduler.grant(id).filter(|_| build.is_granted());
        let mut units: BTreeMap<String, Vec<u32>> = BTreeMap::new();
        for held in grant.iter().flat_map(|grant| &grant.holding.units) {
            let index = self
                .inventory
                .devices
                .get(&held.feature)
                .and_then(|device| device.units().iter().position(|unit| unit.key == held.key));
            units.entry(held.feature.clone()).or_default().extend(index.map(|index| index as u32));
        }
        let mut environment =
            build.access.as_ref().map(|access| access.environment.clone()).unwrap_or_default();
        if build.access.is_some() {
            environment.insert(
                crate::gate::DIRECTORY_VARIABLE.to_owned(),
                self.site.gate.path_of(id).display().to_string(),
            );
        }
        Some(GrantView {
            id,
            name: record.name.clone(),
            source: record.source,
            uid: record.uid,
            state: build.state(),
            age_seconds: host::now().saturating_sub(record.arrived).as_secs(),
            needs: request.waived.as_ref().unwrap_or(&request.needs).words(),
            held: grant
                .iter()
                .flat_map(|grant| grant.held.iter().map(|(name, _)| (name, grant.charged(name))))
                .collect(),
            estimated: request.estimated(),
            groups: grant.iter().flat_map(|grant| grant.holding.groups.iter().cloned()).collect(),
            units,
            handles: BTreeMap::new(),
            jobs: build.jobs.as_ref().map_or(0, |jobs| jobs.slots.max(1)),
            paused: record.paused_by.is_some(),
            overrides: record.overrides.describe(host::uptime()),
            reason: build.fate.clone().or_else(|| self.reason_for_waiting(id)).unwrap_or_default(),
            environment,
            place: 0,
            usage: None,
        })
    }

    pub(super) fn grant_file(&self, build: &Build, grant: &Grant, access: &Access) -> GrantFile {
        let mut devices: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
        access.nodes.iter().for_each(|node| {
            devices.entry(node.feature.clone()).or_default().push(node.path.clone())
        });
        let socket = match build.record.source.is_sandbox() {
            true => Path::new(SANDBOX_CONTROL_DIRECTORY).join("socket"),
            false => self.settings.paths.build_control(),
        };
        // The token is here alone, since anyone may read the D-Bus objects.
        let mut environment = access.environment.clone();
        environment.insert("BUILDSOCKET".to_owned(), socket.display().to_string());
        environment
            .extend(build.record.token.clone().map(|token| ("BUILDTOKEN".to_owned(), token)));
        GrantFile {
            version: FORMAT,
            id: build.record.id,
            name: build.record.name.clone(),
            needs: grant.request.waived.as_ref().unwrap_or(&grant.request.needs).words(),
            held: grant.held.clone(),
            groups: grant.holding.groups.difference(&build.leaving).cloned().collect(),
            devices,
            environment,
            observed: build.is_only_observed(),
        }
    }

    fn unit_view(&self, feature: &str, index: usize, unit: &Unit) -> UnitView {
        let holder = self
            .scheduler
            .grants()
            .find(|(_, grant)| grant.holding.units.iter().any(|held| held.key == unit.key))
            .map(|(id, _)| id);
        let state = match holder {
            _ if !self.inventory.working_units(feature).any(|working| working.key == unit.key) => {
                "missing"
            }
            _ if self.store.host().drained_units.contains(&unit.key) => "drained",
            Some(_) => "held",
            None => "free",
        };
        UnitView {
            feature: feature.to_owned(),
            index,
            nodes: unit.paths(),
            state: state.to_owned(),
            holder,
        }
    }
}
