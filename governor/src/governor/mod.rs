//! The governor: all builds, the scheduler, and the one entry through which they change.
//!
//! `life` takes a build from its request to its end, `control` changes what running builds and the
//! host may have, and `report` derives targets, log lines and views from the state.

mod control;
mod life;
mod report;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

pub use life::Holdings;
pub use report::REMINDER;

use crate::config::Account;
use crate::health::Vitals;
use crate::history::{Recent, Usual};
use crate::scheduler::{Action, Disk, Event, Grant, Jobs, Scheduler, Timetable};
use crate::{
    Build, Caller, Command, Effects, Host, HostTarget, Id, Input, Issued, KillCause, News, Now,
    Origin, ProcessIdentity, Readings, Record, Reply, Run, Sampling, Stage, Steering, Topic,
    Totals, Workplace,
};

#[derive(Default)]
pub struct Governor {
    host: Arc<Host>,
    steering: Steering,
    /// By uid. They are looked up only while the configuration has allowances.
    accounts: BTreeMap<u32, Account>,
    scheduler: Scheduler,
    builds: BTreeMap<Id, Build>,
    first_processes: BTreeSet<ProcessIdentity>,
    /// The last few, for `why`.
    ended: VecDeque<Build>,
    history: Recent,
    jobs: Jobs,
    usual_jobs: Usual,
    /// The builds that have jobs, none of which runs, and since when.
    stalled: BTreeMap<Id, Duration>,
    /// By mount point.
    disks: BTreeMap<String, Disk>,
    /// That of Nix's last sandbox, by which a derivation that has none yet is sized.
    usual_workplace: Option<Workplace>,
    /// Set while a disk could fill, or be freed, before an ordinary sample.
    disk_pause: Option<Duration>,
    could_fill_disk: bool,
    /// Without its builds, jobs and disks.
    last_sample: Readings,
    vitals: Vitals,
    problems: BTreeMap<Topic, Vec<String>>,
    pool_cap: Option<u64>,
    /// Up to a tick old.
    timetable: Timetable,
    began: Duration,
    pauses_reviewed: Duration,
    /// Since this governor began: how many builds were restarted, and the CPU time that they lost.
    restarts: (u64, Duration),
    totals: Totals,
    /// Since 1970: when shortages were last looked for.
    last_observed_ms: u64,
    /// Of the step that is under way, or else of the last.
    now: Now,
    output: Output,
}

/// What is gathered during a step, and what the steps before it put out.
#[derive(Default)]
struct Output {
    effects: Effects,
    /// The builds that may have changed, in the order in which they first did.
    touched: Vec<Id>,
    is_serving_due: bool,
    are_jobs_due: bool,
    host: HostTarget,
    sampling: Sampling,
}

impl Governor {
    /// Goes on from what an earlier governor stored. Everything that was granted is booked, and
    /// nothing more is admitted before the first step.
    pub fn new(host: Arc<Host>, steering: Steering, records: Vec<Record>, now: Now) -> Self {
        let (began, pauses_reviewed) = (now.awake, now.awake);
        let mut governor = Self { host, steering, began, pauses_reviewed, now, ..Self::default() };
        governor.scheduler = Scheduler::new(governor.capacity());
        governor.restore(records);
        governor
    }

    /// Many inputs in one step cost less than a step for each.
    pub fn step(&mut self, inputs: impl IntoIterator<Item = Input>, now: Now) -> Effects {
        self.now = now;
        self.tell(Event::TimePassed);
        self.expire_offer();
        inputs.into_iter().for_each(|input| self.take_in(input));
        self.serve();
        self.share_allowed_cores();
        self.share_job_slots();
        self.schedule_jobs();
        self.put_out_targets();
        take(&mut self.output.effects)
    }

