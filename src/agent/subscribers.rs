//! Telling connections what has changed. One that does not keep up is dropped, never waited for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use governor::scheduler::Id;
use tokio::sync::mpsc;

use super::{Agent, Denial, GrantView, HostView, State};

const BACKLOG: usize = 16_384;

pub type SubscriberId = u64;

#[derive(Debug)]
pub enum Change {
    Host { before: HostView, after: HostView },
    Added(GrantView),
    Updated(GrantView),
    Notice(Id, String),
    Removed(Id),
}

#[derive(Default)]
pub(super) struct Subscribers {
    last_id: SubscriberId,
    senders: BTreeMap<SubscriberId, mpsc::Sender<Arc<Change>>>,
    to_everything: BTreeSet<SubscriberId>,
    /// With thousands waiting, each hearing of all the others would cost their number squared.
    followers: BTreeSet<(Id, SubscriberId)>,
    host: HostView,
    announced: BTreeSet<Id>,
    touched: BTreeSet<Id>,
}

impl Subscribers {
    /// Marks a grant as changed.
    pub fn touch(&mut self, id: Id) {
        self.touched.insert(id);
    }

    fn broadcast(&mut self, about: Option<Id>, change: Change) {
        let followers = about
            .into_iter()
            .flat_map(|id| self.followers.range((id, 0)..=(id, SubscriberId::MAX)))
            .map(|(_, follower)| follower);
        let audience: Vec<SubscriberId> = followers.chain(&self.to_everything).copied().collect();
        let change = Arc::new(change);
        audience.into_iter().for_each(|subscriber| self.send(subscriber, change.clone()));
    }

    fn send(&mut self, subscriber: SubscriberId, change: Arc<Change>) {
        if self.senders.get(&subscriber).is_some_and(|sender| sender.try_send(change).is_err()) {
            self.senders.remove(&subscriber);
        }
    }
}

impl Agent {
    pub fn subscribe(&mut self) -> (SubscriberId, mpsc::Receiver<Arc<Change>>) {
        let (sender, changes) = mpsc::channel(BACKLOG);
        let subscribers = &mut self.subscribers;
        subscribers.last_id += 1;
        subscribers.senders.insert(subscribers.last_id, sender);
        subscribers.to_everything.insert(subscribers.last_id);
        (subscribers.last_id, changes)
    }

    pub fn unsubscribe(&mut self, subscriber: SubscriberId) {
        self.subscribers.senders.remove(&subscriber);
        self.subscribers.to_everything.remove(&subscriber);
        self.subscribers.followers.retain(|(_, follower)| *follower != subscriber);
    }

    /// From now on it hears only of the grants that it follows.
    pub fn narrow(&mut self, subscriber: SubscriberId) {
        self.subscribers.to_everything.remove(&subscriber);
    }

    /// Also repeats what has been said about the grant, and where it stands.
    pub fn follow(&mut self, subscriber: SubscriberId, id: Id) -> Result<(), Denial> {
        self.narrow(subscriber);
        self.check(id);
        self.announce_changes();
        let live = self.builds.get(&id).map(|build| build.said.iter().cloned().collect());
        let lines: Vec<String> = live
            .or_else(|| {
                self.ended.iter().rfind(|story| story.id == id).map(|story| story.lines.clone())
            })
            .ok_or(Denial::NoSuchGrant(id))?;
        let now = self.grant_view(id).map_or(Change::Removed(id), Change::Updated);
        if matches!(now, Change::Updated(_)) {
            self.subscribers.followers.insert((id, subscriber));
        }
        let changes = lines.into_iter().map(|line| Change::Notice(id, line)).chain([now]);
        changes.for_each(|change| self.subscribers.send(subscriber, Arc::new(change)));
        Ok(())
    }

    pub(super) fn announce_changes(&mut self) {
        std::mem::take(&mut self.subscribers.touched)
            .into_iter()
            .for_each(|id| self.announce_grant(id));
        let after = self.host_view();
        if after != self.subscribers.host {
            let before = std::mem::replace(&mut self.subscribers.host, after.clone());
            self.subscribers.broadcast(None, Change::Host { before, after });
        }
    }

    pub(super) fn announce_notice(&mut self, id: Id, line: String) {
        // It is not `granted` until it is confined, and that may be yet to come.
        if !self.subscribers.announced.contains(&id)
            && self.builds.get(&id).is_some_and(|build| !build.is_granted())
        {
            self.announce_grant(id);
        }
        self.subscribers.touch(id);
        self.subscribers.broadcast(Some(id), Change::Notice(id, line));
    }

    pub(super) fn announce_end(&mut self, id: Id) {
        if let Some(view) = self.grant_view(id).filter(|_| self.subscribers.announced.remove(&id)) {
            self.subscribers
                .broadcast(Some(id), Change::Updated(GrantView { state: State::Ended, ..view }));
            self.subscribers.broadcast(Some(id), Change::Removed(id));
        }
    }

    fn announce_grant(&mut self, id: Id) {
        let Some(view) = self.grant_view(id) else { return };
        let is_new = self.subscribers.announced.insert(id);
        self.subscribers
            .broadcast(Some(id), if is_new { Change::Added(view) } else { Change::Updated(view) });
    }
}
