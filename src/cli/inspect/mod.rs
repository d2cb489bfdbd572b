//! The commands that only look.

pub mod doctor;
mod exchange;
pub mod history;
mod overview;
pub mod report;
pub mod status;
mod suggestions;
pub mod table;
pub mod top;
mod verdict;
pub mod why;
