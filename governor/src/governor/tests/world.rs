//! What stands in for the enforcer, the sampler and the store. It knows only what the governor put out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use super::*;
use crate::config::{Account, Config};
use crate::device::{Device, DeviceNumber, Node, Unit};
use crate::feature::Amounts;
use crate::history::{Entry, Outcome, Recent, Sample};
use crate::scheduler::{JobGoal, Space};
use crate::{
    Change, ClientProcess, Confinement, Declaration, Governor, GrantView, Host, HostTarget, Issued,
    Now, Origin, ProcessIdentity, Reading, Readings, Resources, Source, State, Target, Workplace,
};

const DISK_PATH: &str = "/builds";

pub struct World {
    pub governor: Governor,
    pub time: Duration,
    pub targets: BTreeMap<Id, Target>,
    pub host_target: HostTarget,
    /// The size of the one disk, which is at `/builds`.
    pub disk_bytes: u64,
    /// What each running build uses.
    pub readings: BTreeMap<Id, Reading>,
    pub said: BTreeMap<Id, Vec<String>>,
    /// What sandboxes' own logs have got.
    pub lines: BTreeMap<Id, Vec<String>>,
    pub job_goals: Vec<(ProcessIdentity, JobGoal)>,
    pub finished: Vec<Entry>,
    pub refuses_restarts: bool,
    /// As a follower of the signals has them.
    announced: BTreeMap<Id, GrantView>,
    pub history: Recent,
    host: Arc<Host>,
    last_id: Id,
}

fn config_of(features: &str, rest: &str) -> Config {
    let text = format!("features = '{features}'\ngroups = 'test bench'\n{rest}");
    Config::parse(Path::new("test"), text.as_bytes()).unwrap()
}

impl World {
    /// It has as many cores as it offers, and `gpu` comes in units.
    pub fn new(features: &str) -> Self {
        Self::configured(features, "")
    }

    pub fn configured(features: &str, rest: &str) -> Self {
        let config = config_of(features, rest);
        let cpu = config.features.amount("cpu").unwrap_or(4);
        let resources = Resources {
            cores: (0..cpu as u32).collect(),
            cpu,
            memory_bytes: 256 * GIB,
            tasks: 4000,
            ..Resources::default()
        };
        let mut host = Host { config, resources, has_cgroups: true, ..Host::default() };
        host.build_disk = host.config.features.names("disk").then(|| DISK_PATH.to_owned());
        host.disk_bytes = 1000 * GIB;
        if let Some(count) = host.config.features.amount("gpu") {
            let unit = |minor| {
                let number = Ok(DeviceNumber { block: false, major: 226, minor });
                let nodes = vec![Node { path: format!("/dev/card{minor}").into(), number }];
                Unit { key: format!("card{minor}"), nodes, gpu: None }
            };
            let units = Some((0..count as u32).map(unit).collect());
            host.inventory.devices.insert("gpu".into(), Device { units, ..Device::default() });
        }
        let host = Arc::new(host);
        Self {
            governor: Governor::new(host.clone(), Default::default(), Vec::new(), Now::default()),
            time: seconds(1000),
            targets: BTreeMap::new(),
            host_target: HostTarget::default(),
            disk_bytes: 1000 * GIB,
            readings: BTreeMap::new(),
            said: BTreeMap::new(),
            lines: BTreeMap::new(),
            job_goals: Vec::new(),
            finished: Vec::new(),
            refuses_restarts: false,
            announced: BTreeMap::new(),
            history: Recent::default(),
            host,
            last_id: 0,
        }
    }

    pub fn reconfigure(&mut self, rest: &str) {
        let config = config_of(&self.host.config.features.to_string(), rest);
        self.host = Arc::new(Host { config, ..Host::clone(&self.host) });
        self.step(vec![Input::Surveyed(self.host.clone())]);
    }

