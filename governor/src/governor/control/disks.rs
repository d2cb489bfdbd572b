//! Sizing sandboxes for the disks that they write to, and doing to each what those disks' plans say.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::feature::{Amounts, DISK, MIB};
use crate::history::{Outcome, Sample, estimate_disk};
use crate::scheduler::{Event, Space, Ticket, Writer};
use crate::{Admitted, Governor, Id, KillCause, Origin, Restarting, Retry, Stage, Workplace};

/// For a build with no history. It is about what one can write before it is noticed and stopped.
const DEFAULT_ESTIMATE: u64 = 128 * MIB;
/// How long a build counts as writing after its files have grown.
const WRITING: Duration = Duration::from_secs(2);

impl Admitted<'_> {
    /// It includes what its groups add, since their files stay after it has left them.
    pub fn disk_cap(&self) -> Option<u64> {
        let needs = &self.run.ticket.needs;
        self.build.origin.workplace.as_ref()?;
        needs.base.amount(DISK).map(|_| needs.peak().get(DISK))
    }

    pub fn bytes_on(&self, mount_point: &str) -> u64 {
        let disks = self.build.origin.workplace.iter().flat_map(|it| &it.disks);
        let parts = disks.zip(self.run.reading.disk_bytes);
        parts.filter(|(disk, _)| *disk == mount_point).map(|(_, bytes)| bytes).sum()
    }
}

