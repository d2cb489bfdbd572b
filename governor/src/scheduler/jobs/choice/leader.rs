//! In each room the *leader* is the job that would be the worst to lose. It gets its memory, from
//! the others if need be, and nothing starts while it is paused. So some job always finishes.

use std::collections::BTreeSet;

use super::{Job, JobGoal, PATIENCE, Round, State};
use crate::feature::MIB;

/// Paging out or rewinding a smaller job would free nothing.
const LEAST_TO_GIVE: u64 = 2 * MIB;

impl<'a> Round<'a> {
    /// `jobs` are all the jobs in the leader's room.
    pub(super) fn lead(&mut self, leader: &'a Job, jobs: &[&'a Job], parents: &BTreeSet<u32>) {
        let Some(room) = self.room(leader) else { return };
        let is_on_its_way = |it: &&Job| {
            let is_stuck = self.tenant(it).is_frozen || it.runs() && it.reading.is_asleep;
            let is_rewinding = matches!(it.state, State::Rewinding { .. });
            it.was_started && !is_stuck && !is_rewinding && !parents.contains(&it.pid())
        };
        let can_be_held = leader.can_be_held(self.now);
        if room.stays_safe(leader) {
            return self.run(leader);
        }
        let can_wait_for_another =
            can_be_held && jobs.iter().copied().filter(is_on_its_way).any(|it| room.stays_safe(it));
        if room.has_step_for(leader) && !can_wait_for_another {
            return self.run(leader);
        }
        let short = (room.taken + 2 * leader.step()).saturating_sub(room.bytes);
        let can_wait = can_be_held && room.free() > 0;
        self.closed.insert(self.owner(leader));
        if can_be_held {
            self.hold(leader)
        } else {
            self.run(leader)
        }
        let can_swap = self.supply.has_swap
            && self.owner(leader).is_none()
            && !jobs.iter().any(|job| job.has_failed_to_page_out(self.now));
        if can_wait_for_another || self.take_from_others(leader, jobs, parents, short, can_swap) {
            return;
        }
        self.corner(leader, jobs, can_wait && !can_swap, can_be_held && !can_swap);
    }

    /// Pages out or rewinds other jobs until `bytes` are freed. False if none has anything to give.
    fn take_from_others(
        &mut self,
        leader: &Job,
        jobs: &[&Job],
        parents: &BTreeSet<u32>,
        bytes: u64,
        can_swap: bool,
    ) -> bool {
        let can_give = |job: &&Job| {
            let is_movable = job.can_be_held(self.now)
                && !self.tenant(job).is_frozen
                && !parents.contains(&job.pid());
            let has_way =
                if can_swap { !job.has_paged_out(self.now) } else { job.birth.can_repeat };
            job.pid() != leader.pid() && is_movable && has_way && job.reading.bytes >= LEAST_TO_GIVE
        };
        let mut givers: Vec<&Job> = jobs.iter().copied().filter(can_give).collect();
        // Jobs that are already rewinding come first, and then those that lose least for each byte.
        givers.sort_by_key(|job| {
            let loss = job.progress().as_nanos() * 1024 / u128::from(job.reading.bytes);
            (!matches!(job.state, State::Rewinding { .. }), job.birth.has_deadline, loss)
        });
        let mut returned: u64 = 0;
        for giver in givers {
            if returned < bytes {
                returned += giver.reading.bytes;
                self.set(giver, if can_swap { JobGoal::PageOut } else { JobGoal::Rewind });
            }
        }
        returned > 0
    }

    /// The rest of the memory is in floors, and in jobs that cannot give it. Those may shrink, or end.
    fn corner(&mut self, leader: &'a Job, jobs: &[&'a Job], can_wait: bool, can_give_way: bool) {
        let is_recent = leader.held_since().is_none_or(|since| self.now < since + PATIENCE);
        let others_work = self.others_work(leader);
        if others_work && can_wait && is_recent && !leader.was_cornered {
            return;
        }
        let is_rival = |it: &&Job| it.build != leader.build || it.was_started;
        let mut others = jobs.iter().filter(|it| it.pid() != leader.pid() && it.least_room == 0);
        let has_rivals = others_work || others.any(is_rival);
        self.outcome.cornered.insert(leader.pid());
        if has_rivals && can_give_way && leader.birth.can_repeat && leader.least_room == 0 {
            self.set(leader, JobGoal::Rewind)
        } else if !self.is_let_run(leader) {
            self.run(leader)
        }
    }
}
