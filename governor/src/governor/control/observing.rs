//! Noting when the host has too little, for the verdict that ends a time of observing.

use crate::history::{Shortages, Spell, note_shortage};
use crate::{Admitted, Governor, Id};

/// A host that has less than this part of its memory left is short, whatever the offer says.
const PART_LEFT_WHEN_SHORT: u64 = 32;

impl Governor {
    /// After a sample. A kill for want of memory proves a shortage that samples may have missed.
    pub(crate) fn note_shortages(&mut self, was_one_killed: bool) {
        if !self.with_processes().any(|it| it.run.is_only_observed()) {
            return;
        }
        let times =
            [std::mem::replace(&mut self.last_observed_ms, self.now.unix_ms), self.now.unix_ms];
        let least_room = self.host.resources.memory_bytes / PART_LEFT_WHEN_SHORT;
        let is_full = self.last_sample.host_room.is_some_and(|room| room < least_room);
        let memory = self.of_each(|it| it.run.reading.resident + it.run.reading.swapped);
        if was_one_killed || is_full || total(&memory) > self.offered_memory() {
            self.note(times, &memory, |shortages| &mut shortages.memory);
        }
        let compilers = self.of_each(|it| {
            let busy = self.jobs.of(it.id).filter(|job| job.runs() && !job.reading.is_asleep);
            if it.run.is_frozen() { 0 } else { busy.count() as u64 }
        });
        if total(&compilers) > self.offered_cpu() {
            self.note(times, &compilers, |shortages| &mut shortages.cores);
        }
    }

    fn of_each(&self, amount: impl Fn(Admitted<'_>) -> u64) -> Vec<(Id, u64)> {
        self.with_processes().map(|it| (it.id, amount(it))).collect()
    }

    fn note(
        &mut self,
        times: [u64; 2],
        amounts: &[(Id, u64)],
        kind: fn(&mut Shortages) -> &mut Vec<Spell>,
    ) {
        let total = total(amounts);
        for (id, own) in amounts {
            let run = self.builds.get_mut(id).and_then(|build| build.stage.live_run());
            if let Some(run) = run.filter(|run| run.is_only_observed()) {
                note_shortage(kind(&mut run.shortages), times, total, *own);
            }
        }
    }
}

fn total(amounts: &[(Id, u64)]) -> u64 {
    amounts.iter().map(|(_, amount)| amount).sum()
}
