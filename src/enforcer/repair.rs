//! Bringing one build in line with its goal.

use std::io;

use anyhow::{Context, Result};
use governor::{Confinement, Goal, Id, Input, Limits, News};
use tracing::warn;

use super::{Build, Enforcer, Site};
use crate::cgroup::{Alert, Cgroup};
use crate::freezer;
use crate::host::{self, Process};
use crate::sampler::Task;
use crate::sandbox::{Quota, lower_build_cores};

const FIRST_TO_DIE_OOM_SCORE: &str = "1000";

impl Enforcer {
    pub(super) fn repair(&mut self, id: Id) {
        let Some(mut build) = self.builds.remove(&id) else { return };
        let outcome = match build.goal.clone() {
            Goal::Catch => self.catch(&mut build).context("it could not be traced"),
            Goal::Count if build.is_saved() && !build.done.is_started => {
                build.mark_started();
                Ok(())
            }
            Goal::Wait | Goal::Count => Ok(()),
            Goal::Run(_) if build.done.restarter.is_some() || build.done.is_restarted => Ok(()),
            Goal::Run(_) if build.waits_for_its_ports() => Ok(()),
            Goal::Run(wanted) => {
                let confined = self.confine(&mut build, &wanted);
                let next = wanted.restart.filter(|_| confined.is_ok() && build.done.is_started);
                next.into_iter().for_each(|next| self.begin_restart(&mut build, next));
                confined.context("it could not be confined")
            }
            Goal::Join { parent, stays_with_daemon, build_cores } => self
                .join(&build, Some(parent).filter(|_| !stays_with_daemon), build_cores)
                .context("it could not be moved into its parent's grant"),
            Goal::Kill => {
                build.kill(&self.site);
                Ok(())
            }
        };
        // The sampler must follow the build even after a failure, or its end would never be
        // noticed.
        build.have_followed();
        build.report_failure(&self.site, outcome);
        build.save(&mut self.site.store);
        self.chores.note(&build);
        self.builds.insert(id, build);
    }

    /// The processes move last, since a frozen sandbox starts to run as it leaves the lobby.
    fn confine(&mut self, build: &mut Build, wanted: &Confinement) -> Result<()> {
        let cgroup = build.cgroup(&self.site);
        if !build.is_saved() {
            // Until it is stored it gets nothing new, since the next agent would not know of that.
            return if build.done.is_started { build.relieve(&cgroup, wanted) } else { Ok(()) };
        }
        let is_sandbox = build.record.origin.source.is_sandbox();
        let has_not_run = build.has_no_mounts();
        if !build.done.is_started {
            match self.copy_daemon_limits(&build.record) {
                Err(error) if !is_sandbox => {
                    build.report_notice(format!("it has lost limits of its service: {error}"))
                }
                Err(error) if has_not_run => {
                    build.report(News::DaemonLimitsNotCopied(error.to_string()));
                    return Ok(());
                }
                _ => {}
            }
            cgroup.create()?;
            // A cgroup that was followed before it was made has no watch.
            build.done.followed = None;
            build.have_followed();
        }
        build.limit(&cgroup, wanted, &self.host.resources.cores)?;
        if let (None, Some(cap)) = (&build.done.quota, wanted.disk_cap) {
            let sandbox = build.live_process().zip(build.record.origin.workplace.as_ref());
            let quota = sandbox.map(|(it, workplace)| Quota::set(&it, workplace, build.id(), cap));
            build.done.quota = Some(quota.and_then(Result::ok));
        }
        if cgroup.is_usable() && self.site.device_filter_error.is_none() {
            build.filter_devices(&cgroup, wanted).context("cannot filter its devices")?;
        }
        let process = build.live_process().filter(|_| !build.done.is_started);
        let outsider = process.as_ref().filter(|it| !is_sandbox && !cgroup.holds(it.pid()));
        // A move is mostly a wait for the kernel, so the directory is made meanwhile.
        let is_shown = std::thread::scope(|scope| {
            let moving = outsider
                .map(|it| std::thread::Builder::new().spawn_scoped(scope, || cgroup.attach(it)))
                .transpose()?;
            let is_shown = build.show(&mut self.site, wanted)?;
            moving.and_then(|thread| thread.join().ok()).transpose()?;
            anyhow::Ok(is_shown)
        })?;
        build.give_job_slots(&mut self.site.gate, wanted.job_slots);
        // If the gate has died, it starts when the next gate has given it its directory.
        if is_shown && !build.done.is_started {
            build.save(&mut self.site.store);
            build.start(&self.site, wanted, is_sandbox && has_not_run)?;
        }
        if build.done.is_started {
            build.relieve(&cgroup, wanted)?;
            build.check_left_groups(&cgroup, wanted);
        }
        build.watch_sharers();
        Ok(())
    }