    /// When something runs out, on the clock of `Now::awake`. A step is due then.
    pub fn next_deadline(&self) -> Option<Duration> {
        let Now { awake, uptime, .. } = self.now;
        let left = self.steering.overrides.next_expiry().map(|end| end.saturating_sub(uptime));
        let of_offer = left.map(|left| awake.saturating_add(left));
        self.scheduler.next_expiry().into_iter().chain(of_offer).min()
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    fn take_in(&mut self, input: Input) {
        match input {
            Input::Called(caller, command) => {
                let reply = self.obey(&caller, *command);
                self.output.effects.replies.push(reply);
            }
            Input::Tick => {
                self.review_pauses();
                self.remind_waiters();
            }
            Input::Surveyed(host) => {
                self.host = host;
                self.follow_allowances();
                self.follow_offer();
            }
            Input::Identified(uid, account) => self.identify(uid, account),
            Input::VitalsRead(vitals) => self.vitals = vitals,
            Input::HistoryLoaded(history) => {
                self.history = history;
                let running: Vec<Id> = self.with_processes().map(|it| it.id).collect();
                running.into_iter().for_each(|id| self.ask_for_earlier_jobs(id));
            }
            Input::Learned(entries) => entries.iter().for_each(|entry| self.history.add(entry)),
            Input::Problems(topic, sentences) => drop(self.problems.insert(topic, sentences)),
            Input::Sampled(readings) => self.relieve_pressure(readings),
            Input::PoolCapped(bytes) => self.pool_cap = bytes,
            Input::GateReplaced => self.forget_visits(),
            Input::Arrived(origin) => self.add(*origin, Stage::Arriving),
            Input::Build(id, news) => self.hear(id, news),
            Input::Job(pid, news) => self.hear_of_job(pid, news),
        }
    }

    /// News can cross a change that made it meaningless, and is then passed over.
    fn hear(&mut self, id: Id, news: News) {
        match news {
            News::Declared(declaration) => self.take_declaration(id, *declaration),
            News::DaemonLimitsRead(limits) => self.follow_daemon_limits(id, *limits),
            News::Awaited(commands) => self.set_awaited_by(id, commands),
            News::WantedBy(users) => self.set_wanted_by(id, &users),
            News::Started => self.mark_started(id),
            News::DaemonLimitsNotCopied(error) => self.leave_with_daemon(id, &error),
            News::Failed(reason) => self.fail(id, reason),
            News::Notice(line) => self.say_once(id, line),
            News::Entering(group, visit) => self.begin_visit(id, group, visit),
            News::Left(group) => self.end_visit(id, group),
            News::GroupUnused(group, visit) => self.return_group(id, group, visit),
            News::Appetite(appetite) => self.change_run(id, |run| run.appetite = appetite),
            News::JobsRecalled(earlier) => self.recall_jobs(id, earlier),
            News::MemoryAlarm(is_on) => self.change_run(id, |run| run.has_memory_alarm = is_on),
            News::OutOfMemory(kill) if self.restart_after(id, &kill) => {}
            News::OutOfMemory(kill) => self.kill_for_memory(id, &kill),
            News::CannotBeRestarted(obstacle) => self.give_up_restart(id, obstacle),
            News::SharerEnded(process) => {
                self.change_run(id, |run| run.sharers.retain(|it| it.process != process))
            }
            News::LeaseClosed => self.close_lease(id),
            News::Ended(used) => self.end(id, used.map(|used| *used)),
        }
    }

    fn obey(&mut self, caller: &Caller, command: Command) -> Reply {
        self.serve();
        let done = |()| None;
        match command {
            Command::Acquire(id, request, process) => {
                self.acquire(caller, id, &request, process).map(|id| Some(Issued::Grant(id)))
            }
            Command::Reserve(id, request, secret) => self.reserve(caller, id, &request, &secret),
            Command::Renew(id, token, lifetime) => self.renew(id, &token, lifetime),
            Command::SetOffer(words, time) => self.set_offer(caller, &words, time).map(done),
            Command::Drain(unit, drained) => self.drain(caller, unit, drained).map(done),
            Command::Resize(id, words, time) => self.resize(caller, id, &words, time).map(done),
            Command::Pause(id, paused) => self.pause(caller, id, paused).map(done),
            Command::PauseAll(paused) => {
                self.pause_all(caller, paused);
                Ok(None)
            }
            Command::Cancel(id) => self.cancel(caller, id).map(done),
        }
    }

    fn tell(&mut self, event: Event) {
        self.output.is_serving_due = true;
        self.scheduler.note(event, self.now.awake).into_iter().for_each(|it| self.act(it));
    }

    fn serve(&mut self) {
        while take(&mut self.output.is_serving_due) {
            self.scheduler.serve().into_iter().for_each(|action| self.act(action));
        }
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Admit(id) => self.admit(id),
            Action::Refuse { id, misfit } => self.refuse(id, misfit.to_string()),
            Action::Expire(id) => {
                self.kill(id, KillCause::Cancelled, "the reservation expired unclaimed")
            }
            Action::Strand(id) => self.share_or_refuse(id),
            Action::Enter { id, group } => self.let_in(id, &group),
            Action::Bar { id, group, why } => self.bar(id, &group, why),
        }
    }

    fn add(&mut self, origin: Origin, stage: Stage) {
        // No tick comes to an empty host, and that time is no pause's.
        if self.builds.is_empty() {
            self.pauses_reviewed = self.now.awake;
        }
        self.touch(origin.id);
        self.first_processes.extend(origin.process);
        self.builds.insert(origin.id, Build::new(origin, stage));
    }

    /// Marks a build whose target or view may have changed.
    fn touch(&mut self, id: Id) {
        self.output.touched.push(id);
    }

    fn change_run(&mut self, id: Id, change: impl FnOnce(&mut Run)) {
        if let Some(run) = self.builds.get_mut(&id).and_then(|build| build.stage.live_run()) {
            change(run);
            self.touch(id);
        }
    }

    fn admitted(&self, id: Id) -> Option<Admitted<'_>> {
        let (build, grant) = (self.builds.get(&id)?, self.scheduler.grant(id)?);
        Some(Admitted { id, build, run: build.stage.run()?, grant })
    }

    fn all_admitted(&self) -> impl Iterator<Item = Admitted<'_>> {
        self.scheduler.grants().filter_map(|(id, _)| self.admitted(id))
    }

    /// The admitted builds that have processes, unlike leases and reservations.
    fn with_processes(&self) -> impl Iterator<Item = Admitted<'_>> {
        self.all_admitted().filter(|it| it.build.origin.process.is_some())
    }
}

/// A build that has a grant.
#[derive(Clone, Copy)]
pub(crate) struct Admitted<'a> {
    id: Id,
    build: &'a Build,
    run: &'a Run,
    grant: &'a Grant,
}
