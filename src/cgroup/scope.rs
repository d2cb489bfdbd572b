//! Asking systemd for a delegated scope, the only way to own a subtree on a host that it manages.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep};
use zbus::connection::Builder;
use zbus::zvariant::{DynamicType, OwnedObjectPath, Value};
use zbus::{Connection, Message};

use super::Cgroup;
use crate::host::{self, Process};

const SYSTEMD: Option<&str> = Some("org.freedesktop.systemd1");
const UNIT_EXISTS: &str = "org.freedesktop.systemd1.UnitExists";
const PATIENCE: Duration = Duration::from_secs(30);
const ATTEMPTS: usize = 3;
const RECHECK: Duration = Duration::from_millis(5);

pub struct Scope<'a> {
    pub name: &'a str,
    /// Ignored for a user, whose manager has slices of its own.
    pub slice: Option<String>,
}

impl Scope<'_> {
    /// Moves `processes` into the new scope, and returns the cgroups that they then have.
    pub async fn start(&self, processes: &[&Process]) -> Result<Cgroup> {
        let process = processes.first().context("a scope needs a process")?;
        let manager = connect().await.context("cannot reach systemd")?;
        let mut properties: Vec<(&str, Value<'_>)> = vec![
            ("Description", "Builds under buildgovernor".into()),
            ("Delegate", true.into()),
            ("CollectMode", "inactive-or-failed".into()),
            ("TasksMax", u64::MAX.into()),
            ("PIDs", processes.iter().map(|process| process.pid()).collect::<Vec<u32>>().into()),
        ];
        let slice = self.slice.as_deref().filter(|_| host::is_root());
        properties.extend(slice.map(|slice| ("Slice", slice.into())));
        let no_other_units: Vec<(&str, Vec<(&str, Value<'_>)>)> = Vec::new();
        let arguments = (self.name, "fail", properties, no_other_units);
        let deadline = Instant::now() + PATIENCE;
        // A start fails on a cgroup that the last scope left behind, and systemd then removes that.
        for _ in 0..ATTEMPTS {
            while let Err(error) = call(&manager, "StartTransientUnit", &arguments).await {
                let exists =
                    matches!(&error, zbus::Error::MethodError(it, ..) if *it == UNIT_EXISTS);
                if !exists || Instant::now() > deadline {
                    return Err(error).context(format!("systemd did not start {}", self.name));
                }
                stop_if_empty(&manager, self.name).await;
                sleep(RECHECK).await;
            }
            // We ask systemd, because on v1 it moves the process one hierarchy at a time, and the
            // process's cgroups do not show when it has finished.
            while Instant::now() < deadline && process.is_alive() {
                match state_of(&manager, self.name).await.as_deref() {
                    Ok("active") => return Ok(Cgroup::of_process(process.pid())?),
                    Ok("failed") | Err(_) => break,
                    Ok(_) => sleep(RECHECK).await,
                }
            }
        }
        bail!("{} did not become active; see `journalctl --unit {0}`", self.name)
    }
}

/// systemd normally removes an empty scope by itself. One whose process died while it was starting
/// would stay for ever.
async fn stop_if_empty(manager: &Connection, name: &str) {
    let Ok(reply) = call(manager, "GetUnitProcesses", &(name,)).await else { return };
    if reply.body().deserialize::<Vec<(String, u32, String)>>().is_ok_and(|it| it.is_empty()) {
        let _ = call(manager, "StopUnit", &(name, "fail")).await;
    }
}

pub async fn is_scope_active(name: &str) -> bool {
    let Ok(manager) = connect().await else { return false };
    state_of(&manager, name).await.is_ok_and(|state| state == "active")
}

async fn state_of(manager: &Connection, name: &str) -> zbus::Result<String> {
    let unit: OwnedObjectPath = call(manager, "GetUnit", &(name,)).await?.body().deserialize()?;
    let interface = Some("org.freedesktop.DBus.Properties");
    let property = ("org.freedesktop.systemd1.Unit", "ActiveState");
    let reply = manager.call_method(SYSTEMD, &unit, interface, "Get", &property).await?;
    Ok(reply.body().deserialize::<Value<'_>>()?.try_into()?)
}

async fn call(
    manager: &Connection,
    method: &str,
    body: &(impl serde::Serialize + DynamicType),
) -> zbus::Result<Message> {
    let interface = Some("org.freedesktop.systemd1.Manager");
    manager.call_method(SYSTEMD, "/org/freedesktop/systemd1", interface, method, body).await
}

/// The system's manager for root, and the user's own for anyone else. Each also has a private
/// socket, for hosts with no bus.
async fn connect() -> zbus::Result<Connection> {
    let at = |socket: &str| Builder::address(format!("unix:path={socket}").as_str());
    let (runtime, bus) = match rustix::process::geteuid().as_raw() {
        0 => ("/run".to_owned(), Builder::system()?),
        uid => (format!("/run/user/{uid}"), at(&format!("/run/user/{uid}/bus"))?),
    };
    if let Ok(connection) = bus.method_timeout(PATIENCE).build().await {
        return Ok(connection);
    }
    at(&format!("{runtime}/systemd/private"))?.p2p().method_timeout(PATIENCE).build().await
}