    /// With no `parent`, the sandbox goes back to its daemon's cgroup.
    fn join(&self, build: &Build, parent: Option<Id>, build_cores: Option<u64>) -> Result<()> {
        let (Some(process), lobby) = (build.live_process(), build.cgroup(&self.site)) else {
            return Ok(());
        };
        build_cores.inspect(|cores| drop(lower_build_cores(&process, *cores)));
        let home = |parent: Id| Some(self.builds.get(&parent)?.cgroup(&self.site));
        match parent.map(|parent| (parent, home(parent).filter(Cgroup::is_populated))) {
            Some((parent, Some(home))) => {
                let limits = self.builds.get(&parent).and_then(|it| it.done.limits.as_ref());
                let cores = limits.map(|it| &it.cores).filter(|cores| !cores.is_empty());
                let set_cores = || cores.map(|cores| host::set_cores(process.pid(), cores));
                set_cores();
                freezer::release(&lobby, &home)?;
                // Before Linux 6.2 the move has undone that.
                set_cores();
            }
            None => freezer::return_to_daemon(&process, &lobby)?,
            // The parent has ended. The governor must hear of that first, and then puts this build
            // back in line.
            Some((parent, None)) => {
                self.threads.to_sampler(Task::Alert(parent, Alert::MayHaveChanged));
                let news = News::Failed("killed, because its parent has ended".to_owned());
                self.threads.tell_after_sample(Input::Build(build.id(), news));
                return Ok(());
            }
        }
        build.report(News::Ended(None));
        Ok(())
    }
}

impl Build {
    /// `cores` are all of the host's.
    fn limit(&mut self, cgroup: &Cgroup, wanted: &Confinement, cores: &[u32]) -> io::Result<()> {
        if self.done.limits.as_ref() == Some(&wanted.limits) && !self.has_stale_cap(wanted) {
            return Ok(());
        }
        let found = || Limits { memory_bytes: cgroup.memory_limit(), ..Limits::default() };
        let (before, mut limits) =
            (self.done.limits.take().unwrap_or_else(found), wanted.limits.clone());
        // A cap is never lowered under what the build has grown to since the governor saw it.
        let lower = limits.memory_bytes.filter(|cap| Some(*cap) < before.memory_bytes);
        if lower.is_some_and(|cap| !cgroup.try_lowering_memory(cap)) {
            limits.memory_bytes = before.memory_bytes;
        }
        self.done.limits = Some(limits.clone());
        let has_moved =
            (&limits.cores, &limits.allowed_cores) != (&before.cores, &before.allowed_cores);
        if limits.allowed_cores.is_empty() && !before.allowed_cores.is_empty() {
            limits.allowed_cores = cores.to_vec();
        }
        cgroup.apply(&limits)?;
        if limits.cpu_quota != before.cpu_quota {
            cgroup.limit_cpu(limits.cpu_quota)?;
        }
        if has_moved && !(limits.cores.is_empty() && before.cores.is_empty()) {
            cgroup.move_to_cores(if limits.cores.is_empty() { cores } else { &limits.cores });
        }
        Ok(())
    }

    fn filter_devices(&mut self, cgroup: &Cgroup, wanted: &Confinement) -> io::Result<()> {
        let denied = &wanted.access.denied;
        if self.done.denied.as_ref() != Some(denied) {
            let before = self.done.denied.replace(denied.clone()).unwrap_or_default();
            let mut allowed = wanted.access.direct();
            allowed.extend(before.into_iter().filter(|number| !denied.contains(number)));
            cgroup.filter_devices(denied, &allowed)?;
        }
        Ok(())
    }

    fn start(&mut self, site: &Site, wanted: &Confinement, is_new_sandbox: bool) -> Result<()> {
        let (cgroup, process) = (self.cgroup(site), self.live_process());
        if let Some(process) = &process {
            if let Some(cores) = wanted.build_cores.filter(|_| is_new_sandbox) {
                lower_build_cores(process, cores).unwrap_or_else(|error| {
                    warn!("cannot lower NIX_BUILD_CORES of build {}: {error:#}", self.id())
                });
            }
            if wanted.dies_first && cgroup.has("memory") {
                let _ = std::fs::write(process.proc_path("oom_score_adj"), FIRST_TO_DIE_OOM_SCORE);
            }
        }
        let cores = &wanted.limits.cores;
        // Before Linux 6.2 a move undoes an affinity, so that is set afterwards, before it runs.
        if is_new_sandbox && !cores.is_empty() && cgroup.is_usable() {
            freezer::follow(&cgroup, &mut self.done.is_frozen, true)?;
        }
        if self.record.origin.source.is_sandbox() {
            freezer::start(&self.record, process.as_deref(), &site.tree)?;
        }
        if !cores.is_empty() {
            cgroup.move_to_cores(cores);
        }
        self.relieve(&cgroup, wanted).map(|()| self.mark_started())
    }

    fn mark_started(&mut self) {
        self.done.is_started = true;
        self.report(News::Started);
    }

    fn relieve(&mut self, cgroup: &Cgroup, wanted: &Confinement) -> Result<()> {
        freezer::follow(cgroup, &mut self.done.is_frozen, wanted.is_frozen)?;
        if self.done.kill_limit != wanted.kill_limit
            && cgroup.limit_memory(wanted.kill_limit).is_ok()
        {
            self.done.kill_limit = wanted.kill_limit;
        }
        if wanted.is_swapped_out && !self.done.is_swapped_out {
            let cgroup = cgroup.clone();
            tokio::task::spawn_blocking(move || cgroup.swap_out());
        }
        self.done.is_swapped_out = wanted.is_swapped_out;
        Ok(())
    }

    fn watch_sharers(&mut self) {
        for sharer in self.record.sharers.iter().map(|sharer| sharer.process) {
            if self.done.watched_sharers.insert(sharer) {
                let (id, threads) = (self.id(), self.threads.clone());
                self.tasks.spawn(async move {
                    if let Some(process) = Process::find(sharer) {
                        let _ = process.exited().await;
                    }
                    threads.report(id, News::SharerEnded(sharer));
                });
            }
        }
    }
}
