//! A job's process: seeing it start, reading it, and stopping it so that its parent cannot tell.

mod examine;
mod execs;
mod hold;
mod page_out;
mod rewind;
#[cfg(test)]
mod tests;

pub use examine::{Usage, examine, tool_of};
pub use execs::Execs;
pub use hold::{Hold, collect_stops};
pub use page_out::page_out;
pub use rewind::{Start, rewind};
