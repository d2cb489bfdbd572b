mod histories;
mod scenarios;

use super::*;
use crate::feature::{Needs, Offer};

/// `gpu` comes in units.
fn capacity(offer: &str) -> Capacity {
    let offer = Offer::of(offer);
    let units = offer
        .amount("gpu")
        .map(|count| ("gpu".to_owned(), (0..count).map(|index| format!("card{index}")).collect()));
    Capacity {
        offer,
        units: units.into_iter().collect(),
        cores: vec![0, 1, 2, 3],
        ..Capacity::default()
    }
}

fn request(scheduler: &Scheduler, needs: &str) -> Request {
    scheduler.size(Needs::of(needs))
}
