//! Telling connections what has changed. One that does not keep up is dropped, never waited for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use governor::{Change, Denial, HostView, Id};
use tokio::sync::mpsc;

use super::Handle;

/// A subscriber that falls this many signals behind is dropped.
const BACKLOG: usize = 16_384;

pub type SubscriberId = u64;

#[derive(Debug)]
pub enum Signal {
    Host { before: HostView, after: HostView },
    Grant(Change),
}

#[derive(Default)]
pub(super) struct Subscribers {
    last_id: SubscriberId,
    senders: BTreeMap<SubscriberId, mpsc::Sender<Arc<Signal>>>,
    to_everything: BTreeSet<SubscriberId>,
    /// Those that hear of one grant only. If thousands of waiting clients each heard of all the
    /// others, the cost would be their number squared.
    followers: BTreeMap<Id, BTreeSet<SubscriberId>>,
    host: HostView,
}

impl Subscribers {
    pub fn announce(&mut self, changes: Vec<Change>, host: HostView) {
        for change in changes {
            let followers = match &change {
                Change::Added(view) | Change::Updated(view) => {
                    self.followers.get(&view.id).cloned()
                }
                Change::Notice(id, _) => self.followers.get(id).cloned(),
                Change::Removed(id) => self.followers.remove(id),
            };
            self.broadcast(followers.unwrap_or_default(), Signal::Grant(change));
        }
        if host != self.host {
            let before = std::mem::replace(&mut self.host, host.clone());
            self.broadcast(BTreeSet::new(), Signal::Host { before, after: host });
        }
    }

    fn broadcast(&mut self, followers: BTreeSet<SubscriberId>, signal: Signal) {
        let signal = Arc::new(signal);
        (&followers | &self.to_everything).into_iter().for_each(|it| self.send(it, signal.clone()));
    }

    fn send(&mut self, subscriber: SubscriberId, signal: Arc<Signal>) {
        if self.senders.get(&subscriber).is_some_and(|sender| sender.try_send(signal).is_err()) {
            self.senders.remove(&subscriber);
        }
    }
}

impl Handle {
    pub fn subscribe(&self) -> (SubscriberId, mpsc::Receiver<Arc<Signal>>) {
        let ((sender, signals), subscribers) =
            (mpsc::channel(BACKLOG), &mut self.lock().subscribers);
        subscribers.last_id += 1;
        subscribers.senders.insert(subscribers.last_id, sender);
        subscribers.to_everything.insert(subscribers.last_id);
        (subscribers.last_id, signals)
    }

    pub fn unsubscribe(&self, subscriber: SubscriberId) {
        self.narrow(subscriber);
        self.lock().subscribers.senders.remove(&subscriber);
    }

    /// From now on it hears only of the grants that it follows.
    pub fn narrow(&self, subscriber: SubscriberId) {
        self.lock().subscribers.to_everything.remove(&subscriber);
    }

    /// Also repeats what has been said about the grant, and where it stands.
    pub fn follow(&self, subscriber: SubscriberId, id: Id) -> Result<(), Denial> {
        let shared = &mut *self.lock();
        let lines = shared.governor.lines_of(id).ok_or(Denial::NoSuchGrant(id))?;
        let (view, subscribers) = (shared.governor.grant_view(id), &mut shared.subscribers);
        if view.is_some() {
            let followers = subscribers.followers.entry(id).or_default();
            followers.retain(|follower| subscribers.senders.contains_key(follower));
            followers.insert(subscriber);
        }
        let notices = lines.into_iter().map(|line| Change::Notice(id, line));
        for change in notices.chain([view.map_or(Change::Removed(id), Change::Updated)]) {
            subscribers.send(subscriber, Arc::new(Signal::Grant(change)));
        }
        Ok(())
    }
}
