//! What follows from the state: targets for the enforcer, lines for logs, and views for whoever looks.

mod notices;
mod targets;
mod time_left;
mod views;
mod waits;
mod wording;

pub use notices::REMINDER;
