//! Finding the agent.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::agent::{Paths, SOCKET_VARIABLE};
use crate::dbus::Client;

const ANSWER_PATIENCE: Duration = Duration::from_secs(20);

/// A private agent's socket, this user's, or the system's. Nothing, if no agent is installed.
pub fn socket() -> Option<PathBuf> {
    let private = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    private.map(PathBuf::from).or_else(|| {
        Paths::own()
            .into_iter()
            .chain([Paths::system()])
            .map(|paths| paths.socket())
            .find(|socket| socket.exists())
    })
}

pub async fn connect() -> Result<Client> {
    let socket = socket().context("no agent is running; install one with `buildgovernor setup`")?;
    let connected = tokio::time::timeout(ANSWER_PATIENCE, Client::connect(&socket))
        .await
        .map_err(anyhow::Error::from);
    connected.and_then(|client| Ok(client?)).with_context(|| {
        format!("the agent at {} does not answer; start its service", socket.display())
    })
}
