//! A build's way from its request to its end.

mod admission;
mod ending;
mod entries;
mod nesting;
mod requests;
mod reservations;

pub use nesting::Holdings;
