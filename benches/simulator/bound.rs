//! The time that no policy can beat.

use std::collections::BTreeMap;

use crate::workload::{Build, Job, Machine};

/// The largest of CPU time over cores, memory-time over memory, the longest chain of dependencies,
/// and the time in which a job has over half of the memory, and so overlaps with no other such.
/// A build runs on one of the `machines`, the first of which is the largest.
pub fn lower_bound(builds: &[Build], machines: &[Machine]) -> f64 {
    let cores: usize = machines.iter().map(|it| it.cores).sum();
    let bytes: f64 = machines.iter().map(|it| it.bytes as f64).sum();
    let jobs = || builds.iter().flat_map(|build| &build.jobs).flat_map(Job::family);
    let parts = || {
        jobs().flat_map(|job| {
            let starts = [0.0].into_iter().chain(job.bytes.iter().copied());
            starts
                .zip(&job.bytes)
                .map(|(start, end)| (job.seconds / job.bytes.len() as f64, start, *end))
        })
    };
    let other: f64 = builds.iter().map(other_seconds).sum();
    let cpu = other + jobs().map(|job| job.seconds).sum::<f64>();
    let memory: f64 = parts().map(|(seconds, start, end)| seconds * (start + end) / 2.0).sum();
    let alone: f64 = parts().filter(|part| part.1 > bytes / 2.0).map(|part| part.0).sum();
    let mut ends: Vec<f64> = Vec::new();
    for build in builds {
        let start = build.inputs.iter().map(|input| ends[*input]).fold(build.arrives, f64::max);
        ends.push(start + seconds_alone(build, machines[0]));
    }
    ends.into_iter().chain([cpu / cores as f64, memory / bytes, alone]).fold(0.0, f64::max)
}

fn other_seconds(build: &Build) -> f64 {
    build.last_work.seconds + build.jobs.iter().map(|job| job.work_before.seconds).sum::<f64>()
}

fn seconds_alone(build: &Build, machine: Machine) -> f64 {
    let (mut now, mut cpu, mut ends) = (0.0, other_seconds(build), BTreeMap::<usize, f64>::new());
    for job in &build.jobs {
        let seconds: f64 = job.family().iter().map(|it| it.seconds).sum();
        now = ends.range(..=job.after).map(|(_, end)| *end).fold(now, f64::max)
            + job.work_before.seconds;
        let end = ends.entry(job.rank).or_default();
        (*end, cpu) = (end.max(now + seconds), cpu + seconds);
    }
    (ends.into_values().fold(now, f64::max) + build.last_work.seconds)
        .max(cpu / machine.cores as f64)
}