    /// User 7 is called `u7`.
    pub fn identify(&mut self, uid: u32, groups: &[&str]) {
        let groups = groups.iter().map(|it| it.to_string()).collect();
        self.step(vec![Input::Identified(uid, Account { name: Some(format!("u{uid}")), groups })]);
    }

    pub fn now(&self) -> Now {
        Now { awake: self.time, uptime: self.time, unix_ms: self.time.as_millis() as u64 }
    }

    pub fn next_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    /// Goes on until the enforcer has nothing more to report.
    pub fn step(&mut self, mut inputs: Vec<Input>) -> Vec<Result<Option<Issued>, Denial>> {
        let mut replies = Vec::new();
        while !inputs.is_empty() {
            let effects = self.governor.step(std::mem::take(&mut inputs), self.now());
            replies.extend(effects.replies);
            self.job_goals.extend(effects.job_goals);
            for (id, line) in effects.orders.lines {
                self.lines.entry(id).or_default().push(line);
            }
            self.host_target = effects.orders.host.unwrap_or(self.host_target.clone());
            effects.finished.iter().for_each(|entry| self.history.add(entry));
            self.finished.extend(effects.finished);
            effects.changes.into_iter().for_each(|change| self.hear(change));
            for id in effects.orders.ended {
                self.targets.remove(&id);
                self.readings.remove(&id);
            }
            for target in effects.orders.targets {
                let id = target.record.origin.id;
                inputs.extend(
                    self.enforce(id, &target.goal).into_iter().map(|it| Input::Build(id, it)),
                );
                inputs.extend(self.restart_build(&target));
                self.targets.insert(id, target);
            }
        }
        self.check();
        replies
    }

    fn enforce(&mut self, id: Id, goal: &Goal) -> Vec<News> {
        let is_new = || self.governor.grant_view(id).unwrap().state == State::Waiting;
        match goal {
            Goal::Run(wanted) => {
                let is_new = is_new();
                self.readings.entry(id).or_default();
                let unused = wanted.left_groups.iter();
                let unused = unused.map(|it| News::GroupUnused(it.name.clone(), it.visit));
                unused.chain(is_new.then_some(News::Started)).collect()
            }
            Goal::Kill => vec![self.ending(id, Outcome::Stopped)],
            Goal::Join { .. } => vec![News::Ended(None)],
            Goal::Count if is_new() => vec![News::Started],
            Goal::Catch | Goal::Wait | Goal::Count => Vec::new(),
        }
    }

    fn restart_build(&mut self, Target { record, goal }: &Target) -> Vec<Input> {
        let retry = if let Goal::Run(wanted) = goal { wanted.restart } else { None };
        let old = record.origin.id;
        if retry.is_none() {
            return Vec::new();
        } else if self.refuses_restarts {
            return vec![Input::Build(old, News::CannotBeRestarted("it is a test".to_owned()))];
        }
        let (id, source) = (self.next_id(), record.origin.source);
        let workplace = record.origin.workplace.as_ref().map(|_| self.workplace());
        vec![
            Input::Arrived(Box::new(Origin {
                id,
                arrived: self.time,
                retry,
                ..record.origin.clone()
            })),
            Input::Build(
                id,
                News::Declared(Declaration { source, workplace, ..Declaration::default() }.into()),
            ),
            Input::Build(old, self.ending(old, Outcome::Restarted)),
        ]
    }

    pub fn space(&self) -> Space {
        let used: u64 = self.readings.values().flat_map(|it| it.disk_bytes).sum();
        Space { size: self.disk_bytes, free: self.disk_bytes.saturating_sub(used) }
    }

    pub fn workplace(&self) -> (Workplace, [Space; 2]) {
        let disks = [DISK_PATH; 2].map(str::to_owned);
        (Workplace { build_directory: "/build".into(), disks }, [self.space(); 2])
    }

    fn sample(&self) -> Input {
        let disks = [(DISK_PATH.to_owned(), self.space())].into();
        Input::Sampled(Readings { builds: self.readings.clone(), disks, ..Readings::default() })
    }

