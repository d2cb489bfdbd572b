//! Finding the agent.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::timeout;

use crate::dbus::Client;
use crate::state::{Paths, SOCKET_VARIABLE};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// A private agent's socket, this user's, or the system's. Nothing, if no agent is installed.
pub fn socket() -> Option<PathBuf> {
    let private = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    let system = Some(Paths::system().socket()).filter(|socket| socket.exists());
    // A user's agent that has stopped must not hide the system's.
    let is_usable =
        |own: &PathBuf| own.exists() && (system.is_none() || UnixStream::connect(own).is_ok());
    let own = || Paths::own().filter(|own| *own != Paths::system()).map(|own| own.socket());
    private.map(PathBuf::from).or_else(|| own().filter(is_usable)).or(system)
}

pub fn installed_socket() -> Result<PathBuf> {
    socket().context("no agent is running; install one with `buildgovernor setup`")
}

pub async fn connect() -> Result<Client> {
    let socket = installed_socket()?;
    let connect = async { anyhow::Ok(timeout(ANSWER_TIMEOUT, Client::connect(&socket)).await??) };
    connect.await.with_context(|| why_no_answer(&socket))
}

pub fn why_no_answer(socket: &Path) -> String {
    let advice = match UnixStream::connect(socket) {
        Ok(_) => "it is hung, or this user has too many connections to it",
        Err(_) => "start its service",
    };
    format!("the agent at {} does not answer; {advice}", socket.display())
}
