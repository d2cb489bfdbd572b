//! The real governor, driven through the same entry as the agent's loop drives it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use governor::config::Config;
use governor::feature::MEM;
use governor::history::{Entry, Recent, Sample};
use governor::{
    Declaration, Goal, Governor, Id, Input, MemoryKill, News, Now, Origin, ProcessIdentity,
    Reading, Readings, Resources, Source, Steering,
};

use crate::host::{CORES, Host, MEMORY};
use crate::policies::{Policy, STEP_SECONDS};
use crate::workload::Build;

pub struct Governed {
    governor: Governor,
    /// The index of each build that has been submitted, by its id.
    indices: Vec<usize>,
    running: BTreeMap<usize, Id>,
    pause: Duration,
}

impl Governed {
    pub fn new() -> Self {
        let mut config = Config::default();
        config.features.set(MEM, Some(MEMORY));
        let (cores, cpu) = ((0..CORES as u32).collect(), CORES as u64);
        let resources = Resources { cores, cpu, memory_bytes: MEMORY, tasks: 1 << 22 };
        let host = Arc::new(governor::Host { config, resources, ..Default::default() });
        let governor = Governor::new(host, Steering::default(), Vec::new(), Now::default());
        Self { governor, indices: Vec::new(), running: BTreeMap::new(), pause: Duration::ZERO }
    }

    /// Does as the enforcer would, until there is no more to report.
    fn step(&mut self, mut inputs: Vec<Input>, host: &mut Host<'_>) {
        let awake = Duration::from_secs_f64(host.now);
        let now = Now { awake, uptime: awake, unix_ms: awake.as_millis() as u64 };
        while !inputs.is_empty() {
            let effects = self.governor.step(std::mem::take(&mut inputs), now);
            self.pause = effects.sampling.map_or(self.pause, |it| it.pause.unwrap_or_default());
            for target in effects.orders.targets {
                let id = target.record.origin.id;
                let index = self.indices[id as usize];
                match target.goal {
                    Goal::Catch | Goal::Wait => {}
                    Goal::Run(wanted) => {
                        if self.running.insert(index, id).is_none() {
                            host.start(index);
                            inputs.push(Input::Build(id, News::Started));
                        }
                        host.running.entry(index).and_modify(|run| {
                            run.is_frozen = wanted.is_frozen;
                            run.kill_limit = wanted.kill_limit.map(|bytes| bytes as f64);
                        });
                    }
                    other => panic!("unexpected {other:?}"),
                }
            }
        }
    }
}

impl Policy for Governed {
    const TRIES_AGAIN: bool = true;

    fn learn(&mut self, builds: &[Build]) {
        let mut history = Recent::default();
        for (index, build) in builds.iter().enumerate() {
            let Some(sample) = build.history else { continue };
            let (package, source) = (format!("p{index}"), Source::Nix.name().to_owned());
            history.add(&Entry {
                package,
                source,
                sample,
                ended_ms: index as u64,
                ..Entry::default()
            });
        }
        self.governor.step([Input::HistoryLoaded(history)], Now::default());
    }

    fn submit(&mut self, index: usize, host: &mut Host<'_>) {
        let (id, source) = (self.indices.len() as Id, Source::Nix);
        self.indices.push(index);
        let process = Some(ProcessIdentity { pid: id as u32, start_ticks: 0 });
        let (name, arrived) = (format!("p{index}"), Duration::from_secs_f64(host.now));
        let origin = Origin { id, name, source, arrived, process, ..Origin::default() };
        let declared = News::Declared(Declaration { source, ..Declaration::default() });
        self.step(vec![Input::Arrived(Box::new(origin)), Input::Build(id, declared)], host);
    }

    fn ended(&mut self, index: usize, killed_at: Option<f64>, host: &mut Host<'_>) {
        let Some(id) = self.running.remove(&index) else { return };
        let peak_bytes = killed_at.map(|bytes| bytes as u64);
        let kill = peak_bytes.map(|peak_bytes| MemoryKill { peak_bytes, ..MemoryKill::default() });
        let used =
            peak_bytes.map(|peak_bytes| (Sample { peak_bytes, ..Sample::default() }, Vec::new()));
        let news = kill.map(News::OutOfMemory).into_iter().chain([News::Ended(used.map(Box::new))]);
        self.step(news.map(|news| Input::Build(id, news)).collect(), host);
    }

    fn look(&mut self, host: &mut Host<'_>) -> f64 {
        let builds = host.running.iter().map(|(index, run)| {
            let resident = host.memory_of(*index) as u64;
            let cpu_demand = Some(Duration::from_secs_f64(run.demand));
            (self.running[index], Reading { resident, cpu_demand, ..Reading::default() })
        });
        let readings = Readings { builds: builds.collect(), ..Readings::default() };
        self.step(vec![Input::Sampled(readings)], host);
        self.pause.as_secs_f64().max(STEP_SECONDS)
    }
}
