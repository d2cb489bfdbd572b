//! The line. Equal requests share a lane, so a thousand of one kind hide no other behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Id, Request};

#[derive(Debug, Default)]
pub(super) struct Queue {
    requests: BTreeMap<Id, Arc<Request>>,
    lanes: BTreeMap<Arc<Request>, BTreeSet<Id>>,
    heads: BTreeMap<Id, Arc<Request>>,
}

impl Queue {
    pub fn push(&mut self, id: Id, request: Request) {
        let shared = self
            .lanes
            .get_key_value(&request)
            .map_or_else(|| Arc::new(request.clone()), |(known, _)| known.clone());
        self.edit_lane(&shared, |lane| lane.insert(id));
        self.requests.insert(id, shared);
    }

    pub fn remove(&mut self, id: Id) -> Option<Request> {
        let request = self.requests.remove(&id)?;
        self.edit_lane(&request, |lane| lane.remove(&id));
        Some(Arc::unwrap_or_clone(request))
    }

    pub fn get(&self, id: Id) -> Option<&Request> {
        self.requests.get(&id).map(Arc::as_ref)
    }

    /// The first of each lane, oldest first.
    pub fn heads(&self) -> impl Iterator<Item = (Id, &Request)> {
        self.heads.iter().map(|(id, request)| (*id, request.as_ref()))
    }

    pub fn ahead_of(&self, id: Id) -> usize {
        self.requests.range(..id).count()
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn into_requests(self) -> impl Iterator<Item = (Id, Request)> {
        self.requests.into_iter().map(|(id, request)| (id, Arc::unwrap_or_clone(request)))
    }

    fn edit_lane(&mut self, request: &Arc<Request>, edit: impl FnOnce(&mut BTreeSet<Id>) -> bool) {
        let lane = self.lanes.entry(request.clone()).or_default();
        if let Some(head) = lane.first() {
            self.heads.remove(head);
        }
        edit(lane);
        match lane.first() {
            Some(head) => drop(self.heads.insert(*head, request.clone())),
            None => drop(self.lanes.remove(request)),
        }
    }
}
