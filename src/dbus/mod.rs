//! The D-Bus service, on the system bus and peer to peer on a socket, and the client of both.
//!
//! Calls are dispatched here and not by zbus's object server. That one keeps its objects per
//! connection, and each waiting `run` has a connection, so every grant would be in it every time.

mod client;
mod connection;
mod failure;
mod header;
mod intake;
mod listeners;
mod methods;
mod objects;
mod quota;
mod relay;

pub use client::{Client, GrantEvent, GrantEvents, GrantProxy, Refusal};
pub use listeners::{serve_bus, serve_socket};
pub use objects::grant_path;
pub use quota::Quotas;
pub use relay::{pass_on, relay, screen};

pub const NAME: &str = "org.buildgovernor.Governor1";
pub const POLICY: &str = include_str!("../../dist/org.buildgovernor.Governor1.conf");
pub const INTERFACES: [(&str, &str); 2] = [
    (NAME, include_str!("../../dist/org.buildgovernor.Governor1.xml")),
    (GRANT_INTERFACE, include_str!("../../dist/org.buildgovernor.Grant1.xml")),
];

const PATH: &str = "/org/buildgovernor/Governor1";
const GRANTS_PATH: &str = "/org/buildgovernor/Governor1/grants";
const GRANT_INTERFACE: &str = "org.buildgovernor.Grant1";

const BUS: &str = "org.freedesktop.DBus";
const PROPERTIES: &str = "org.freedesktop.DBus.Properties";
const OBJECT_MANAGER: &str = "org.freedesktop.DBus.ObjectManager";

const NEVER_FITS: &str = "org.buildgovernor.Governor1.Error.NeverFits";
const BUSY: &str = "org.buildgovernor.Governor1.Error.Busy";
const TOO_FAST: &str = "org.buildgovernor.Governor1.Error.TooFast";
