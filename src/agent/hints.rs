//! Amounts that another scheduler only counts by. They may make a command wait, and they never
//! refuse, cap or kill it.

use governor::feature::{CPU, Feature, MAX_WORDS, MEM, Needs};
use governor::scheduler::Request;

use super::Agent;

impl Agent {
    /// Adds to `needs` as much of each hint as the host has. A need of `cpu` or `mem` is a cap, so
    /// a hint only raises one that is there.
    pub(super) fn add_hints(&self, mut needs: Needs, hints: &[String]) -> Needs {
        let capacity = self.scheduler.capacity();
        for Feature { name, amount, .. } in readable(hints) {
            let amount = amount.map(|it| it.min(capacity.stated(&name).unwrap_or(it)));
            let would_cap =
                [CPU, MEM].contains(&name.as_str()) && needs.base.amount(&name).is_none();
            if self.scheduler.offered().offer.names(&name) && amount != Some(0) && !would_cap {
                needs.insert(Feature { group: None, name, amount });
            }
        }
        needs
    }
}

/// The scheduler shrinks an estimate to what the host has.
pub(super) fn raise_estimate(request: &mut Request, hints: &[String]) {
    let hinted =
        readable(hints).filter(|hint| hint.name == MEM).filter_map(|hint| hint.amount).max();
    if let Some((hinted, own)) = hinted.zip(request.estimate.stated(MEM)) {
        request.estimate.set(MEM, hinted.max(own));
    }
}

/// A name that we cannot read is one that we do not offer.
fn readable(hints: &[String]) -> impl Iterator<Item = Feature> {
    hints.iter().take(MAX_WORDS).filter_map(|word| Feature::parse(word, &[]).ok())
}
