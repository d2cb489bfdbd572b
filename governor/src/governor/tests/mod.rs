//! The whole governor, driven through `step` as the loop drives it.

mod allowances;
mod disks;
mod histories;
mod jobs;
mod names;
mod observing;
mod outcomes;
mod pauses;
mod pressure;
mod restarts;
mod scenarios;
mod time_left;
mod vms;
mod world;

use std::time::Duration;

use crate::feature::{GIB, MEM, MIB, Offer};
use crate::{Caller, Command, Denial, Goal, Id, Input, News, Request};
use world::World;

const ROOT: Caller = Caller { uid: 0, is_operator: true, is_acquirer: true };

fn member(uid: u32) -> Caller {
    Caller { uid, is_operator: false, is_acquirer: true }
}

fn stranger(uid: u32) -> Caller {
    Caller { is_acquirer: false, ..member(uid) }
}

fn request(name: &str, needs: &str) -> Request {
    Request { name: Some(name.to_owned()), needs: vec![needs.to_owned()], ..Request::default() }
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
