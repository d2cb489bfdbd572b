//! The builds: recorded packages, as they are or scaled up, with their order and their arrivals.
//!
//! A host gets five small packages for each core, and a few large ones that have most of the work.
//! `cargo bench --bench packages -- record` writes the recordings. History is of an earlier version,
//! whose jobs differ a little in size and length.

use fastrand::Rng;
use governor::feature::{GIB, MIB};
use governor::tool::Call;
use test_kit::recording::{BATCHES, Recording};

/// A compiler that is quicker than this is a configure script's, and is not multiplied.
const LEAST_SECONDS_TO_COPY: f64 = 0.1;
/// Published peaks in GiB of one compile, and of the largest link: LLVM, Chromium, WebKitGTK and Firefox.
const LARGE_PACKAGES: [(f64, [f64; 2]); 4] =
    [(1.2, [3.0, 15.0]), (2.6, [3.0, 10.0]), (3.0, [3.0, 6.0]), (2.0, [3.0, 6.0])];
const LARGE_RECORDINGS: [&str; 3] = ["libjsoncpp", "spdlog", "ninja-build"];
const FLEET_STRETCH: f64 = 8.0;

#[derive(Clone, Copy)]
pub struct Machine {
    pub cores: usize,
    pub bytes: u64,
    /// The seconds by which time moves.
    pub tick: f64,
}

#[derive(Clone, Default)]
pub struct Build {
    pub name: String,
    pub arrives: f64,
    /// The builds that it needs, by index.
    pub inputs: Vec<usize>,
    pub jobs: Vec<Job>,
    /// What it does outside its jobs, after the last has started.
    pub last_work: Work,
    /// What its build system has while it waits.
    pub idle_bytes: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub seconds: f64,
    pub bytes: f64,
}

#[derive(Clone, Default)]
pub struct Job {
    pub call: Call,
    pub can_repeat: bool,
    /// It starts once every job of a rank up to `after` has ended.
    pub after: usize,
    pub rank: usize,
    pub work_before: Work,
    pub seconds: f64,
    /// After each equal part of its CPU time.
    pub bytes: Vec<f64>,
    /// It waits for each in turn, once it has had that much CPU time.
    pub children: Vec<(f64, Job)>,
}

impl Job {
    pub fn bytes_after(&self, seconds: f64) -> f64 {
        let parts =
            (seconds / self.seconds * self.bytes.len() as f64).min(self.bytes.len() as f64 - 1e-9);
        let (part, before) =
            (parts as usize, (parts as usize).checked_sub(1).map_or(0.0, |it| self.bytes[it]));
        before + (self.bytes[part] - before) * parts.fract()
    }

    pub fn peak(&self) -> f64 {
        self.bytes[self.bytes.len() - 1]
    }

    /// With its children.
    pub fn family(&self) -> Vec<&Job> {
        [self]
            .into_iter()
            .chain(self.children.iter().flat_map(|(_, child)| child.family()))
            .collect()
    }

    fn scale(&mut self, size: f64, length: f64) {
        self.bytes.iter_mut().for_each(|bytes| *bytes *= size);
        self.seconds *= length;
        for (start, child) in &mut self.children {
            *start *= length;
            child.scale(size, length);
        }
    }
}

pub fn recorded(name: &str) -> Build {
    let recording = Recording::read(name);
    let work = |ms: u64, mib: u64| Work { seconds: ms as f64 / 1000.0, bytes: (mib * MIB) as f64 };
    let mut jobs: Vec<Job> = Vec::from_iter(recording.jobs.iter().map(|job| Job {
        call: Call { program: job.program.clone(), output: job.output.clone() },
        can_repeat: job.can_repeat,
        after: job.after,
        rank: job.end_rank,
        work_before: work(job.other_ms, job.floor_mib),
        seconds: job.cpu_ms as f64 / 1000.0,
        bytes: job.mib.iter().map(|mib| (mib * MIB) as f64).collect(),
        children: Vec::new(),
    }));
    for (index, job) in recording.jobs.iter().enumerate().rev() {
        if let Some((parent, start_ms)) = job.parent {
            let child = jobs.remove(index);
            jobs[parent].work_before.seconds += child.work_before.seconds;
            jobs[parent].children.insert(0, (start_ms as f64 / 1000.0, child));
        }
    }
    let last_work = work(recording.other_ms, recording.floor_mib);
    let mut floors: Vec<u64> = recording.jobs.iter().map(|job| job.floor_mib).collect();
    floors.sort_unstable();
    let idle_bytes = (floors[floors.len() / 2] * MIB) as f64;
    Build { name: name.to_owned(), jobs, last_work, idle_bytes, ..Build::default() }
}

/// About a quarter of an hour of work, most of it in a few large packages.
pub fn generate(seed: u64, machine: Machine) -> Vec<Build> {
    let large_count = 2 + machine.cores / 8;
    let seconds_each = 700.0 * machine.cores as f64 / large_count as f64;
    mix(seed, 5 * machine.cores, &vec![seconds_each; large_count], machine)
}

