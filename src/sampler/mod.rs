//! The sampler: it reads cgroups, /proc and disks into the governor's inputs, and changes nothing.
//!
//! Any message that could admit a build passes through here, so that a fresh sample reaches the
//! governor just before it.

mod awaited;
pub mod daemon_limits;
mod ending;
mod files;
mod jobs;
mod meter;
mod readings;
pub mod requests;
pub mod survey;
mod vms;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use governor::feature::KVM;
use governor::{Caller, Command, Host, Id, Location, News, Record, Request, Sampling};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::cgroup::{Alert, Cgroup, Tree, Watch, Watcher};
use crate::host::{self, KernelLog, Process};
use crate::message::{Inbox, Message, Reply, Threads};
use files::Files;
use meter::Meter;
use readings::Schedule;

/// Builds may free memory or hit a limit, and tell nobody.
const ROUND: Duration = Duration::from_secs(1);
/// The operator may change a daemon's limits, and anyone may fill a disk.
const SLOW_ROUND: Duration = Duration::from_secs(5);
/// A build can make a round slow, so the next wait is longer by this many times what the round
/// took.
const PARTS_OF_TIME: u32 = 4;

pub enum Task {
    /// Where the builds' cgroups are, and what the host wants watched.
    Use(Tree, Arc<Host>),
    Plan(Sampling),
    /// Also for a build that is about to move.
    Follow(Box<Record>, Option<Arc<Process>>),
    Forget(Id),
    /// Its first process lives on, as another build's.
    Restarted(Id),
    Alert(Id, Alert),
    /// Some process on the host has started a program.
    Exec,
    JobExit(Id, u32),
    Vm(host::vms::Event),
    /// Answers once the governor knows whether the build has ended.
    Check(Id, oneshot::Sender<()>),
    AfterSample(Message),
    /// Becomes a `Command::Acquire`, with what is known of the process behind the pidfd.
    Acquire(Caller, Id, Box<Request>, Option<OwnedFd>, Reply),
}

pub struct Sampler {
    tree: Tree,
    /// The file systems that sandboxes have worked on, by mount point, and the directory at which
    /// each is measured.
    disks: BTreeMap<String, PathBuf>,
    /// An offer of `disk` follows the free space even while there are no builds.
    offers_disk: bool,
    vm_watch: JoinSet<()>,
    started: Duration,
    plan: Sampling,
    schedule: Schedule,
    /// Those that are admitted, and those that are not yet. There can be very many of the second.
    running: BTreeMap<Id, Followed>,
    waiting: BTreeMap<Id, Followed>,
    job_watch: jobs::JobWatch,
    watcher: Watcher,
    kernel_log: KernelLog,
    threads: Threads,
}

#[derive(Default)]
struct Followed {
    record: Record,
    process: Option<Arc<Process>>,
    cgroup: Cgroup,
    meter: Meter,
    jobs: jobs::Jobs,
    exit: Option<std::process::ExitStatus>,
    has_run_out_of_memory: bool,
    _watches: (Option<Watch>, Option<JoinSet<()>>),
}

impl Sampler {
    pub async fn run(threads: Threads, mut inbox: Inbox<Task>) -> Result<()> {
        let own = threads.clone();
        let watcher = Watcher::new(move |id, alert| own.to_sampler(Task::Alert(id, alert)));
        let (watcher, kernel_log) = (watcher.context("cannot watch cgroups")?, KernelLog::open());
        let (tree, disks, vm_watch, plan, schedule, running, waiting, job_watch) =
            Default::default();
        let mut sampler = Self {
            tree,
            disks,
            offers_disk: false,
            vm_watch,
            started: host::now(),
            plan,
            schedule,
            running,
            waiting,
            job_watch,
            watcher,
            kernel_log,
            threads,
        };
        loop {
            let task = inbox.next(sampler.do_what_is_due()).await?;
            task.into_iter().for_each(|task| sampler.perform(task));
        }
    }

    fn perform(&mut self, task: Task) {
        match task {
            Task::Use(tree, host) => {
                (self.tree, self.schedule) = (tree, Schedule::default());
                self.disks.iter_mut().for_each(|(mount_point, at)| *at = mount_point.into());
                self.disks.extend(host.build_disk.clone().zip(host.build_directory.clone()));
                self.offers_disk = host.build_disk.is_some();
                self.job_watch.tools.clone_from(&host.config.tools);
                if host.config.features.names(KVM) {
                    self.watch_vms();
                }
            }
            Task::Vm(event) => self.count_vm(event),
            Task::Exec => self.wake_for_exec(),
            Task::JobExit(id, pid) => self.end_job(id, pid),
            Task::Plan(plan) => self.plan = plan,
            Task::Follow(record, process) => self.follow(*record, process),
            Task::Forget(id) => drop(self.forget(id)),
            Task::Restarted(id) => self.end_try(id),
            Task::Alert(id, alert) => {
                self.check(id);
                if alert != Alert::MayHaveChanged {
                    self.threads.report(id, News::MemoryAlarm(alert == Alert::Shortage));
                }
            }
            Task::Check(id, done) => {
                self.check(id);
                self.report_left_behind(id);
                self.threads.to_loop(Message::Marker(done));
            }
            Task::AfterSample(message) => self.send_after_sample(message),
            Task::Acquire(caller, id, request, pidfd, reply) => {
                let process = pidfd.map(|it| requests::client_process(&caller, &it, &self.tree));
                match process.transpose().map(|process| Command::Acquire(id, *request, process)) {
                    Ok(it) => self.send_after_sample(Message::Call(caller, Box::new(it), reply)),
                    Err(denial) => drop(reply.send(Err(denial))),
                }
            }
        }
    }

