//! Charging builds for the VMs that they make, under `count_vms`.
//!
//! A build is admitted for all of its VMs together, and never waits for one in mid-run. So none can
//! hold a VM while it waits for another.

use crate::device::DeviceNumber;
use crate::feature::{Amounts, KVM, Needs};
use crate::history::estimate_vms;
use crate::scheduler::Ticket;
use crate::{Admitted, Governor, Origin, Source};

impl Governor {
    pub(crate) fn add_vm_estimate(&self, ticket: &mut Ticket, origin: &Origin) {
        let asks = ticket.needs.base.names(KVM);
        if self.counts_vms_of(&ticket.needs) && (asks || origin.source == Source::Guix) {
            let expected = estimate_vms(self.samples_of(origin, ticket.turn.user), asks);
            let more = expected.saturating_sub(ticket.needs.base.amount(KVM).unwrap_or(0));
            ticket.estimate.add(&Amounts::from_iter((more > 0).then_some((KVM, more))));
        }
    }

    /// The most that it has had, since a test that stops its VMs may start as many again.
    pub(super) fn used_of_vms(&self, admitted: Admitted<'_>) -> Amounts {
        let most = admitted.run.reading.most_vms;
        let is_charged = most > 0 && self.counts_vms_of(&admitted.run.ticket.needs);
        Amounts::from_iter(is_charged.then_some((KVM, most)))
    }

    /// Guix gives /dev/kvm to every build, and its system tests count on that.
    pub(crate) fn is_kvm_left_open(&self, admitted: Admitted<'_>, number: &DeviceNumber) -> bool {
        let mut nodes = self.host.inventory.devices.get(KVM).into_iter().flat_map(|it| &it.shared);
        admitted.build.origin.source == Source::Guix
            && self.counts_vms_of(&admitted.run.ticket.needs)
            && nodes.any(|node| node.number.as_ref() == Ok(number))
    }

    /// A build that declares `kvm` for a group is held to that, and its VMs are not counted.
    fn counts_vms_of(&self, needs: &Needs) -> bool {
        let device = self.host.inventory.devices.get(KVM);
        self.host.config.count_vms
            && self.scheduler.offered().offer.amount(KVM).is_some()
            && device.is_none_or(|it| it.units.is_none() && it.proxy.is_none())
            && !needs.groups.values().any(|demand| demand.names(KVM))
    }
}
