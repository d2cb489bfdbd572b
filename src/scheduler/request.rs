//! A request as the scheduler sees it, and how one with no declaration is sized.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::feature::{Amounts, MEM, MIB, Needs};

const DEFAULT_MEMORY_ESTIMATE: u64 = 256 * MIB;
/// On a small host the estimate shrinks, so that it alone never holds back this many builds.
const UNDECLARED_BUILDS_THAT_ALWAYS_FIT: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Request {
    /// Declared or set by a rule: a guarantee and a cap.
    pub needs: Needs,
    /// Guessed for what is not declared: counted, and never a cap.
    pub estimate: Amounts,
    /// Set for a reservation.
    pub expires: Option<Duration>,
}

impl Request {
    /// CPU time gets no estimate: the kernel shares it, so running short only slows a build down.
    pub(super) fn sized(needs: Needs, offered_memory: Option<u64>) -> Self {
        let mut estimate = Amounts::default();
        if let (None, Some(offered)) = (needs.base.amount(MEM), offered_memory) {
            estimate
                .set(MEM, DEFAULT_MEMORY_ESTIMATE.min(offered / UNDECLARED_BUILDS_THAT_ALWAYS_FIT));
        }
        Self { needs, estimate, expires: None }
    }

    /// For a grant that only counts.
    pub fn exact(needs: Needs) -> Self {
        Self { needs, ..Self::default() }
    }

    pub fn estimated(&self) -> Vec<String> {
        self.estimate.iter().map(|(name, _)| name.to_owned()).collect()
    }

    /// What admission takes.
    pub fn base(&self) -> Amounts {
        let mut base = self.needs.base.counted();
        base.add(&self.estimate);
        base
    }

    /// The most that the build can ever hold at once.
    pub(super) fn claim(&self, limits: &Amounts) -> Amounts {
        let mut claim = self.base();
        self.needs.groups.values().for_each(|demand| claim.add(&demand.counted()));
        claim.clamp_to(limits);
        claim
    }
}
