//! The enforcer: it makes the kernel and the gate match the governor's targets, and decides nothing.
//!
//! It compares each target with what it has done, and does the rest. A new enforcer has done
//! nothing and every step can be repeated, so taking over after a crash is the same code.

mod build;
mod chores;
mod directory;
mod gate_reports;
mod groups;
mod job_slots;
mod lease;
mod mounts;
mod pool;
mod recovery;
mod repair;
mod restarts;
pub mod site;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use governor::{Host, Id, Input, Orders, Record, Target, Topic};
use tokio::sync::{oneshot, watch};
use tracing::{debug, warn};

use crate::gate::Report;
use crate::message::{Inbox, Message, Threads};
use crate::sampler::{Task, daemon_limits};
use crate::state::Fittings;
use build::Build;
use gate_reports::Caught;
use restarts::Restarted;
use site::Site;

pub enum Order {
    /// The first order. When the loop has been told all that was found out about these builds, it
    /// gets a marker.
    TakeOver(Box<Host>, Vec<(Record, Fittings)>),
    Enforce(Box<Orders>),
    /// A new configuration. The governor is told of it only after Nix and the gate.
    Configure(Box<Host>),
    /// Is passed on to the loop, after all that the earlier orders have led to.
    Marker(oneshot::Sender<()>),
    IssueLease(Id, oneshot::Sender<io::Result<OwnedFd>>),
    /// By feature, for the devices that the build holds.
    CountHandles(Id, oneshot::Sender<BTreeMap<String, u32>>),
    /// From the thread that has stopped a sandbox at its `exec`.
    Caught(Id, Box<Caught>),
    /// From the thread that restarts it, which waits for the answer.
    Restarted(Id, Box<Restarted>, oneshot::Sender<()>),
    /// With the pid of the gate that spoke. No report means that it has died.
    FromGate(Option<u32>, Option<Report>),
    /// A client of build control has sent this token.
    JoinControl(String, oneshot::Sender<Option<watch::Receiver<u64>>>),
    LeftControl,
    Stop,
}

pub struct Enforcer {
    site: Site,
    host: Arc<Host>,
    builds: BTreeMap<Id, Build>,
    pool: pool::Pool,
    daemon_limits: daemon_limits::Reader,
    /// The task that listens on TCP, if one is configured.
    build_control_listener: tokio::task::JoinSet<()>,
    chores: chores::Chores,
    problems: Vec<String>,
    /// The users whose own sandboxes have rung, and were not believed.
    strangers: BTreeSet<u32>,
    threads: Threads,
}

impl Enforcer {
    pub fn new(site: Site, threads: Threads) -> Self {
        let (host, builds, pool, build_control_listener, chores, problems, strangers) =
            Default::default();
        Self {
            site,
            host,
            builds,
            pool,
            daemon_limits: daemon_limits::Reader::default(),
            build_control_listener,
            chores,
            problems,
            strangers,
            threads,
        }
    }

    /// Fails if the gate dies and cannot be replaced.
    pub async fn run(mut self, mut inbox: Inbox<Order>) -> Result<()> {
        loop {
            let Some(order) = inbox.next(self.do_chores()).await? else { continue };
            match order {
                Order::TakeOver(host, records) => self.take_over(*host, records)?,
                Order::Enforce(orders) => self.enforce(*orders),
                Order::Configure(host) => self.configure(*host),
                Order::Marker(done) => self.threads.to_loop(Message::Marker(done)),
                Order::IssueLease(id, reply) => drop(reply.send(self.issue_lease(id))),
                Order::CountHandles(id, reply) => self.count_handles(id, reply),
                Order::Caught(id, caught) => self.declare(id, *caught),
                Order::Restarted(id, outcome, done) => self.end_restart(id, *outcome, done),
                // A gate that has been replaced is ignored, since the new one numbers its rings
                // afresh.
                Order::FromGate(speaker, _) if speaker != self.site.gate.pid() => {}
                Order::FromGate(_, Some(report)) => self.hear(report),
                Order::FromGate(_, None) => self.replace_gate().await?,
                Order::JoinControl(token, reply) => {
                    drop(reply.send(self.join_build_control(&token)))
                }
                Order::LeftControl => self.tend_jobservers(),
                Order::Stop => {
                    self.finish_restarts(inbox).await?;
                    return self.stop().await;
                }
            }
        }
    }

    /// Every record is stored before any is acted on, and before the one that it replaces is dropped.
    /// So no crash leaves a thing granted twice, or loses a reservation.
    fn enforce(&mut self, Orders { host, lines, reasons_for_kills, ended, targets }: Orders) {
        host.into_iter().for_each(|target| self.set_host_target(target));
        for (id, line) in lines {
            self.builds.entry(id).and_modify(|build| build.say(&line));
        }
        for (id, reason) in reasons_for_kills {
            self.builds.get(&id).inspect(|build| build.tell_client(&reason));
        }
        let mut ids: Vec<Id> = Vec::new();
        for Target { record, goal } in targets {
            let id = record.origin.id;
            let new = || Build::new(record.clone(), None, self.threads.clone());
            let build = self.builds.entry(id).or_insert_with(new);
            (build.record, build.goal) = (record, goal);
            build.save(&mut self.site.store);
            ids.push(id);
        }
        ended.into_iter().for_each(|id| self.remove(id));
        ids.into_iter().for_each(|id| self.repair(id));
        self.limit_pool();
    }

    fn remove(&mut self, id: Id) {
        if let Some(build) = self.builds.remove(&id) {
            debug!("{} ({id}) ended", build.record.origin.name);
            self.threads.to_sampler(Task::Forget(id));
            self.chores.forget(id, build.dismantle(&mut self.site));
        }
    }

    fn configure(&mut self, mut host: Host) {
        let site = &mut self.site;
        (host.grants_directory, host.has_cgroups) =
            (site.gate.grants_directory(), site.tree.root.is_usable());
        site.gate.configure(&site.tree, host.config.when_stopped);
        site.advertise_to_nix(&host);
        if let Err(error) = site.tree.builds().limit_tasks(host.tasks_for_all_builds()) {
            warn!("cannot limit the builds' processes: {error}");
        }
        let problems = site.unenforced(&host);
        problems.iter().filter(|it| !self.problems.contains(it)).for_each(|it| warn!("{it}"));
        crate::device::load_missing_module(&host.inventory);
        self.threads.to_sampler(Task::Use(site.tree.clone(), Arc::new(host.clone())));
        if host.config.build_control_listen != self.host.config.build_control_listen {
            self.listen_for_build_control_on(host.config.build_control_listen);
        }
        if !std::mem::take(&mut self.strangers).is_empty() {
            self.threads.tell(Input::Problems(Topic::Strangers, Vec::new()));
        }
        (self.host, self.problems) = (Arc::new(host), problems.clone());
        let inputs =
            vec![Input::Problems(Topic::Host, problems), Input::Surveyed(self.host.clone())];
        self.threads.to_sampler(Task::AfterSample(Message::Inputs(inputs)));
    }
}
