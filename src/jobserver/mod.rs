//! Steering how many jobs a build runs, from outside: the GNU jobserver and the build-control
//! protocol.

mod audit;
mod build_control;
mod fifos;
mod makeflags;
mod tokens;

pub use build_control::{Followers, Listener, serve_build_control};
pub use fifos::{FifoIdentity, FifoRecord, Jobserver};
pub use makeflags::{export_jobserver, is_serial_by_request};
