//! Limits on processes and threads, so that a fork bomb leaves some to other builds and the host.

use governor::scheduler::Id;
use tracing::warn;

use super::Agent;

impl Agent {
    pub(super) fn tasks_for_one_build(&self) -> u64 {
        self.settings.config.max_tasks.unwrap_or(self.resources.tasks / 4)
    }

    pub(super) fn limit_tasks_of_all_builds(&self) {
        let most = (self.resources.tasks / 4 * 3).max(self.tasks_for_one_build());
        let most = (!self.settings.config.observe_only).then_some(most);
        if let Err(error) = self.site.tree.builds().limit_tasks(most) {
            warn!("cannot limit the builds' processes: {error}");
        }
    }

    /// A failed fork is otherwise only "Resource temporarily unavailable".
    pub(super) fn explain_refused_forks(&mut self, id: Id) {
        let cgroup = self.builds.get(&id).and_then(|build| build.cgroup(&self.site.tree));
        if let Some(most) = cgroup.and_then(|cgroup| cgroup.task_limit_if_reached()) {
            self.say_once(id, format!("it could not start a process or thread, with a limit of {most}; if it needs more, raise `max_tasks`"));
        }
    }
}
