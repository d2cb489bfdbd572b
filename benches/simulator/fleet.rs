//! Fifty unequal builders, each under a governor of its own, and a dispatcher that behaves as Nix.

use std::time::Duration;

use governor::dispatch::{Backlog, Candidate, Patience, Size, shortlist};
use governor::feature::{Amounts, GIB};
use governor::health::{Vitals, normalise_load};
use governor::history::Entry;
use governor::{HostView, Input, Request, Verdict};

use crate::bound::lower_bound;
use crate::governed::{Governed, History};
use crate::host::{Ended, Host, Setting};
use crate::workload::{self, Build, Machine};

/// How many there are of each, with its cores and GiB.
const MACHINES: [(usize, usize, u64); 4] = [(10, 16, 32), (15, 8, 16), (15, 4, 8), (10, 2, 4)];
const TICK: f64 = 0.5;
/// Nix's `build-poll-interval`, and that of an agent's look at the load.
const POLL: f64 = 5.0;
const LOAD_PERIOD: f64 = 60.0;

#[derive(Clone, Copy, PartialEq)]
enum Chooser {
    Hook,
    /// The builder with a free slot that has the fewest builds for its speed.
    Nix,
}

struct Builder<'a> {
    host: Host<'a>,
    agent: Governed,
    view: HostView,
    seems_free: bool,
    candidate: Option<Candidate>,
    sent: Backlog,
    load: f64,
}

struct Fleet<'a> {
    builds: &'a [Build],
    builders: Vec<Builder<'a>>,
    history: History,
    patience: Patience,
    /// By index: what history said of each build when it was sent.
    sizes: Vec<Size>,
    /// When builds passed, in order.
    ends: Vec<f64>,
    now: f64,
}

pub fn compare(seed: u64) {
    let each = |(count, cores, gibibytes)| {
        vec![Machine { cores, bytes: gibibytes * GIB, tick: TICK }; count]
    };
    let machines = MACHINES.map(each).concat();
    let cores: usize = machines.iter().map(|it| it.cores).sum();
    let builds = workload::generate_for_fleet(seed, cores, machines[0]);
    let earlier = workload::next_versions(&builds, seed);
    let play = |title: &str, builds: &[Build], history: History, chooser: Chooser| {
        let mut fleet = Fleet::new(builds, &machines, history);
        let (failures, bound) = (fleet.run(chooser), lower_bound(builds, &machines));
        let [all, most] = [fleet.now, fleet.ends[builds.len() * 99 / 100]].map(|it| it / bound);
        println!(
            "=> fleet {seed}, {title}, over a bound of {bound:.0} s: {all:.3} (99% by {most:.3}, {failures} tries failed)"
        );
        fleet.history
    };
    let history = play("first sight", &earlier, History::default(), Chooser::Hook);
    play("with history", &builds, history.clone(), Chooser::Hook);
    play("Nix's own choice", &builds, history, Chooser::Nix);
}

impl<'a> Fleet<'a> {
    fn new(builds: &'a [Build], machines: &[Machine], history: History) -> Self {
        let builder = |machine: &Machine| Builder {
            host: Host::new(builds, *machine, Setting { builds: usize::MAX, jobs: machine.cores }),
            agent: Governed::new(*machine, history.clone()),
            view: HostView::default(),
            seems_free: false,
            candidate: None,
            sent: Backlog::default(),
            load: 0.0,
        };
        let (builders, sizes) =
            (machines.iter().map(builder).collect(), vec![Size::default(); builds.len()]);
        Self {
            builds,
            builders,
            history,
            patience: Patience::default(),
            sizes,
            ends: Vec::new(),
            now: 0.0,
        }
    }

