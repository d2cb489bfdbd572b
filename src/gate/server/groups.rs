//! A build is inside a group for as long as it has that group's file open.

use std::sync::Arc;

use fuser::Errno;

use super::state::Shared;
use crate::gate::{Entrance, Report};

#[derive(Debug, Default)]
pub(super) struct Visits {
    /// Counts the visits, so that an answer meant for one is not taken for the next.
    current: u64,
    /// Files that are open, or being opened.
    openers: u64,
    entrance: Option<Entrance>,
}

impl Visits {
    pub fn decide(&mut self, visit: u64, entrance: Entrance) {
        if visit == self.current {
            self.entrance = Some(entrance);
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.openers > 0
    }

    pub fn report(&self, id: u64, group: &str) -> Report {
        let group = group.to_owned();
        if self.is_under_way() {
            Report::Entering { id, group, visit: self.current }
        } else {
            Report::Left { id, group }
        }
    }
}

/// Leaves the group when dropped, if it is the last.
pub(super) struct Opener {
    shared: Arc<Shared>,
    id: u64,
    group: String,
}

pub(super) async fn enter(
    shared: Arc<Shared>,
    id: u64,
    group: String,
    may_wait: bool,
) -> Result<Opener, Errno> {
    let opener = Opener { shared, id, group };
    opener.count(|openers| openers + 1);
    let outcome = opener.shared.wait_for(|state| {
        let Some(visits) = state.visits(id, &opener.group) else { return Some(Err(Errno::ENOENT)) };
        match visits.entrance? {
            Entrance::Inside => Some(Ok(())),
            Entrance::MustWait => (!may_wait).then_some(Err(Errno::EBUSY)),
            Entrance::Barred => Some(Err(Errno::EDEADLK)),
        }
    });
    outcome.await.map(|()| opener)
}

impl Opener {
    fn count(&self, change: impl FnOnce(u64) -> u64) {
        let state = &mut *self.shared.lock();
        let Some(grant) = state.grants.get_mut(&self.id) else { return };
        let visits = grant.visits.entry(self.group.clone()).or_default();
        let before = visits.openers;
        visits.openers = change(before);
        if before == 0 {
            (visits.current, visits.entrance) = (visits.current + 1, None);
        }
        if before == 0 || visits.openers == 0 {
            state.agent.report(visits.report(self.id, &self.group));
        }
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        self.count(|openers| openers.saturating_sub(1));
    }
}
