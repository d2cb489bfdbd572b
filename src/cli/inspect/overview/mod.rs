//! What `status` and `top` both show: whether all is well, why builds wait, and when they will be done.

mod builds;
mod meters;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use governor::text::{counted, join, label, roughly};
use governor::{Activity, GrantView, Status};

pub use builds::{Notes, restarts};
pub use meters::Meter;

pub struct Overview {
    /// Its grants are in the order in which they are shown.
    pub status: Status,
    pub viewer: u32,
    user_names: BTreeMap<u32, String>,
}

impl Overview {
    pub fn new(status: Status) -> Self {
        Self::for_user(status, rustix::process::geteuid().as_raw(), crate::host::user_name)
    }

    fn for_user(mut status: Status, viewer: u32, name_of: fn(u32) -> Option<String>) -> Self {
        status.grants.sort_by_key(|grant| (grant.place, grant.id));
        let mut user_names: BTreeMap<u32, String> = BTreeMap::new();
        for uid in status.grants.iter().map(|it| it.user).chain(status.paused_users.clone()) {
            let name = || name_of(uid).map_or_else(|| uid.to_string(), |name| label(&name));
            user_names.entry(uid).or_insert_with(name);
        }
        Self { status, viewer, user_names }
    }

    pub fn user_name(&self, uid: u32) -> &str {
        self.user_names.get(&uid).map_or("", String::as_str)
    }

    pub fn headline(&self) -> String {
        let Status { host, seconds_left, without_history, .. } = &self.status;
        let lacks =
            |it: &&GrantView| [Activity::Frozen, Activity::Restarting].contains(&it.activity);
        let lacking = self.status.grants.iter().find(lacks);
        let verdict = match self.warnings().len() {
            _ if host.drained => "The host is drained.".to_owned(),
            _ if host.paused => "The host is paused.".to_owned(),
            0 => lacking.map_or("All is well.".to_owned(), |it| format!("Short of {}.", it.cause)),
            count => format!("{}.", counted(count, "warning")),
        };
        let stopped = [Activity::Frozen, Activity::Paused].map(|it| (self.count(it), it));
        let admitted = self.status.grants.len() - self.count(Activity::Waiting);
        let running = (admitted - stopped[0].0 - stopped[1].0, Activity::Running);
        let counts = [running].into_iter().chain(stopped.into_iter().filter(|it| it.0 > 0));
        let counts = counts.chain([(self.count(Activity::Waiting), Activity::Waiting)]);
        let counts = join(counts.map(|(count, what)| format!("{count} {what}")), ", ");
        let left = seconds_left.map(|seconds| roughly(Duration::from_secs(seconds)));
        let time = match (left, *without_history) {
            (Some(left), 0) => format!("; {left} left in all"),
            (Some(left), unknown) => format!("; {left} left in all ({unknown} guessed)"),
            (None, 0) => String::new(),
            (None, unknown) => format!("; no time yet ({unknown} with no history)"),
        };
        format!("{verdict} {counts}{time}.")
    }

    pub fn warnings(&self) -> Vec<String> {
        let all = self.status.troubles.iter().chain(&self.status.unenforced);
        all.map(|sentence| format!("warning: {sentence}")).collect()
    }

    /// What people have done to the host, and how to undo it.
    pub fn steering(&self) -> Vec<String> {
        let Status { host, overrides, paused_users, .. } = &self.status;
        let until = |command: &str| format!("No build starts until `buildgovernor {command}`.");
        let holds = [host.drained.then(|| until("undrain")), host.paused.then(|| until("resume"))];
        let by_user = |uid: &u32| {
            format!(
                "No build of {} starts until they run `buildgovernor resume`.",
                self.user_name(*uid)
            )
        };
        let set = |it: &String| {
            format!("The offer is set to {it}; `buildgovernor set --reset` undoes that.")
        };
        let holds = holds.into_iter().flatten();
        holds.chain(paused_users.iter().map(by_user)).chain(overrides.iter().map(set)).collect()
    }

    /// The viewer's own first, and otherwise the first in line.
    pub fn first_waiter(&self) -> Option<&GrantView> {
        let waiters = self.status.grants.iter().filter(|grant| !grant.cause.is_empty());
        waiters.min_by_key(|grant| grant.user != self.viewer)
    }

    fn count(&self, activity: Activity) -> usize {
        self.status.grants.iter().filter(|grant| grant.activity == activity).count()
    }
}

/// Lines after the first are indented a little further.
pub fn wrap(text: &str, indent: &str, width: usize) -> Vec<String> {
    let further = format!("{indent}  ");
    let options = textwrap::Options::new(width).initial_indent(indent).subsequent_indent(&further);
    let options = options.word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(String::from).collect()
}
