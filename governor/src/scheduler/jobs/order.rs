//! The order in which waiting jobs are offered a core.
//!
//! Users take turns, by their weights. A user's builds share by how much each has left, so that they end together
//! and none is left to end alone. Large jobs go before all that, since few of them can overlap, and
//! a gap between two is lost for good. The small ones are saved to run beside them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::{Id, Job, PATIENCE, Supply, Tenant};

/// A job is large if it takes more than its room divided by this.
const LARGE_PART: u64 = 4;

/// `cores` are those that each build is using.
pub(super) fn in_order_of_starting<'a>(
    mut line: Vec<&'a Job>,
    supply: &Supply,
    cores: &BTreeMap<Id, u64>,
    room_of: impl Fn(&Job) -> u64,
    now: Duration,
) -> Vec<&'a Job> {
    let tenant = |id: Id| supply.tenants.get(&id).copied().unwrap_or_default();
    line.sort_by_key(|job| (Reverse(job.time_left()), job.pid()));

    let mut of_build: BTreeMap<Id, u64> = cores.clone();
    sort_by_turn(&mut line, |job| {
        let (turn, tenant) = (next(of_build.entry(job.build).or_default()), tenant(job.build));
        let is_starved = turn == 0 && tenant.stalled_since.is_some_and(|it| now >= it + PATIENCE);
        let size = Some(job.expected_peak()).filter(|peak| *peak > room_of(job) / LARGE_PART);
        let share = turn as f64 / tenant.time_left.as_secs_f64().max(1.0).sqrt();
        let starved_since = tenant.stalled_since.filter(|_| is_starved).unwrap_or(Duration::MAX);
        (starved_since, Reverse(size), (share * 1e6) as u64, Reverse(tenant.time_left))
    });

    let mut of_user: BTreeMap<u32, u64> = BTreeMap::new();
    cores.iter().for_each(|(id, count)| *of_user.entry(tenant(*id).user).or_default() += count);
    sort_by_turn(&mut line, |job| {
        let Tenant { user, weight, .. } = tenant(job.build);
        let turn = next(of_user.entry(user).or_default()) * 1000 / weight.max(1);
        let overdue_since =
            job.passed_over.filter(|_| job.is_overdue(now)).unwrap_or(Duration::MAX);
        // A parent keeps its memory until its child is through.
        (!job.birth.has_deadline, job.birth.parent.is_none(), overdue_since, turn)
    });
    line
}

/// The keys are made once each, in the line's present order, and equal ones keep that order.
fn sort_by_turn<Key: Ord>(line: &mut Vec<&Job>, mut key: impl FnMut(&Job) -> Key) {
    let mut keyed: Vec<(Key, &Job)> = line.iter().map(|job| (key(job), *job)).collect();
    keyed.sort_by(|one, other| one.0.cmp(&other.0));
    *line = keyed.into_iter().map(|(_, job)| job).collect();
}

fn next(count: &mut u64) -> u64 {
    std::mem::replace(count, *count + 1)
}
