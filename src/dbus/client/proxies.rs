//! The part of the agent's interfaces that the commands call.

use std::collections::BTreeMap;

use zbus::Result;
use zbus::zvariant::{ObjectPath, OwnedFd, OwnedObjectPath, Value};

pub type Options<'a> = BTreeMap<&'static str, Value<'a>>;
/// A build's id, name, state and lines.
type Story = (u64, String, String, Vec<String>);

#[zbus::proxy(
    interface = "org.buildgovernor.Governor1",
    default_service = "org.buildgovernor.Governor1",
    default_path = "/org/buildgovernor/Governor1"
)]
pub trait Governor {
    fn fits_derivation(&self, name: &str, features: &[String]) -> Result<(String, String)>;
    fn acquire(&self, needs: &[String], with: &Options<'_>) -> Result<(OwnedObjectPath, OwnedFd)>;
    fn reserve(&self, needs: &[String], lifetime_ms: u32, with: &Options<'_>) -> Result<String>;
    fn renew(&self, token: &str, lifetime_ms: u32) -> Result<bool>;
    fn follow(&self, grant: &ObjectPath<'_>) -> Result<()>;
    fn status(&self) -> Result<String>;
    fn why(&self, name: &str) -> Result<Vec<Story>>;
    fn history(&self, before: u64, count: u32) -> Result<String>;
    fn export_history(&self, after: u64) -> Result<String>;
    fn import_history(&self, json: &str) -> Result<u32>;
    fn rules(&self) -> Result<Vec<(String, Vec<String>)>>;
    fn nix_features(&self) -> Result<Vec<String>>;
    fn next_try(&self, grant: &ObjectPath<'_>) -> Result<u64>;
    fn set_offer(&self, amounts: &[String], lifetime_ms: u64) -> Result<()>;
    fn pause_all(&self, paused: bool) -> Result<()>;
    fn drain(&self, drained: bool) -> Result<()>;
    fn drain_unit(&self, unit: &str, drained: bool) -> Result<()>;
}

#[zbus::proxy(
    interface = "org.buildgovernor.Grant1",
    default_service = "org.buildgovernor.Governor1"
)]
pub trait Grant {
    fn resize(&self, amounts: &[String], lifetime_ms: u64) -> Result<()>;
    fn pause(&self) -> Result<()>;
    fn resume(&self) -> Result<()>;
    fn cancel(&self) -> Result<()>;
    /// 0 once it is admitted.
    #[zbus(property(emits_changed_signal = "false"))]
    fn place(&self) -> Result<u32>;
}
