//! Reading what a job is, and what it uses.

use std::io;
use std::iter::successors;
use std::path::PathBuf;
use std::time::Duration;

use governor::ProcessIdentity;
use governor::feature::MIB;
use governor::scheduler::{Birth, JobReading};
use governor::tool::{Call, has_deadline, program_name};
use nix::time::ClockId;
use procfs::process::Stat;

use crate::host::{self, Process};

/// A held job with less memory than this is taken to have been held as it started.
const MOST_AT_BIRTH: u64 = 8 * MIB;
/// The most words that are read of a command line or an environment. A job with that many is not
/// rewound.
pub(super) const MOST_WORDS: usize = 4096;
pub(super) const MOST_ANCESTORS: usize = 64;
/// A job that gets no CPU time for this long, and wants none, is taken to be asleep.
const LEAST_SLEEP: Duration = Duration::from_millis(60);

/// Follows one job from reading to reading.
#[derive(Default)]
pub struct Usage {
    pub last: JobReading,
    last_busy: Duration,
    /// It was seen held, and has not run since.
    is_held: bool,
}

/// The plain name of the program that this process runs.
pub fn tool_of(pid: u32) -> Option<String> {
    Some(program_name(&std::fs::read_link(format!("/proc/{pid}/exe")).ok()?.to_string_lossy()))
}

/// Tells GNU ld from other programs called `ld`: it has a file of the same size beside it, called
/// `ld.bfd`. Sizes are compared because a store keeps no hard links.
pub(super) fn exact_name(job: &Process, tool: String) -> String {
    let size = |path: PathBuf| path.metadata().map(|file| file.len()).ok();
    let twin = || Some(format!("root{}.bfd", job.proc_path("exe").read_link().ok()?.display()));
    let size_of_twin = || size(job.proc_path(&twin()?));
    let is_bfd = || size_of_twin().is_some_and(|it| Some(it) == size(job.proc_path("exe")));
    if tool == "ld" && is_bfd() { "ld.bfd".to_owned() } else { tool }
}

/// `first` is its build's first process, and `is_job` tells the build's other jobs.
pub fn examine(
    job: &Process,
    program: String,
    first: u32,
    is_job: impl Fn(u32) -> bool,
) -> io::Result<Birth> {
    let (stat, arguments) = (job.stat()?, words(job, "cmdline")?);
    let program = exact_name(job, program);
    if Call::is_fed(&program, &arguments) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let process = ProcessIdentity { pid: job.pid(), start_ticks: stat.starttime };
    let parent_of = |it: &Stat| {
        let is_inside = it.pid.unsigned_abs() != first && it.ppid > 1;
        is_inside.then(|| host::stat_of(it.ppid)).flatten()
    };
    let ancestors: Vec<Stat> =
        successors(parent_of(&stat), parent_of).take(MOST_ANCESTORS).collect();
    Ok(Birth {
        process,
        parent: ancestors.iter().map(|it| it.pid.unsigned_abs()).find(|pid| is_job(*pid)),
        has_deadline: has_deadline(&Vec::from_iter(ancestors.iter().map(names_of))),
        // Its environment is checked only when it is about to be rewound.
        can_repeat: super::rewind::IS_SUPPORTED && Call::can_repeat(&program, &arguments, &[]),
        call: Call::new(program, &arguments),
    })
}

/// The names that a process goes by: its executable's and its script's, and for Python the words
/// that tell `-m pytest` or `meson test`.
fn names_of(process: &Stat) -> Vec<String> {
    let (pid, script) = (process.pid.unsigned_abs(), program_name(&process.comm));
    let program = tool_of(pid).unwrap_or_default();
    let python = program.starts_with("python").then(|| words(&Process::open(pid)?, "cmdline"));
    let arguments = python.into_iter().flatten().flatten().skip(1).take(2);
    [program, script].into_iter().chain(arguments.map(|it| program_name(&it))).collect()
}

pub(super) fn words(process: &Process, entry: &str) -> io::Result<Vec<String>> {
    let bytes = process.read(entry)?;
    Ok(String::from_utf8_lossy(&bytes)
        .split_terminator('\0')
        .take(MOST_WORDS)
        .map(str::to_owned)
        .collect())
}

/// Of all its threads, and to the nanosecond, which /proc does not give.
pub(super) fn cpu_time(pid: u32) -> Option<Duration> {
    let clock = ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid.try_into().ok()?));
    clock.and_then(ClockId::now).ok().map(Duration::from)
}

impl Usage {
    pub fn read(&mut self, pid: u32, now: Duration) -> JobReading {
        let cpu_time = cpu_time(pid).unwrap_or(self.last.cpu_time);
        self.is_held &= cpu_time == self.last.cpu_time;
        // A small job that is held is not read again. There may be thousands, and they have nothing
        // that could go to swap.
        if self.is_held && self.last.bytes < MOST_AT_BIRTH {
            return self.last;
        }
        // One that is exiting shows no memory at all, and has not yet returned it.
        let bytes = host::private_memory(pid).unwrap_or(self.last.bytes);
        if cpu_time > self.last.cpu_time || self.is_held {
            self.last_busy = now;
        } else if now >= self.last_busy + LEAST_SLEEP {
            let states = host::thread_states(pid);
            self.is_held = states.contains(&'t');
            if self.is_held || states.contains(&'R') || states.contains(&'D') {
                self.last_busy = now;
            }
        }
        self.last = JobReading { bytes, cpu_time, is_asleep: now >= self.last_busy + LEAST_SLEEP };
        self.last
    }
}