/// Over an hour of work for a fleet, whose `largest` machine can build any of it. Every job is
/// longer, so that there are not too many to play.
pub fn generate_for_fleet(seed: u64, cores: usize, largest: Machine) -> Vec<Build> {
    let mut random = Rng::with_seed(seed);
    let large =
        Vec::from_iter((0..cores / 6).map(|_| log_normal(&mut random, 800.0, 0.7).min(2500.0)));
    let mut builds = mix(seed, 10 * cores, &large, largest);
    for build in &mut builds {
        build.last_work.seconds *= FLEET_STRETCH;
        for job in &mut build.jobs {
            job.scale(1.0, FLEET_STRETCH);
            job.work_before.seconds *= FLEET_STRETCH;
        }
    }
    builds
}

/// `large_seconds` has the CPU time of each large package.
fn mix(seed: u64, small_count: usize, large_seconds: &[f64], machine: Machine) -> Vec<Build> {
    let mut random = Rng::with_seed(seed);
    let names = BATCHES.iter().flat_map(|batch| batch.packages);
    let plain: Vec<Build> = names.map(|name| recorded(name)).collect();
    let mut builds = Vec::from_iter((0..small_count).map(|_| {
        let copies = log_normal(&mut random, 1.5, 0.8).ceil() as usize;
        widened(&plain[random.usize(..plain.len())], copies, &mut random)
    }));
    builds.extend(large_seconds.iter().map(|seconds| large(*seconds, machine, &mut random)));
    random.shuffle(&mut builds);
    for (index, build) in builds.iter_mut().enumerate() {
        build.name = format!("{}{index}x", build.name);
        build.arrives = if random.u8(..3) == 0 { 0.0 } else { 200.0 * random.f64() };
        build.inputs = (0..random.usize(..3).min(index)).map(|_| random.usize(..index)).collect();
        build.inputs.retain(|_| random.bool());
    }
    builds
}

/// Each job is a little larger or smaller than in history.
pub fn next_versions(builds: &[Build], seed: u64) -> Vec<Build> {
    let (mut builds, mut random) = (builds.to_vec(), Rng::with_seed(!seed));
    for job in builds.iter_mut().flat_map(|build| &mut build.jobs) {
        job.scale(log_normal(&mut random, 1.0, 0.02), log_normal(&mut random, 1.0, 0.1));
    }
    builds
}

fn large(seconds: f64, machine: Machine, random: &mut Rng) -> Build {
    let (compile, [least_link, most_link]) = LARGE_PACKAGES[random.usize(..LARGE_PACKAGES.len())];
    let mut build = recorded(LARGE_RECORDINGS[random.usize(..LARGE_RECORDINGS.len())]);
    let factor = compile * GIB as f64 / build.jobs.iter().map(Job::peak).fold(0.0, f64::max);
    let compiles = build.jobs.iter_mut().filter(|job| is_copied(job));
    let each: f64 = compiles.map(|job| (job.scale(factor, factor), job.seconds).1).sum();
    let mut build = widened(&build, (seconds / each).ceil() as usize, random);
    let gibibytes = least_link + (most_link - least_link) * random.f64();
    let peak = (gibibytes * GIB as f64).min(machine.bytes as f64 * 0.75);
    build.jobs.push(Job {
        call: Call { program: "ld.bfd".into(), output: "everything".into() },
        can_repeat: random.bool(),
        after: usize::MAX - 1,
        rank: usize::MAX,
        seconds: 4.0 * peak / GIB as f64,
        bytes: [0.4, 0.7, 0.9, 1.0].map(|part| part * peak).into(),
        ..Job::default()
    });
    build
}

fn is_copied(job: &Job) -> bool {
    job.seconds >= LEAST_SECONDS_TO_COPY
        && job.children.is_empty()
        && !job.call.program.starts_with("ld")
}

/// As if it had that many times as many source files.
fn widened(build: &Build, copies: usize, random: &mut Rng) -> Build {
    let mut jobs: Vec<Job> = Vec::new();
    for wave in build.jobs.chunk_by(|one, next| one.after == next.after) {
        jobs.extend_from_slice(wave);
        for (copy, original) in (1..copies).flat_map(|copy| wave.iter().map(move |job| (copy, job)))
        {
            let (mut job, factor) = (original.clone(), log_normal(random, 0.8, 0.2).min(1.1));
            (job.call.output, job.work_before.seconds) =
                (format!("{copy}{}", job.call.output), 0.0);
            job.scale(factor, factor);
            jobs.extend(is_copied(original).then_some(job));
        }
    }
    Build { jobs, ..build.clone() }
}

pub fn log_normal(random: &mut Rng, median: f64, sigma: f64) -> f64 {
    let (radius, angle) =
        ((-2.0 * (1.0 - random.f64()).ln()).sqrt(), std::f64::consts::TAU * random.f64());
    median * (sigma * radius * angle.cos()).exp()
}