impl Governor {
    pub(crate) fn name_in_ledger<'a>(&self, mount_point: &'a str) -> &'a str {
        if self.host.build_disk.as_deref() == Some(mount_point) { DISK } else { mount_point }
    }

    pub(crate) fn meet_disks(&mut self, workplace: &Workplace, spaces: [Space; 2]) {
        let disks = workplace.disks.iter().cloned().zip(spaces);
        let new: BTreeMap<String, Space> =
            disks.filter(|(name, _)| !self.disks.contains_key(name)).collect();
        if !new.is_empty() {
            self.read_disks(new);
        }
    }

    pub(crate) fn read_disks(&mut self, spaces: BTreeMap<String, Space>) {
        for (mount_point, space) in spaces {
            self.disks.entry(mount_point).or_default().observe(space, self.now.awake);
        }
        let (mut free, mut leaving) = (Amounts::default(), Amounts::default());
        for (mount_point, disk) in &self.disks {
            free.set(self.name_in_ledger(mount_point), disk.in_steps(disk.space.free));
            leaving.set(self.name_in_ledger(mount_point), disk.leaving());
        }
        self.tell(Event::Disks { free, leaving });
    }

    pub(crate) fn add_disk_estimates(&self, ticket: &mut Ticket, origin: &Origin) {
        let usual = self.usual_workplace.as_ref().filter(|_| origin.process.is_none());
        let Some(Workplace { disks, .. }) = origin.workplace.as_ref().or(usual) else { return };
        let is_one_disk = disks[0] == disks[1];
        let unknown = [DEFAULT_ESTIMATE, if is_one_disk { 0 } else { DEFAULT_ESTIMATE }];
        let known = estimate_disk(self.samples_of(origin, ticket.turn.user)).unwrap_or(unknown);
        let least = origin.retry.unwrap_or_default().least_disk_bytes;
        let declared = ticket.needs.base.amount(DISK);
        let parts = match declared {
            Some(cap) => [cap, if is_one_disk { 0 } else { known[1].min(cap) }],
            None => [known[0].max(least[0]), known[1].max(least[1])],
        };
        for (mount_point, bytes) in disks.iter().zip(parts) {
            let name = self.name_in_ledger(mount_point);
            let counts = self.disks.get(mount_point).is_some_and(|disk| bytes >= disk.step());
            if counts && (declared.is_none() || name != DISK) {
                ticket.estimate.set(name, ticket.estimate.get(name) + bytes.next_multiple_of(MIB));
            }
        }
    }

    pub(super) fn used_of_disks(&self, admitted: Admitted<'_>) -> Amounts {
        let used = self.disks.iter().map(|(mount_point, disk)| {
            (self.name_in_ledger(mount_point), disk.in_steps(admitted.bytes_on(mount_point)))
        });
        used.filter(|(_, bytes)| *bytes > 0).collect()
    }

    /// Its daemon removes its build directory only afterwards, and the next build must wait for that.
    pub(crate) fn await_removal(&mut self, id: Id, sample: &Sample) {
        let workplace = self.builds.get(&id).and_then(|build| build.origin.workplace.as_ref());
        let disk = workplace.and_then(|it| self.disks.get_mut(&it.disks[0]));
        let has_files = sample.outcome != Outcome::Restarted && sample.build_directory_bytes > 0;
        if let Some(disk) = disk.filter(|_| has_files) {
            disk.await_removal(sample.build_directory_bytes, self.now.awake);
            self.disk_pause = self.disk_pause.or(disk.next_look_for_removal());
            self.read_disks(BTreeMap::new());
        }
    }

    pub(super) fn relieve_disks(&mut self) {
        // A sandbox starts with a few files of its daemon's.
        let is_past_cap = |it: &Admitted<'_>| {
            it.disk_cap()
                .is_some_and(|cap| it.run.reading.disk_bytes.iter().sum::<u64>() > cap + MIB)
        };
        let past_cap = self.with_processes().filter(is_past_cap);
        for (id, reason) in Vec::from_iter(past_cap.map(|it| (it.id, self.explain_disk_cap(it)))) {
            self.kill(id, KillCause::Disk, reason);
        }
        (self.disk_pause, self.could_fill_disk) = (None, false);
        Vec::from_iter(self.disks.keys().cloned()).iter().for_each(|it| self.relieve_disk(it));
    }

    fn relieve_disk(&mut self, mount_point: &str) {
        let Some(disk) = self.disks.get(mount_point) else { return };
        let writers =
            Vec::from_iter(self.with_processes().filter_map(|it| self.writer(it, mount_point)));
        let (plan, step, free) = (disk.plan(&writers), disk.step(), disk.space.free);
        self.disk_pause = self.disk_pause.into_iter().chain(plan.look_again).min();
        self.could_fill_disk |= plan.is_nearly_full;
        for Writer { id, was_frozen, bytes, .. } in writers {
            let is_frozen = plan.frozen.contains(&id);
            if is_frozen != was_frozen {
                self.change_run(id, |run| run.awaited_disk = is_frozen.then(|| mount_point.into()));
                self.explain_stop(id, is_frozen, "thawed");
            }
            if plan.restart == Some(id) {
                self.restart_for_disk(id, mount_point);
            } else if free < MIB && bytes >= step {
                self.say_once(id, self.explain_full_disk(mount_point));
            }
        }
    }

    fn writer(&self, admitted: Admitted<'_>, mount_point: &str) -> Option<Writer> {
        let Admitted { id, build, run, grant } = admitted;
        let is_its = |disk: &String| disk == mount_point;
        let Workplace { disks, .. } = build.origin.workplace.as_ref()?;
        disks.iter().find(|it| is_its(it) && !run.is_only_observed())?;
        let was_frozen = run.awaited_disk.as_ref().is_some_and(is_its);
        Some(Writer {
            id,
            bytes: admitted.bytes_on(mount_point),
            expected: grant.ticket.base().get(self.name_in_ledger(mount_point)),
            is_declared: admitted.disk_cap().is_some(),
            is_writing: self.now.awake < run.last_write + WRITING,
            can_restart: self.obstacle_to_restart(admitted).is_none(),
            // The keeper may be waiting for a child, and a download would lose its connection.
            can_freeze: grant.ticket.parents().next().is_none()
                && !build.origin.is_download
                && run.awaited_disk.as_ref().is_none_or(is_its),
            is_restarting: run.restarting.is_some() || matches!(build.stage, Stage::Killed { .. }),
            is_stopped: run.terms.paused_by.is_some()
                || run.relief.frozen.is_some()
                || self.scheduler.waits_for_groups(id).next().is_some()
                || self.scheduler.blocked().contains(&id),
            was_frozen,
            work: run.reading.cpu_time + self.now.awake.saturating_sub(grant.holding.since),
        })
    }

    /// Its estimate doubles each time, until it has the disk to itself.
    fn restart_for_disk(&mut self, id: Id, mount_point: &str) {
        let Some(admitted @ Admitted { build, run, .. }) = self.admitted(id) else { return };
        let mut next =
            Retry { reached_bytes: admitted.bytes_on(mount_point), ..admitted.next_try() };
        let disks = build.origin.workplace.iter().flat_map(|it| &it.disks);
        let parts = next.least_disk_bytes.iter_mut().zip(run.reading.disk_bytes).zip(disks);
        for ((least, had), _) in parts.filter(|(_, disk)| *disk == mount_point) {
            *least = had.max(*least).saturating_mul(2);
        }
        let full_disk = Some(mount_point.to_owned());
        let restarting = Restarting { next, full_disk, is_too_wide: false, kill: None };
        self.change_run(id, |run| run.restarting = Some(restarting));
        self.explain_wait(id);
    }
}
