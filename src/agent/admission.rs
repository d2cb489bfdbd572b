//! Feeding the scheduler and acting on its answers, from a request's submission to its end.

use governor::feature::MEM;
use governor::scheduler::{Action, Event, Id};
use tracing::{debug, info};

use super::Agent;
use crate::cgroup::{Alert, Cgroup, OutOfMemory};
use crate::host::{self, ProcessIdentity};

const STORIES_KEPT: usize = 256;

impl Agent {
    pub(super) fn feed(&mut self, event: Event) {
        for action in self.scheduler.handle(event, host::now()) {
            match action {
                Action::Admit(id) => self.admit(id),
                Action::Refuse { id, misfit } => {
                    self.condemn(id, format!("can never run here: {misfit}"))
                }
                Action::Expire(id) => {
                    self.condemn(id, "the reservation expired unclaimed".to_owned())
                }
                Action::Strand(id) => self.share_or_condemn(id),
                Action::Enter { id, group } => self.let_in(id, &group),
                Action::Bar { id, group, why } => self.bar(id, &group, why),
            }
        }
        self.limit_pool();
        self.steer_jobs();
    }

    /// Puts a build whose record has its request into the line.
    pub(super) fn submit(&mut self, id: Id, reservation: Option<Id>) {
        let Some(request) = self.builds.get(&id).and_then(|build| build.record.request.clone())
        else {
            return;
        };
        self.subscribers.touch(id);
        self.observe();
        self.feed(match reservation {
            Some(reservation) => Event::Claimed { id, request, reservation },
            None => Event::Submitted { id, request },
        });
        if self.builds.get(&id).is_some_and(|build| !build.is_granted()) {
            self.save(id);
            self.explain_wait(id);
        }
    }

    pub(super) fn heed(&mut self, id: Id, alert: Alert) {
        let _ = match (alert, self.builds.get(&id).filter(|build| build.is_granted())) {
            (Alert::Shortage, Some(build)) => {
                build.cgroup(&self.site.tree).unwrap_or_default().freeze()
            }
            (Alert::ShortageOver, Some(build)) => build.settle_freezer(&self.site.tree),
            _ => Ok(()),
        };
        self.check(id);
    }

    /// Watches the cgroup that the build is in, or is about to move to.
    pub(super) fn watch(&mut self, id: Id, cgroup: &Cgroup) -> std::io::Result<()> {
        let Some(build) = self.builds.get_mut(&id) else { return Ok(()) };
        // Two watches on one file are one to the kernel, so the old must go first.
        build.watch = None;
        build.watch = Some(self.watcher.watch(id, cgroup)?);
        self.handle.post(move |agent| agent.check(id));
        Ok(())
    }

    /// Looks at a build whose processes may have ended or run out of memory.
    pub(super) fn check(&mut self, id: Id) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        let has_ended = build.has_ended(&self.site.tree);
        if build.exit.is_none() && build.process.as_ref().is_some_and(|process| !process.is_alive())
        {
            build.exit = build.record.process.and_then(ProcessIdentity::exit_status);
        }
        let cgroup = build.cgroup(&self.site.tree).filter(|_| build.fate.is_none());
        if let Some((cause, cgroup)) =
            cgroup.and_then(|cgroup| Some((cgroup.out_of_memory()?, cgroup)))
        {
            let victim = cgroup.memory_name().and_then(|name| self.kernel_log.victim_in(name));
            let victim = victim.unwrap_or("a process").to_owned();
            self.condemn_for_memory(id, cause, &victim);
        }
        if has_ended {
            if self.builds.get(&id).is_some_and(|it| !it.exit.is_some_and(|exit| exit.success())) {
                self.explain_refused_forks(id);
            }
            self.end(id);
        }
    }

    pub(super) fn condemn_for_memory(&mut self, id: Id, cause: OutOfMemory, victim: &str) {
        let (Some(build), Some(grant)) = (self.builds.get_mut(&id), self.scheduler.grant(id))
        else {
            return self.condemn(
                id,
                format!("out of memory: {victim} was killed, because the host itself ran out"),
            );
        };
        let marked =
            build.cgroup(&self.site.tree).and_then(|cgroup| build.meter.marked_peak(&cgroup));
        let had = grant.cap(MEM).unwrap_or(build.meter.sample.peak_bytes.max(marked.unwrap_or(0)));
        build.starvation = Some((grant.request.needs.clone(), had));
        self.condemn(id, self.explain_out_of_memory(id, cause, victim, had));
    }

    /// Says why, and ends the build. What it holds stays taken until its processes are gone.
    pub(super) fn condemn(&mut self, id: Id, reason: String) {
        let Some(build) = self.builds.get_mut(&id).filter(|build| build.fate.is_none()) else {
            return;
        };
        info!("{} ({id}): {reason}", build.record.name);
        build.fate = Some(reason.clone());
        self.say(id, reason);
        match self.builds.get(&id) {
            Some(build) if build.has_confined_processes() => {
                build.kill(&self.site.tree);
                self.handle.post(move |agent| agent.check(id));
            }
            _ => self.end(id),
        }
    }

    pub(super) fn end(&mut self, id: Id) {
        self.announce_end(id);
        let Some(mut build) = self.builds.remove(&id) else { return };
        self.remember(&mut build);
        debug!("{} ({id}) ended", build.record.name);
        if build.is_granted() && build.record.process.is_some() {
            self.site.gate.withdraw(id);
        }
        let lobby = build.record.source.is_sandbox().then(|| build.record.lobby(&self.site.tree));
        let cgroups = build.cgroup(&self.site.tree).into_iter().chain(lobby);
        self.leftovers.extend(cgroups.filter(|cgroup| cgroup.remove().is_err()));
        self.store.forget(id);
        if build.record.request.is_some() || build.fate.is_some() {
            self.ended.push_back(build.story(super::State::Ended));
            self.ended.drain(..self.ended.len().saturating_sub(STORIES_KEPT));
        }
        if self.scheduler.is_anyone_waiting() || !self.scheduler.plan().held.is_empty() {
            self.limit_pool();
            self.look();
        }
        self.feed(Event::Ended(id));
        if !build.record.daemon_limits.cgroups.is_empty() {
            self.site.tree.remove_empty_copies();
        }
    }

    fn admit(&mut self, id: Id) {
        let (Some(build), Some(grant)) = (self.builds.get_mut(&id), self.scheduler.grant(id))
        else {
            return;
        };
        if build.fate.is_some() {
            return;
        }
        build.record.request = Some(grant.request.clone());
        build.record.holding = Some(grant.holding.clone());
        build.record.memory_offered = self.scheduler.capacity().stated(MEM);
        debug!("{} ({id}) admitted with {}", build.record.name, grant.request.needs);
        let job_limit = grant.request.job_limit();
        if grant.request.is_elastic() {
            self.lookout.expect_growth();
        }
        self.explain_end_of_wait(id, "admitted");
        job_limit.into_iter().for_each(|jobs| self.explain_job_limit(id, jobs));
        self.confine_or_kill(id);
        self.subscribers.touch(id);
    }
}
