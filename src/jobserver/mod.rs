//! Steering how many jobs a build runs, from outside: the GNU jobserver and the build-control
//! protocol.

mod audit;
mod build_control;
mod collector;
mod makeflags;
mod tokens;

pub use audit::most_tokens_held;
pub use build_control::{Followers, Listener, serve_build_control};
pub use collector::Collector;
pub use makeflags::export_jobserver;
pub use tokens::Tokens;
