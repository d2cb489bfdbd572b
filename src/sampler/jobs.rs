//! Noticing the jobs of running builds, from their start to their end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use governor::{Id, Input, JobNews};
use tokio::task::JoinSet;

use super::{Sampler, Task, exit_of};
use crate::host::{self, Process};
use crate::job::{self, Execs, Usage};
use crate::message::Message;

/// While programs keep starting on the host, they are looked at in batches, this often. Most have
/// ended by then, and cost nothing.
const GATHERING: Duration = Duration::from_millis(10);
/// The interval while tiny jobs are expected. Each process is then also left for one whole round,
/// so that most end unseen.
const SLOW_GATHERING: Duration = Duration::from_millis(40);
/// Beginning to listen is costly, so it is not done anew for each of a row of small builds.
const LINGERING: Duration = Duration::from_secs(2);
/// The most jobs that are followed in one build, since each costs us descriptors and time. Any more
/// run as they would without us.
const MOST_JOBS: usize = 1024;

#[derive(Default)]
pub(super) struct JobWatch {
    pub tools: BTreeSet<String>,
    /// Dropped soon after the last build, so that the host's other programs do not wake us.
    execs: Option<Execs>,
    /// When the latest build started.
    last_start: Duration,
    /// When to look again. Otherwise a task waits for the next `exec`.
    due: Option<Duration>,
    waiter: JoinSet<()>,
    /// The processes that are left for the next round.
    put_off: Vec<u32>,
}

/// The jobs of one build, by pid.
pub(super) type Jobs = BTreeMap<u32, Job>;

pub(super) struct Job {
    program: String,
    process: Arc<Process>,
    pub usage: Usage,
    _exit_watch: JoinSet<()>,
}

impl Sampler {
    /// For a build that has been admitted, and may have had jobs under the last agent.
    pub(super) fn find_jobs_of(&mut self, id: Id) {
        if self.job_watch.execs.is_none() && !self.job_watch.tools.is_empty() {
            self.job_watch.execs = Execs::listen().ok();
            self.job_watch.due = Some(host::now() + GATHERING);
        }
        self.job_watch.last_start = host::now();
        let members = self.running.get(&id).map(|build| build.cgroup.members()).unwrap_or_default();
        self.look_at(members);
    }

    pub(super) fn wake_for_exec(&mut self) {
        self.job_watch.due = Some(Duration::ZERO);
    }

    /// Returns when to call it again.
    pub(super) fn stop_listening_when_idle(&mut self) -> Option<Duration> {
        let watch = &mut self.job_watch;
        watch.execs.as_ref().filter(|_| self.running.is_empty())?;
        let end = watch.last_start + LINGERING;
        if host::now() < end {
            return Some(end);
        }
        *watch = JobWatch { tools: std::mem::take(&mut watch.tools), ..JobWatch::default() };
        None
    }

    /// Returns when to call it again.
    pub(super) fn find_new_jobs(&mut self) -> Option<Duration> {
        if host::now() < self.job_watch.due? {
            return self.job_watch.due;
        }
        self.job_watch.due = None;
        let execs = self.job_watch.execs.as_ref()?;
        let fresh = execs.take().unwrap_or_else(|| self.tree.builds().members());
        let readiness = fresh.is_empty().then(|| execs.readiness().ok()).flatten();
        let mut pids = std::mem::take(&mut self.job_watch.put_off);
        let (next, pause) = match self.plan.expects_tiny_jobs {
            true => (&mut self.job_watch.put_off, SLOW_GATHERING),
            false => (&mut pids, GATHERING),
        };
        next.extend(fresh);
        match readiness {
            None => self.job_watch.due = Some(host::now() + pause),
            Some(readiness) => {
                let exec = async move { readiness.readable().await.is_ok() };
                self.job_watch.waiter = self.threads.upon(exec, Task::Exec);
            }
        }
        self.look_at(pids);
        self.job_watch.due
    }

    pub(super) fn end_job(&mut self, id: Id, pid: u32) {
        let jobs = self.running.get_mut(&id).map(|build| &mut build.jobs);
        let has_ended = |jobs: &&mut Jobs| jobs.get(&pid).is_some_and(|it| !it.process.is_alive());
        if jobs.filter(has_ended).and_then(|jobs| jobs.remove(&pid)).is_some() {
            self.threads.tell(Input::Job(pid, JobNews::Ended));
        }
    }

    fn look_at(&mut self, pids: Vec<u32>) {
        let mut seen: BTreeSet<u32> = BTreeSet::new();
        let fresh = pids.into_iter().filter(|pid| seen.insert(*pid));
        let news =
            Vec::from_iter(fresh.filter_map(|pid| Some(Input::Job(pid, self.news_of(pid)?))));
        if !news.is_empty() {
            self.threads.to_loop(Message::Inputs(news));
        }
    }

    /// Most processes are no jobs, so the cheap checks come first: the program's name, and then its
    /// cgroup.
    fn news_of(&mut self, pid: u32) -> Option<JobNews> {
        let program = job::tool_of(pid)?;
        if let Some(build) = self.running.values_mut().find(|build| build.jobs.contains_key(&pid)) {
            // A job that executes the same program has been rewound. One that executes another has
            // ended.
            let is_same = |job: &Job| job.program == program && job.process.is_alive();
            build.jobs.get(&pid).filter(|job| !is_same(job))?;
            build.jobs.remove(&pid);
            self.threads.tell(Input::Job(pid, JobNews::Ended));
        }
        self.job_watch.tools.get(&program)?;
        let process = Arc::new(Process::open(pid).ok()?);
        let id = self.tree.build_of(pid)?;
        let build = self.running.get_mut(&id).filter(|build| build.jobs.len() < MOST_JOBS)?;
        let (first, is_job) =
            (build.record.origin.process?.pid, |pid| build.jobs.contains_key(&pid));
        let birth = job::examine(&process, program.clone(), first, is_job).ok()?;
        let _exit_watch = self.threads.upon(exit_of(process.clone()), Task::JobExit(id, pid));
        build.jobs.insert(pid, Job { program, process, usage: Usage::default(), _exit_watch });
        Some(JobNews::Born(id, Box::new(birth)))
    }
}
