//! The commands that only look.

pub mod doctor;
mod exchange;
pub mod history;
pub mod report;
pub mod status;
mod suggestions;
pub mod top;
mod verdict;
