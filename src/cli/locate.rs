//! Finding the agent.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::agent::{Paths, SOCKET_VARIABLE};
use crate::dbus::Client;

const ANSWER_PATIENCE: Duration = Duration::from_secs(20);

/// A private agent's socket, this user's, or the system's. Nothing, if no agent is installed.
pub fn socket() -> Option<PathBuf> {
    let private = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    let system = Some(Paths::system().socket()).filter(|socket| socket.exists());
    // A user's agent that has stopped must not hide the system's.
    let is_usable = |socket: &PathBuf| {
        socket.exists()
            && (system.is_none() || std::os::unix::net::UnixStream::connect(socket).is_ok())
    };
    let own = || {
        Paths::own()
            .filter(|paths| *paths != Paths::system())
            .map(|paths| paths.socket())
            .filter(is_usable)
    };
    private.map(PathBuf::from).or_else(own).or(system)
}

pub fn installed_socket() -> Result<PathBuf> {
    socket().context("no agent is running; install one with `buildgovernor setup`")
}

pub async fn connect() -> Result<Client> {
    let socket = installed_socket()?;
    let connected = tokio::time::timeout(ANSWER_PATIENCE, Client::connect(&socket))
        .await
        .map_err(anyhow::Error::from);
    connected.and_then(|client| Ok(client?)).with_context(|| silence_of(&socket))
}

pub fn silence_of(socket: &Path) -> String {
    let advice = match std::os::unix::net::UnixStream::connect(socket) {
        Ok(_) => "it is hung, or this user has too many connections to it",
        Err(_) => "start its service",
    };
    format!("the agent at {} does not answer; {advice}", socket.display())
}
