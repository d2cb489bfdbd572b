//! Changing what the host offers, and what running builds have.

mod allowances;
mod disks;
mod groups;
mod job_slots;
mod jobs;
mod observing;
mod offer;
mod pace;
mod pauses;
mod pressure;
mod restarts;
mod steering;
mod vms;

type Done = Result<(), crate::Denial>;
/// Absent for what lasts until it is set again.
type Lifetime = Option<std::time::Duration>;
