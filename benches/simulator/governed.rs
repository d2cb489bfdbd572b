//! The real governor, driven through the same entry as the agent's loop drives it. This stands in
//! for the sampler, the enforcer, the holder and the store of history.
//!
//! Every move is played but swapping.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use governor::config::Config;
use governor::feature::MEM;
use governor::history::{Entry, JobSample, Key, Outcome, Recent, Sample};
use governor::scheduler::{Birth, JobGoal, JobReading};
use governor::{
    Declaration, Effects, Goal, Governor, Id, Input, JobNews, MemoryKill, News, Now, Origin,
    ProcessIdentity, Reading, Readings, Resources, Retry, Source, Steering,
};

use crate::host::Host;
use crate::run::{Event, Run};
use crate::workload::Machine;

/// As the sampler's.
const CPU_INTERVAL: f64 = 0.48;

#[derive(Clone, Default)]
pub struct History {
    pub recent: Recent,
    jobs: BTreeMap<Key, Vec<JobSample>>,
}

impl History {
    pub fn add(&mut self, entry: &Entry) {
        self.recent.add(entry);
        self.jobs.extend(entry.key().map(|key| (key, entry.jobs.clone())));
    }
}

pub struct Governed {
    pub governor: Governor,
    pub history: History,
    /// Those that a dispatcher has yet to take.
    pub finished: Vec<Entry>,
    /// The CPU time that rewinds and restarts have thrown away.
    pub wasted_seconds: f64,
    pub restarts: usize,
    /// Each second, if they are wanted.
    pub forecasts: Option<Vec<(f64, Option<u64>)>>,
    /// By id: the index of the build that it is a try of. And by index, its latest.
    indices: Vec<usize>,
    ids: BTreeMap<usize, Id>,
    pub inputs: Vec<Input>,
    meters: BTreeMap<usize, Meter>,
    /// The build of each job.
    owners: BTreeMap<u32, usize>,
    pause: f64,
    last_sample: f64,
}

#[derive(Default)]
struct Meter {
    started: f64,
    sample: Sample,
    reading: Reading,
    /// When its CPU time was last read, and what that was in all and outside its jobs.
    last_cpu: (f64, f64, f64),
}

impl Governed {
    pub fn new(machine: Machine, history: History) -> Self {
        let mut config = Config::default();
        config.features.set(MEM, Some(machine.bytes));
        let (cores, cpu) = ((0..machine.cores as u32).collect(), machine.cores as u64);
        let resources = Resources {
            cores,
            cpu,
            memory_bytes: machine.bytes,
            tasks: 1 << 22,
            ..Resources::default()
        };
        let host = Arc::new(governor::Host { config, resources, ..Default::default() });
        let governor = Governor::new(host, Steering::default(), Vec::new(), Now::default());
        let inputs = vec![Input::HistoryLoaded(history.recent.clone())];
        let (wasted_seconds, restarts, indices, ids) = Default::default();
        let (meters, owners, pause, last_sample) = Default::default();
        Self {
            governor,
            history,
            finished: Vec::new(),
            wasted_seconds,
            restarts,
            forecasts: None,
            indices,
            ids,
            inputs,
            meters,
            owners,
            pause,
            last_sample,
        }
    }

    pub fn submit(&mut self, index: usize, retry: Option<Retry>, host: &Host<'_>) {
        let (id, source, name) =
            (self.indices.len() as Id, Source::Nix, host.builds[index].name.clone());
        self.indices.push(index);
        self.ids.insert(index, id);
        let (process, arrived) = (Some(identity(id as u32)), Duration::from_secs_f64(host.now));
        let origin = Origin { id, name, source, arrived, process, retry, ..Origin::default() };
        let declared = News::Declared(Declaration { source, ..Declaration::default() }.into());
        self.inputs.extend([Input::Arrived(Box::new(origin)), Input::Build(id, declared)]);
    }

    pub fn hear(&mut self, events: &[(usize, Event)], host: &Host<'_>) {
        for (index, event) in events {
            let (pid, news) = match *event {
                Event::Born(pid) => {
                    let process = &host.running[index].processes[&pid];
                    let (call, can_repeat, parent) =
                        (process.job.call.clone(), process.job.can_repeat, process.parent);
                    let birth = Birth {
                        process: identity(pid),
                        call,
                        parent,
                        has_deadline: false,
                        can_repeat,
                    };
                    self.owners.insert(pid, *index);
                    (pid, JobNews::Born(self.ids[index], Box::new(birth)))
                }
                Event::Ended(pid) => {
                    self.owners.remove(&pid);
                    (pid, JobNews::Ended)
                }
            };
            self.inputs.push(Input::Job(pid, news));
        }
    }

    pub fn end(&mut self, index: usize, is_killed: bool, host: &Host<'_>) {
        let (id, sample) = (self.ids[&index], self.conclude(index, Outcome::Succeeded, host));
        let kill = is_killed
            .then(|| MemoryKill { peak_bytes: sample.peak_bytes, ..MemoryKill::default() });
        let ended = News::Ended(Some(Box::new((sample, Vec::new()))));
        let news = kill.map(News::OutOfMemory).into_iter().chain([ended]);
        self.inputs.extend(news.map(|news| Input::Build(id, news)));
    }

