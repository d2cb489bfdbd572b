//! One running build: its build system, and the processes that this has started.

use std::collections::BTreeMap;

use governor::feature::MIB;

use crate::workload::{Build, Job, Work};

/// A job comes with a driver and a shell.
const BYTES_BESIDE_A_JOB: f64 = MIB as f64;

pub struct Run<'a> {
    build: &'a Build,
    /// Its `-j`.
    width: usize,
    next: usize,
    work_done: f64,
    /// By rank: the jobs that have not ended.
    unfinished: BTreeMap<usize, usize>,
    pub processes: BTreeMap<u32, Process<'a>>,
    pub is_frozen: bool,
    pub kill_limit: Option<f64>,
    /// The CPU time that it has had in all and outside its jobs, and that it has had or waited for.
    pub cpu: f64,
    pub floor_cpu: f64,
    pub demand: f64,
}

pub struct Process<'a> {
    pub job: &'a Job,
    pub parent: Option<u32>,
    pub is_held: bool,
    pub has_child: bool,
    pub progress: f64,
    /// With what rewinds have thrown away.
    pub cpu: f64,
    children_started: usize,
}

pub enum Event {
    Born(u32),
    Ended(u32),
}

impl Process<'_> {
    pub fn bytes(&self) -> f64 {
        self.job.bytes_after(self.progress)
    }

    fn is_runnable(&self) -> bool {
        !self.is_held && !self.has_child
    }
}

impl<'a> Run<'a> {
    pub fn new(build: &'a Build, width: usize) -> Self {
        let mut unfinished: BTreeMap<usize, usize> = BTreeMap::new();
        build.jobs.iter().for_each(|job| *unfinished.entry(job.rank).or_default() += 1);
        let (next, work_done, processes, is_frozen, kill_limit, cpu, floor_cpu, demand) =
            Default::default();
        Self {
            build,
            width,
            next,
            work_done,
            unfinished,
            processes,
            is_frozen,
            kill_limit,
            cpu,
            floor_cpu,
            demand,
        }
    }

    pub fn floor(&self) -> f64 {
        let own = self.work().map_or(self.build.idle_bytes, |work| work.bytes);
        own + self.processes.len() as f64 * BYTES_BESIDE_A_JOB
    }

    pub fn bytes(&self) -> f64 {
        self.floor() + self.processes.values().map(Process::bytes).sum::<f64>()
    }

    pub fn runnable(&self) -> usize {
        let jobs = self.processes.values().filter(|process| process.is_runnable()).count();
        if self.is_frozen { 0 } else { jobs + usize::from(self.work().is_some()) }
    }

    pub fn is_done(&self) -> bool {
        self.unfinished.is_empty() && self.work_done >= self.build.last_work.seconds
    }

    /// Gives each runnable process this much CPU time, in a time of `tick`.
    pub fn advance(
        &mut self,
        seconds: f64,
        tick: f64,
        last_pid: &mut u32,
        events: &mut Vec<Event>,
    ) {
        let mut given: f64 = 0.0;
        for process in self.processes.values_mut().filter(|process| process.is_runnable()) {
            let used = seconds.min(process.job.seconds - process.progress).max(0.0);
            (process.progress, process.cpu, given) =
                (process.progress + used, process.cpu + used, given + used);
        }
        self.demand += (given + seconds * f64::from(self.work().is_some())).max(tick);
        self.cpu += given;
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            self.move_on(pid, last_pid, events);
        }
        let mut left = seconds;
        while let Some(work) = self.work() {
            let used = left.min(work.seconds - self.work_done);
            (left, self.work_done) = (left - used, self.work_done + used);
            (self.cpu, self.floor_cpu) = (self.cpu + used, self.floor_cpu + used);
            let job =
                self.build.jobs.get(self.next).filter(|_| self.work_done >= work.seconds - 1e-9);
            let Some(job) = job else { break };
            (self.next, self.work_done) = (self.next + 1, 0.0);
            self.spawn(job, None, last_pid, events);
        }
    }

    /// What its build system is doing, unless it waits.
    fn work(&self) -> Option<Work> {
        let first_unfinished = self.unfinished.keys().next().copied();
        let Some(job) = self.build.jobs.get(self.next) else {
            return first_unfinished.is_none().then_some(self.build.last_work);
        };
        let has_slot =
            self.processes.values().filter(|it| it.parent.is_none()).count() < self.width;
        (has_slot && first_unfinished > Some(job.after)).then_some(job.work_before)
    }

    fn move_on(&mut self, pid: u32, last_pid: &mut u32, events: &mut Vec<Event>) {
        let Some(process) = self.processes.get_mut(&pid).filter(|it| it.is_runnable()) else {
            return;
        };
        let (job, parent) = (process.job, process.parent);
        let is_through = process.progress >= job.seconds - 1e-9;
        match job.children.get(process.children_started) {
            Some((start, child)) if is_through || process.progress >= *start => {
                (process.has_child, process.children_started) =
                    (true, process.children_started + 1);
                self.spawn(child, Some(pid), last_pid, events);
            }
            None if is_through => {
                self.processes.remove(&pid);
                events.push(Event::Ended(pid));
                match parent.and_then(|parent| self.processes.get_mut(&parent)) {
                    Some(parent) => parent.has_child = false,
                    None => _ = self.unfinished.entry(job.rank).and_modify(|count| *count -= 1),
                }
                self.unfinished.retain(|_, count| *count > 0);
            }
            _ => {}
        }
    }

    fn spawn(
        &mut self,
        job: &'a Job,
        parent: Option<u32>,
        last_pid: &mut u32,
        events: &mut Vec<Event>,
    ) {
        *last_pid += 1;
        let (is_held, has_child, progress, cpu, children_started) = Default::default();
        self.processes.insert(
            *last_pid,
            Process { job, parent, is_held, has_child, progress, cpu, children_started },
        );
        events.push(Event::Born(*last_pid));
    }
}