    fn hear(&mut self, change: Change) {
        match change {
            Change::Added(view) => drop(self.announced.insert(view.id, view)),
            Change::Updated(view) => assert!(self.announced.insert(view.id, view).is_some()),
            Change::Notice(id, line) => self.said.entry(id).or_default().push(line),
            Change::Removed(id) => {
                assert_eq!(self.announced.remove(&id).unwrap().state, State::Ended)
            }
        }
    }

    /// What holds after every step.
    fn check(&self) {
        let mut units = BTreeSet::new();
        assert!(self.targets.keys().eq(self.governor.builds.keys()));
        for (id, build) in &self.governor.builds {
            let target = &self.targets[id];
            assert_eq!(Some(target), self.governor.target(build).as_ref(), "it changed in silence");
            let Some(view) = self.governor.grant_view(*id) else { continue };
            assert_eq!(self.announced[id].state, view.state);
            assert!(
                view.state == State::Granted || !view.reason.is_empty(),
                "{id} waits for nothing"
            );
            if let Goal::Run(wanted) = &target.goal {
                assert!(!wanted.is_frozen || !view.reason.is_empty(), "{id} is frozen for nothing");
                let ticket = target.record.ticket.as_ref().unwrap();
                let has_no_cap = ticket.is_pooled() || ticket.waived.is_some();
                assert_eq!(wanted.limits.memory_bytes.is_none(), has_no_cap);
            }
            let held = target.record.holding.iter().flat_map(|holding| &holding.units);
            assert_eq!(held.clone().count() as u64, view.held.get("gpu"));
            assert!(
                held.into_iter().all(|unit| units.insert(&unit.key)),
                "a unit is granted twice"
            );
        }
    }

    /// The declared amounts of all grants, by their records.
    pub fn guaranteed(&self) -> Amounts {
        let mut sum = Amounts::default();
        for Target { record, .. } in self.targets.values() {
            let Some((ticket, holding)) = record.ticket.as_ref().zip(record.holding.as_ref())
            else {
                continue;
            };
            sum.add(&ticket.needs.base.counted());
            holding.groups.iter().for_each(|group| sum.add(&ticket.needs.groups[group].counted()));
        }
        sum
    }

    pub fn tell(&mut self, id: Id, news: News) {
        self.step(vec![Input::Build(id, news)]);
    }

    pub fn command(&mut self, caller: Caller, command: Command) -> Result<Option<Issued>, Denial> {
        self.step(vec![Input::Called(caller, Box::new(command))]).remove(0)
    }

    pub fn acquire(&mut self, caller: Caller, request: Request) -> Result<Id, Denial> {
        let id = self.next_id();
        let identity = ProcessIdentity { pid: id as u32, start_ticks: 0 };
        let process = Some(ClientProcess { identity, ..ClientProcess::default() });
        self.command(caller, Command::Acquire(id, request, process)).map(|_| id)
    }

    pub fn run(&mut self, name: &str, needs: &str) -> Id {
        self.acquire(ROOT, request(name, needs)).unwrap()
    }

    pub fn sandbox(&mut self, origin: Origin, declaration: Declaration) -> Id {
        let id = self.next_id();
        let process = Some(ProcessIdentity { pid: id as u32, start_ticks: 0 });
        let origin = Origin { id, process, source: Source::Nix, arrived: self.time, ..origin };
        self.step(vec![Input::Arrived(Box::new(origin))]);
        self.tell(id, News::Declared(Declaration { source: Source::Nix, ..declaration }.into()));
        id
    }

    /// It cannot be restarted.
    pub fn nix(&mut self, name: &str, needs: &str) -> Id {
        self.nix_of(0, name, needs)
    }