    fn restart(&mut self, index: usize, retry: Retry, host: &mut Host<'_>) {
        let (id, sample) = (self.ids[&index], self.conclude(index, Outcome::Restarted, host));
        self.wasted_seconds += host.running.remove(&index).unwrap().cpu;
        self.restarts += 1;
        self.submit(index, Some(retry), host);
        self.inputs.push(Input::Build(id, News::Ended(Some(Box::new((sample, Vec::new()))))));
    }

    fn conclude(&mut self, index: usize, outcome: Outcome, host: &Host<'_>) -> Sample {
        let Meter { started, sample, .. } = self.meters.remove(&index).unwrap_or_default();
        let (duration, cpu) = (host.now - started, host.running[&index].cpu);
        Sample {
            duration_ms: (duration * 1000.0) as u64,
            cpu_ms: (cpu * 1000.0) as u64,
            outcome,
            ..sample
        }
    }

    /// Goes on until there is no more to report.
    pub fn step(&mut self, host: &mut Host<'_>) {
        if host.now >= self.last_sample + self.pause - 1e-6 {
            self.sample(host);
        }
        let awake = Duration::from_secs_f64(host.now);
        let now = Now { awake, uptime: awake, unix_ms: awake.as_millis() as u64 };
        while !self.inputs.is_empty() {
            let effects = self.governor.step(std::mem::take(&mut self.inputs), now);
            self.carry_out(effects, host);
        }
        if let Some(made) = self.forecasts.as_mut().filter(|it| host.now >= it.len() as f64) {
            made.push((host.now, self.governor.status(now).seconds_left));
        }
    }

    fn carry_out(&mut self, effects: Effects, host: &mut Host<'_>) {
        if let Some(sampling) = effects.sampling {
            let pauses = sampling.pause.into_iter().chain(sampling.sample_pause);
            self.pause = pauses.min().map_or(1.0, |pause| pause.as_secs_f64());
        }
        effects.finished.iter().for_each(|entry| self.history.add(entry));
        self.finished.extend(effects.finished);
        for (id, key) in effects.wanted_jobs {
            self.inputs.push(Input::Build(id, News::JobsRecalled(self.history.jobs[&key].clone())));
        }
        for target in effects.orders.targets {
            let (id, Goal::Run(wanted)) = (target.record.origin.id, target.goal) else { continue };
            let index = self.indices[id as usize];
            if let Some(retry) = wanted.restart {
                self.restart(index, retry, host);
                continue;
            } else if !host.running.contains_key(&index) {
                host.start(index);
                self.meters.insert(
                    index,
                    Meter { started: host.now, last_cpu: (host.now, 0.0, 0.0), ..Meter::default() },
                );
                self.inputs.push(Input::Build(id, News::Started));
            }
            let run = host.running.get_mut(&index).unwrap();
            (run.is_frozen, run.kill_limit) =
                (wanted.is_frozen, wanted.kill_limit.map(|it| it as f64));
        }
        for (ProcessIdentity { pid, .. }, goal) in effects.job_goals {
            let run = self.owners.get(&pid).and_then(|index| host.running.get_mut(index));
            let Some(process) = run.and_then(|run| run.processes.get_mut(&pid)) else { continue };
            process.is_held = goal != JobGoal::Run;
            if goal == JobGoal::Rewind {
                let can =
                    process.job.children.first().is_none_or(|(start, _)| process.progress < *start);
                self.wasted_seconds +=
                    if can { std::mem::take(&mut process.progress) } else { 0.0 };
                let cpu_time = can.then(|| Duration::from_secs_f64(process.cpu));
                self.inputs.push(Input::Job(pid, JobNews::Rewound(cpu_time)));
            }
        }
    }

    fn sample(&mut self, host: &Host<'_>) {
        let mut readings = Readings::default();
        for (index, run) in &host.running {
            readings.builds.insert(
                self.ids[index],
                self.meters.entry(*index).or_default().read(run, host.now),
            );
            readings.jobs.extend(run.processes.iter().map(|(pid, process)| {
                let (bytes, cpu_time) =
                    (process.bytes() as u64, Duration::from_secs_f64(process.cpu));
                (*pid, JobReading { bytes, cpu_time, is_asleep: process.has_child })
            }));
        }
        self.inputs.push(Input::Sampled(readings));
        self.last_sample = host.now;
    }
}

impl Meter {
    fn read(&mut self, run: &Run<'_>, now: f64) -> Reading {
        let (resident, floor, (then, cpu, floor_cpu)) =
            (run.bytes() as u64, run.floor() as u64, self.last_cpu);
        self.sample.peak_bytes = self.sample.peak_bytes.max(resident);
        self.sample.floor_bytes = self.sample.floor_bytes.max(floor);
        let (in_jobs, peak_bytes) = (resident - floor, self.sample.peak_bytes);
        self.reading = Reading { resident, in_jobs, peak_bytes, cpu_demand: None, ..self.reading };
        if now >= then + CPU_INTERVAL {
            self.reading.cores = (run.cpu - cpu) / (now - then);
            self.reading.floor_cores = (run.floor_cpu - floor_cpu) / (now - then);
            self.reading.cpu_time = Duration::from_secs_f64(run.cpu);
            self.reading.cpu_demand = Some(Duration::from_secs_f64(run.demand));
            self.last_cpu = (now, run.cpu, run.floor_cpu);
        }
        self.reading
    }
}

fn identity(pid: u32) -> ProcessIdentity {
    ProcessIdentity { pid, start_ticks: 0 }
}
