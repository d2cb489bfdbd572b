//! Asking systemd for a delegated scope, the only way to own a subtree on a host that it manages.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep};
use zbus::Connection;
use zbus::zvariant::{OwnedObjectPath, Value};

use super::Cgroup;
use crate::host::{self, Process};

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
        properties.extend(
            self.slice.as_deref().filter(|_| host::is_root()).map(|slice| ("Slice", slice.into())),
        );
        let no_other_units: Vec<(&str, Vec<(&str, Value<'_>)>)> = Vec::new();
        let arguments = (self.name, "fail", properties, no_other_units);
        let deadline = Instant::now() + PATIENCE;
        // A start fails on a cgroup that the last scope left behind, and systemd then removes that.
        for _ in 0..ATTEMPTS {
            while let Err(error) = call(&manager, "StartTransientUnit", &arguments).await {
                let exists = matches!(&error, zbus::Error::MethodError(name, ..) if name.as_str() == "org.freedesktop.systemd1.UnitExists");
                if !exists || Instant::now() > deadline {
                    return Err(error)
                        .with_context(|| format!("systemd did not start {}", self.name));
                }
                stop_if_empty(&manager, self.name).await;
                sleep(RECHECK).await;
            }
            // On v1 the process changes hierarchies one at a time, so its cgroups alone do not tell.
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

/// An emptied scope is on its way out, but one whose process died as it started would stay for ever.
async fn stop_if_empty(manager: &Connection, name: &str) {
    let reply = call(manager, "GetUnitProcesses", &(name,)).await;
    let processes =
        reply.and_then(|reply| reply.body().deserialize::<Vec<(String, u32, String)>>());
    if processes.is_ok_and(|processes| processes.is_empty()) {
        let _ = call(manager, "StopUnit", &(name, "fail")).await;
    }
}

pub async fn is_scope_active(name: &str) -> bool {
    match connect().await {
        Ok(manager) => state_of(&manager, name).await.is_ok_and(|state| state == "active"),
        Err(_) => false,
    }
}

async fn state_of(manager: &Connection, name: &str) -> zbus::Result<String> {
    let unit: OwnedObjectPath = call(manager, "GetUnit", &(name,)).await?.body().deserialize()?;
    let reply = manager
        .call_method(
            Some("org.freedesktop.systemd1"),
            &unit,
            Some("org.freedesktop.DBus.Properties"),
            "Get",
            &("org.freedesktop.systemd1.Unit", "ActiveState"),
        )
        .await?;
    Ok(reply.body().deserialize::<Value<'_>>()?.try_into()?)
}

async fn call<Body>(manager: &Connection, method: &str, body: &Body) -> zbus::Result<zbus::Message>
where
    Body: serde::Serialize + zbus::zvariant::DynamicType,
{
    let name = Some("org.freedesktop.systemd1");
    manager
        .call_method(
            name,
            "/org/freedesktop/systemd1",
            Some("org.freedesktop.systemd1.Manager"),
            method,
            body,
        )
        .await
}

/// The system's manager for root, and the user's own for anyone else. Each also has a private
/// socket, for hosts with no bus.
async fn connect() -> zbus::Result<Connection> {
    use zbus::connection::Builder;
    let runtime: String = if host::is_root() {
        "/run".to_owned()
    } else {
        format!("/run/user/{}", rustix::process::geteuid().as_raw())
    };
    let bus = if host::is_root() {
        Builder::system()?
    } else {
        Builder::address(format!("unix:path={runtime}/bus").as_str())?
    };
    match bus.method_timeout(PATIENCE).build().await {
        Ok(connection) => Ok(connection),
        Err(_) => {
            Builder::address(format!("unix:path={runtime}/systemd/private").as_str())?
                .p2p()
                .method_timeout(PATIENCE)
                .build()
                .await
        }
    }
}
