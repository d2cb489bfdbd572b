//! Building one batch in one way.

use std::fmt;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use test_kit::forecast::Forecasts;

use crate::agent::Agent;
use crate::catalogue::{Package, package};
use crate::limit::Limit;
use crate::sources::{self, Outputs};

/// A batch that thrashes for this long has lost its builds.
const PATIENCE: Duration = Duration::from_secs(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    /// Nix's `max-jobs` and `cores`.
    Fixed {
        builds: usize,
        jobs: usize,
    },
    /// A build for each core, each with `-l`.
    LoadLimit,
    /// A build for each core. Debian 12's ninja cannot take part, and gets a job for each core.
    SharedJobserver,
    FirstSight,
    WithHistory,
}

/// The seconds that a batch took, and the builds that failed.
type Outcome = (f64, Vec<&'static str>);

#[derive(Clone)]
pub struct Run {
    pub seconds: f64,
    /// Without the agent's, and what rewinds have thrown away.
    pub cpu_seconds: f64,
    pub lost: Vec<&'static str>,
    pub outputs: Outputs,
    pub rewinds: usize,
    pub forecasts: Forecasts,
}

pub fn cores() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

impl fmt::Display for Contender {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed { builds, jobs } => out.pad(&format!("{builds} of -j{jobs}")),
            Self::LoadLimit => out.pad("make -l"),
            Self::SharedJobserver => out.pad("one jobserver"),
            Self::FirstSight => out.pad("first sight"),
            Self::WithHistory => out.pad("with history"),
        }
    }
}

impl Contender {
    pub fn is_governed(self) -> bool {
        matches!(self, Self::FirstSight | Self::WithHistory)
    }

    /// Whether that run stands for those in less memory. A peer that has lost would lose again, and
    /// one job at a time is given the benefit of the doubt.
    pub fn is_settled(self, run: &Run) -> bool {
        self == Self::Fixed { builds: 1, jobs: 1 } || !self.is_governed() && !run.lost.is_empty()
    }

    /// `WithHistory` has what the last `FirstSight` learnt.
    pub fn build(self, names: &[&'static str], mebibytes: u64) -> Run {
        let packages: Vec<&Package> = names.iter().map(|name| package(name)).collect();
        packages.iter().for_each(|package| package.unpack());
        let cpu_before = cpu_seconds_of_children();
        let mut made: Vec<(f64, Option<u64>)> = Vec::new();
        let ((seconds, lost), of_agent) = match self.is_governed() {
            true => self.under_agent(&packages, mebibytes, &mut made),
            false => (self.under_limit(&packages, &Limit::new(mebibytes)), 0.0),
        };
        let log = |name: &&str| std::fs::read(sources::directory().join(format!("{name}.log")));
        let logs = names.iter().flat_map(log).flatten().collect::<Vec<u8>>();
        let logs = String::from_utf8_lossy(&logs);
        let rewinds = logs.split("will begin again after ").skip(1);
        let rewinds: Vec<f64> =
            rewinds.flat_map(|rest| rest.split(' ').next()?.parse().ok()).collect();
        Run {
            seconds,
            cpu_seconds: cpu_seconds_of_children()
                - cpu_before
                - of_agent
                - rewinds.iter().sum::<f64>(),
            lost,
            outputs: packages.iter().flat_map(|package| package.outputs()).collect(),
            rewinds: rewinds.len(),
            forecasts: Forecasts { made, end: seconds },
        }
    }

    fn under_limit(self, packages: &[&'static Package], limit: &Limit) -> Outcome {
        let (cores, launcher) = (cores(), limit.launcher());
        let (reader, writer) = rustix::pipe::pipe().unwrap();
        let (builds, jobs) = match self {
            Self::Fixed { builds, jobs } => (builds, format!("-j{jobs}")),
            Self::LoadLimit => (cores, format!("-j{cores} -l{cores}")),
            _ => (cores, format!("-j{cores}")),
        };
        let mut tokens = std::fs::File::from(writer);
        let flags = format!("-j --jobserver-auth={},{}", number_of(&reader), number_of(&tokens));
        // Each build has one job that needs no token, so a token is added as each core loses its build.
        let mut spare = cores.saturating_sub(packages.len());
        let mut ended: usize = 0;
        let start = |package: &Package| {
            let is_shared = self == Self::SharedJobserver;
            let mut command = package.command(&launcher, if is_shared { "" } else { &jobs }, &jobs);
            command.envs(is_shared.then_some(("MAKEFLAGS", &flags)));
            command
        };
        let on_end = || {
            ended += 1;
            spare += usize::from(ended + cores > packages.len());
            tokens.write_all(&vec![b'+'; std::mem::take(&mut spare)]).unwrap();
        };
        build_all(packages, builds, start, on_end, |_| {})
    }

    /// With as many job slots as `setup` gives. Also returns the agent's own CPU time.
    fn under_agent(
        self,
        packages: &[&'static Package],
        mebibytes: u64,
        forecasts: &mut Vec<(f64, Option<u64>)>,
    ) -> (Outcome, f64) {
        let history = sources::directory().join("history");
        if self == Self::FirstSight {
            let _ = std::fs::remove_dir_all(&history);
        }
        let file = history.join("history.sqlite");
        let agent =
            Agent::start("agent", &format!("features = 'mem:{mebibytes}M'\nhistory = {file:?}"));
        let slots = governor::job_slots(cores() as u64) as usize;
        let look = |second: f64| {
            if self == Self::WithHistory && second >= forecasts.len() as f64 {
                forecasts.push((second, agent.seconds_left()));
            }
        };
        let outcome = build_all(packages, slots, |package| agent.command(package), || {}, look);
        let cpu_seconds = agent.cpu_seconds();
        agent.stop();
        (outcome, cpu_seconds)
    }
}

/// It gives up at the first loss, which settles the matter.
fn build_all(
    packages: &[&'static Package],
    at_once: usize,
    start: impl Fn(&Package) -> Command,
    mut on_end: impl FnMut(),
    mut look: impl FnMut(f64),
) -> Outcome {
    let (began, mut line) = (Instant::now(), packages.iter());
    let (mut running, mut lost) = (Vec::<(&str, Child)>::new(), Vec::<&str>::new());
    loop {
        let next = line.by_ref().take(at_once - running.len());
        running.extend(next.map(|it| (it.name, start(it).process_group(0).spawn().unwrap())));
        lost.extend((began.elapsed() > PATIENCE).then(|| running[0].0));
        if running.is_empty() || !lost.is_empty() {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
        look(began.elapsed().as_secs_f64());
        running.retain_mut(|(name, build)| {
            let Some(status) = build.try_wait().unwrap() else { return true };
            lost.extend((!status.success()).then_some(*name));
            on_end();
            false
        });
    }
    for (_, mut build) in running {
        let _ = kill_process_group(Pid::from_child(&build), Signal::KILL);
        build.wait().unwrap();
    }
    (began.elapsed().as_secs_f64(), lost)
}

fn number_of(descriptor: &impl std::os::fd::AsRawFd) -> i32 {
    descriptor.as_raw_fd()
}

fn cpu_seconds_of_children() -> f64 {
    let stat = procfs::process::Process::myself().unwrap().stat().unwrap();
    (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64
}