    /// Returns when the next thing will be due, if ever.
    fn do_what_is_due(&mut self) -> Option<Duration> {
        let has_builds = !(self.running.is_empty() && self.waiting.is_empty());
        let now = host::now();
        if now >= self.schedule.next_round && (has_builds || self.offers_disk) {
            self.round();
            let pause = if has_builds { ROUND } else { SLOW_ROUND };
            self.schedule.next_round = now + pause + (host::now() - now).min(ROUND) * PARTS_OF_TIME;
        }
        let next_round = (has_builds || self.offers_disk).then_some(self.schedule.next_round);
        let for_jobs = [self.stop_listening_when_idle(), self.find_new_jobs()];
        for_jobs.into_iter().chain([self.watch_pool(), next_round]).flatten().min()
    }

    fn round(&mut self) {
        if self.plan.pause.is_none() {
            self.send_after_sample(Message::Inputs(Vec::new()));
        }
        self.running.values().for_each(|build| self.report_refused_forks(build));
        self.find_awaited_sandboxes();
        if host::now() >= self.schedule.next_slow_round {
            self.schedule.next_slow_round = host::now() + SLOW_ROUND;
            self.reread_daemon_limits();
            self.find_other_users();
        }
    }

    fn follow(&mut self, record: Record, process: Option<Arc<Process>>) {
        let (id, cgroup) = (record.origin.id, self.tree.cgroup_of(&record));
        // Two watches on one file are one to the kernel, so the old must go first.
        let (mut meter, jobs) = self.forget(id).map(|it| (it.meter, it.jobs)).unwrap_or_default();
        let workplace = record.origin.workplace.as_ref();
        // VMs are counted even where `kvm` is not offered, since this history may size the build on
        // a host where it is.
        if workplace.is_some() {
            self.watch_vms();
        }
        for mount_point in workplace.iter().flat_map(|it| &it.disks) {
            self.disks.entry(mount_point.clone()).or_insert_with(|| mount_point.into());
        }
        if let (Some(holding), Some(process)) = (&record.holding, &process) {
            meter.files = meter.files.or_else(|| Files::new(process, workplace?, holding.since));
            if !self.vm_watch.is_empty() && holding.since < self.started {
                meter.vms = vms::Vms::found_in(&cgroup);
            }
        }
        // A sandbox in the lobby ends with its first process.
        let needs_watch = record.location() != Some(Location::Lobby);
        let watch = needs_watch.then(|| self.watcher.watch(id, &cgroup)).transpose();
        if let Some(error) = watch.as_ref().err().filter(|_| cgroup.exists()) {
            self.threads
                .report(id, News::Failed(format!("killed, because it cannot be watched: {error}")));
        }
        let alert = Task::Alert(id, Alert::MayHaveChanged);
        let exit_watch = process.clone().map(|it| self.threads.upon(exit_of(it), alert));
        self.schedule.expect_growth(record.location() == Some(Location::Pool));
        if self.running.is_empty() && self.waiting.is_empty() {
            self.schedule.next_round = self.schedule.next_round.min(host::now() + ROUND);
        }
        let is_admitted = record.holding.is_some();
        let builds = if is_admitted { &mut self.running } else { &mut self.waiting };
        let _watches = (watch.ok().flatten(), exit_watch);
        let build =
            Followed { record, process, cgroup, meter, jobs, _watches, ..Default::default() };
        builds.insert(id, build);
        if is_admitted {
            self.find_jobs_of(id);
        }
        self.check(id);
    }

    fn forget(&mut self, id: Id) -> Option<Followed> {
        self.running.remove(&id).or_else(|| self.waiting.remove(&id))
    }

    fn reread_daemon_limits(&mut self) {
        let mut reader = daemon_limits::Reader::default();
        for Followed { record, process, .. } in self.waiting.values_mut() {
            let in_lobby = process.as_ref().filter(|_| record.location() == Some(Location::Lobby));
            let limits = in_lobby.and_then(|sandbox| reader.of_sandbox(sandbox, &self.tree).ok());
            if let Some(limits) = limits.filter(|it| *it != record.origin.daemon_limits) {
                record.origin.daemon_limits = limits.clone();
                let news = News::DaemonLimitsRead(Box::new(limits));
                self.threads.report(record.origin.id, news);
            }
        }
    }
}

async fn exit_of(process: Arc<Process>) {
    let _ = process.exited().await;
}
