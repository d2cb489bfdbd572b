//! Building one package alone, and writing down what each of its jobs did.
//!
//! It runs with more jobs than it can use, so a job starts as soon as those that it needs have ended.

use std::collections::BTreeMap;
use std::time::Duration;

use governor::tool::{Call, USUAL_TOOLS, program_name};
use procfs::process::Process;
use test_kit::recording::{Job, Recording};

use crate::catalogue::Package;

const PAUSE: Duration = Duration::from_millis(8);
const POINTS: usize = 8;

/// A job's CPU time and size, as it was seen.
type Curve = Vec<(u64, u64)>;

#[derive(Default)]
struct Recorder {
    recording: Recording,
    curves: Vec<Curve>,
    /// By pid: an index into the jobs.
    live: BTreeMap<i32, usize>,
    ended: usize,
    /// The CPU time outside jobs, so far and when the last job started. And the most memory since.
    other_ms: u64,
    other_ms_spent: u64,
    floor_bytes: u64,
}

pub fn record(package: &Package) -> Recording {
    package.unpack();
    let mut build = package.command(&[], "-j64", "-j64").spawn().unwrap();
    let mut recorder = Recorder::default();
    while build.try_wait().unwrap().is_none() {
        recorder.look(build.id() as i32);
        std::thread::sleep(PAUSE);
    }
    assert!(build.wait().unwrap().success(), "{} failed", package.name);
    recorder.finish()
}

impl Recorder {
    fn look(&mut self, first: i32) {
        let (mut unvisited, mut still_live) = (vec![(first, None)], BTreeMap::<i32, usize>::new());
        let (mut all_ms, mut floor_bytes) = (0, 0);
        let milliseconds = |ticks: u64| ticks * 1000 / procfs::ticks_per_second();
        while let Some((pid, mut parent)) = unvisited.pop() {
            let Ok(process) = Process::new(pid) else { continue };
            let (Ok(stat), Ok(pages)) = (process.stat(), process.statm()) else { continue };
            let own_ms = milliseconds(stat.utime + stat.stime);
            let bytes = pages.resident.saturating_sub(pages.shared) * procfs::page_size();
            all_ms += own_ms + milliseconds((stat.cutime + stat.cstime) as u64);
            match self.live.get(&pid).copied().or_else(|| self.add(&process, parent)) {
                Some(index) => {
                    self.curves[index].extend((bytes > 0).then_some((own_ms, bytes)));
                    still_live.insert(pid, index);
                    parent = Some(index);
                }
                None => floor_bytes += bytes,
            }
            let children =
                process.tasks().into_iter().flatten().flatten().flat_map(|it| it.children());
            unvisited.extend(children.flatten().map(|child| (child as i32, parent)));
        }
        for (_, index) in self.live.iter().filter(|(pid, _)| !still_live.contains_key(pid)) {
            self.ended += 1;
            self.recording.jobs[*index].end_rank = self.ended;
        }
        let in_jobs: u64 = self.curves.iter().filter_map(|curve| Some(curve.last()?.0)).sum();
        self.other_ms = self.other_ms.max(all_ms.saturating_sub(in_jobs));
        // With many jobs at once, most of the floor is their drivers.
        let own_floor = floor_bytes.saturating_sub(still_live.len() as u64 * (1 << 20));
        (self.live, self.floor_bytes) = (still_live, self.floor_bytes.max(own_floor));
    }

    fn add(&mut self, process: &Process, parent: Option<usize>) -> Option<usize> {
        let program = program_name(&process.exe().ok()?.to_string_lossy());
        let arguments =
            process.cmdline().ok().filter(|_| USUAL_TOOLS.contains(&program.as_str()))?;
        let can_repeat = Call::can_repeat(&program, &arguments, &[]);
        let Call { program, output } = Call::new(program, &arguments);
        let parent = parent.map(|index| (index, self.curves[index].last().map_or(0, |it| it.0)));
        let other_ms = self.other_ms - std::mem::replace(&mut self.other_ms_spent, self.other_ms);
        let (after, floor_mib) = (self.ended, std::mem::take(&mut self.floor_bytes) >> 20);
        self.recording.jobs.push(Job {
            program,
            output,
            can_repeat,
            parent,
            after,
            other_ms,
            floor_mib,
            ..Job::default()
        });
        self.curves.push(Curve::new());
        Some(self.curves.len() - 1)
    }

    fn finish(mut self) -> Recording {
        for (job, curve) in self.recording.jobs.iter_mut().zip(&self.curves) {
            job.cpu_ms = curve.last().map_or(0, |it| it.0).max(5);
            let most_until = |part: usize| {
                let so_far =
                    curve.iter().filter(|it| it.0 <= job.cpu_ms * part as u64 / POINTS as u64);
                so_far.map(|it| it.1).max().unwrap_or(0).div_ceil(1 << 20)
            };
            job.mib = (1..=POINTS).map(most_until).collect();
            job.end_rank = if job.end_rank == 0 { usize::MAX >> 16 } else { job.end_rank };
        }
        let (other_ms, floor_mib) = (self.other_ms - self.other_ms_spent, self.floor_bytes >> 20);
        Recording { other_ms, floor_mib, ..self.recording }
    }
}