    pub fn nix_of(&mut self, user: u32, name: &str, needs: &str) -> Id {
        let (needs, restart_obstacle) = (vec![needs.to_owned()], Some("it is a test".to_owned()));
        let origin = Origin { name: name.to_owned(), ..Origin::default() };
        let user = Some(user);
        self.sandbox(origin, Declaration { needs, user, restart_obstacle, ..Default::default() })
    }

    pub fn reserve(&mut self, name: &str, needs: &str) -> Result<String, Denial> {
        let (id, request) =
            (self.next_id(), Request { lifetime: seconds(600), ..request(name, needs) });
        match self.command(ROOT, Command::Reserve(id, request, format!("{id:032}")))? {
            Some(Issued::Token(token)) => Ok(token),
            other => panic!("{other:?}"),
        }
    }

    pub fn set_offer(&mut self, amounts: &str, lifetime: Option<Duration>) {
        let amounts = vec![amounts.to_owned()];
        self.command(ROOT, Command::SetOffer(amounts, lifetime)).unwrap();
    }

    pub fn end(&mut self, id: Id, outcome: Outcome) {
        self.tell(id, self.ending(id, outcome));
    }

    fn ending(&self, id: Id, outcome: Outcome) -> News {
        let sample = |reading: &Reading| Sample {
            peak_bytes: reading.peak_bytes,
            build_directory_bytes: reading.disk_bytes[0],
            output_bytes: 1,
            vms: reading.most_vms,
            outcome,
            ..Sample::default()
        };
        News::Ended(self.readings.get(&id).map(|reading| Box::new((sample(reading), Vec::new()))))
    }

    /// Gives a package of Nix the history of one build that succeeded.
    pub fn learn(&mut self, package: &str, sample: Sample) {
        let sample =
            Sample { outcome: Outcome::Succeeded, cores: self.host.resources.cpu, ..sample };
        self.history.add(&Entry {
            package: package.into(),
            source: "nix".into(),
            sample,
            ..Entry::default()
        });
        self.step(vec![Input::HistoryLoaded(self.history.clone())]);
    }

    pub fn grow(&mut self, id: Id, bytes: u64) {
        let reading = self.readings.get_mut(&id).unwrap();
        (reading.resident, reading.peak_bytes) = (bytes, reading.peak_bytes.max(bytes));
    }

    /// Every build that is not frozen keeps one core busy meanwhile.
    pub fn pass(&mut self, time: Duration) {
        for id in self.runnable() {
            let demand = &mut self.readings.get_mut(&id).unwrap().cpu_demand;
            *demand = Some(demand.unwrap_or_default() + time);
        }
        self.idle(time);
    }

    pub fn idle(&mut self, time: Duration) {
        self.time += time;
        self.step(vec![self.sample(), Input::Tick]);
    }

    pub fn restart(&mut self) {
        let records = self.targets.values().map(|target| target.record.clone()).collect();
        let steering = self.host_target.steering.clone();
        self.governor = Governor::new(self.host.clone(), steering, records, self.now());
        self.announced.clear();
        self.host_target = HostTarget::default();
        let history = Input::HistoryLoaded(self.history.clone());
        self.step(vec![history, self.sample(), Input::Surveyed(self.host.clone()), Input::Tick]);
    }

    pub fn confinement(&self, id: Id) -> Option<&Confinement> {
        match &self.targets.get(&id)?.goal {
            Goal::Run(wanted) => Some(wanted),
            _ => None,
        }
    }

    pub fn is_running(&self, id: Id) -> bool {
        self.confinement(id).is_some()
    }

    pub fn runnable(&self) -> Vec<Id> {
        let ids = self.targets.keys().copied();
        ids.filter(|id| self.confinement(*id).is_some_and(|it| !it.is_frozen)).collect()
    }

    pub fn view(&self, id: Id) -> GrantView {
        self.governor.inspect(id, self.now()).unwrap()
    }

    pub fn last_said(&self, id: Id) -> &str {
        self.said[&id].last().unwrap()
    }
}
