//! The sandbox of a stock Nix or Guix daemon, handled from outside.
//!
//! Its first process rings the gate's doorbell while it sets itself up. `origin` decides whether
//! to believe that, and `tracer` stops the process when it turns into the builder. Then, before
//! any of the builder's code has run, `declaration` reads what it needs, `mounts` adds its gate
//! directory and devices, and `log` talks to whoever started the build. `restart` takes it back
//! to that moment.

mod attributes;
mod declaration;
mod inside;
mod log;
mod mounts;
mod origin;
mod output_locks;
mod properties;
mod quota;
mod requester;
pub mod restart;
mod tracer;
mod written;

pub use declaration::{lower_build_cores, read_declaration};
pub use log::{Log, LogHandle, LogIdentity};
pub use mounts::{Bind, change_mounts, has_gate_mount, processes_with_gate_mount, rebind};
pub use origin::{derivation_of, examine, is_first_of_its_namespace, maker_of, origin_of};
pub use output_locks::{OutputLocks, Rival};
pub use quota::Quota;
pub use requester::{Requester, client_of_sandbox};
pub use tracer::{Moment, trace_to_exec};
pub use written::{Written, workplace_of};
