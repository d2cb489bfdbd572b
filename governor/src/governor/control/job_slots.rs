//! How many jobs each running build may have at once.

use crate::feature::CPU;
use crate::scheduler::{Appetite, share_slots};
use crate::{Admitted, Governor, Id, Stage};

impl Admitted<'_> {
    /// The cores that it declares, or what those have been set to.
    pub fn own_cores(&self) -> Option<u64> {
        self.grant.cap(CPU).map(|declared| self.core_limit().unwrap_or(declared))
    }

    /// The cores that it has been set to, or else as many as its memory allows.
    pub fn core_limit(&self) -> Option<u64> {
        self.run.terms.overrides.in_force().stated(CPU).or(self.run.ticket.job_limit())
    }

    /// That, or what its user's limit leaves it.
    pub fn most_cores(&self) -> Option<u64> {
        self.core_limit().into_iter().chain(self.run.allowed_cores).min()
    }

    fn appetite(&self) -> Appetite {
        let reached = self.most_cores().filter(|limit| self.run.job_slots >= *limit);
        match self.run.appetite {
            Appetite::Hungry => reached.map_or(Appetite::Hungry, Appetite::Uses),
            modest => modest,
        }
    }
}

impl Governor {
    /// A frozen build keeps the slots that it had, and they are shared among the others as well.
    pub(crate) fn share_job_slots(&mut self) {
        let mut cores = self.offered_cpu();
        let mut slots: Vec<(Admitted<'_>, u64)> = Vec::new();
        let mut sharing: Vec<Admitted<'_>> = Vec::new();
        for admitted in self.all_admitted().filter(|it| !it.run.is_frozen()) {
            let Admitted { build, run, .. } = admitted;
            cores = cores.saturating_sub(admitted.own_cores().unwrap_or(0));
            match admitted.own_cores() {
                _ if build.origin.process.is_none() => {}
                _ if matches!(build.stage, Stage::Killed { .. }) => {}
                Some(declared) => slots.push((admitted, declared)),
                None if run.is_only_observed() => slots.push((admitted, self.host.resources.cpu)),
                None => sharing.push(admitted),
            }
        }
        cores -= (cores as f64 * self.scheduler.plan().withheld).round().min(cores as f64) as u64;
        let weighed = sharing.iter().map(|it| (it.appetite(), it.run.ticket.turn.weight()));
        let appetites: Vec<(Appetite, u64)> = weighed.collect();
        slots.extend(sharing.into_iter().zip(share_slots(cores, &appetites)));
        let changed = slots.into_iter().filter_map(|(admitted, slots)| {
            let slots = slots.min(admitted.most_cores().unwrap_or(slots));
            (slots != admitted.run.job_slots).then_some((admitted.id, slots))
        });
        for (id, slots) in changed.collect::<Vec<(Id, u64)>>() {
            self.change_run(id, |run| run.job_slots = slots);
        }
    }
}