    /// Returns how many tries failed. Each of those is submitted again.
    fn run(&mut self, chooser: Chooser) -> usize {
        let mut unsent = Vec::from_iter(self.builds.iter().map(|it| it.arrives).enumerate());
        let (mut is_built, mut failures) = (vec![false; self.builds.len()], 0);
        while self.ends.len() < self.builds.len() {
            assert!(self.now < 1e6, "the builds have stopped ending");
            self.builders.iter_mut().for_each(Builder::catch_up);
            self.share_history();
            unsent.retain_mut(|(index, due)| {
                if self.now < *due || !self.builds[*index].inputs.iter().all(|it| is_built[*it]) {
                    return true;
                }
                *due = self.now + POLL;
                !self.send(*index, chooser)
            });
            self.now += TICK;
            for builder in &mut self.builders {
                for Ended { index, is_lost, .. } in builder.tick() {
                    builder.sent.remove(
                        self.sizes[index],
                        builder.view.rate(1.0),
                        Duration::from_secs_f64(self.now),
                    );
                    is_built[index] = !is_lost;
                    self.ends.extend((!is_lost).then_some(self.now));
                    failures += usize::from(is_lost);
                    unsent.extend(is_lost.then_some((index, self.now + POLL)));
                }
            }
        }
        self.builders.iter_mut().for_each(Builder::catch_up);
        self.share_history();
        failures
    }

    fn share_history(&mut self) {
        for from in 0..self.builders.len() {
            for entry in std::mem::take(&mut self.builders[from].agent.finished) {
                self.history.add(&entry);
                // Only the next try of a build can use it in this run.
                let others = self.builders.iter_mut().enumerate().filter(|(at, _)| *at != from);
                for (_, other) in others.filter(|_| !entry.sample.is_complete()) {
                    other.agent.history.add(&entry);
                    other.agent.inputs.push(Input::Learned(vec![Entry {
                        learned_from: from.to_string(),
                        ..entry.clone()
                    }]));
                }
            }
        }
    }

    fn send(&mut self, index: usize, chooser: Chooser) -> bool {
        let (name, now) = (&self.builds[index].name, Duration::from_secs_f64(self.now));
        self.sizes[index] = Size::of(name, &self.history.recent);
        let chosen = match chooser {
            Chooser::Hook => self.choose(index, now),
            Chooser::Nix => {
                let free = self
                    .builders
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| it.sent.builds < it.most_jobs());
                free.min_by_key(|(_, it)| it.sent.builds).map(|(at, _)| at)
            }
        };
        let Some(builder) = chosen.map(|at| &mut self.builders[at]) else { return false };
        builder.sent.add(self.sizes[index], builder.view.rate(1.0), now);
        builder.agent.submit(index, None, &builder.host);
        builder.catch_up();
        true
    }

    /// As `fleet serve` does.
    fn choose(&mut self, index: usize, now: Duration) -> Option<usize> {
        let (name, size) = (&self.builds[index].name, self.sizes[index]);
        let tolerance = self.patience.tolerance(name, now);
        let request =
            Request { name: Some(name.clone()), is_derivation: true, ..Request::default() };
        let candidates = Vec::from_iter(self.builders.iter().filter_map(|it| it.candidate.clone()));
        let list = shortlist(&candidates, size, tolerance, now);
        let has_room = |it: &Builder<'_>| {
            it.seems_free && it.agent.governor.fits(&request) == Ok(Verdict::Now)
        };
        list.suited.into_iter().find(|at| has_room(&self.builders[*at])).or_else(|| {
            list.lines
                .first()
                .copied()
                .inspect(|at| self.builders[*at].sent.last_queued = Some(now))
        })
    }
}

impl Builder<'_> {
    fn most_jobs(&self) -> u32 {
        self.host.machine.cores as u32
    }

    fn catch_up(&mut self) {
        self.agent.step(&mut self.host);
        self.view = self.agent.governor.host_view();
        let lack = self.view.lack_of_room(&Amounts::default(), self.most_jobs(), self.sent.builds);
        self.seems_free = lack.is_none();
        self.candidate = Some(Candidate::new(&self.view, 1.0, self.most_jobs(), self.sent));
    }

    fn tick(&mut self) -> Vec<Ended> {
        if self.host.now % POLL == 0.0 {
            let runnable: usize = self.host.running.values().map(|run| run.runnable()).sum();
            self.load += (runnable as f64 - self.load) * (1.0 - (-POLL / LOAD_PERIOD).exp());
            let load = normalise_load(self.load, self.host.machine.cores);
            self.agent.inputs.push(Input::VitalsRead(Vitals {
                load,
                free_disk: u64::MAX,
                ..Vitals::default()
            }));
        }
        self.host.tick(Some(&mut self.agent))
    }
}
