//! `daemon`: a standing agent, or a private one around a command.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use governor::config::Config;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tracing::Level;

use super::arguments::Daemon;
use super::run::Child;
use super::{block_on, logging};
use crate::agent::Agent;
use crate::config_file::ConfigWatch;
use crate::dbus;
use crate::host::{self, AtPath};
use crate::state::{ExtraUsers, Mode, Paths, PrivateGate, SOCKET_VARIABLE, Settings};

pub fn start(arguments: Daemon) -> Result<ExitCode> {
    let Daemon { config, pid_file, daemon_users, acquire_users, command } = arguments;
    let users = ExtraUsers { daemons: daemon_users, acquirers: acquire_users };
    let config_path = config.path;
    if !command.is_empty() {
        let config = crate::config_file::load(config_path.as_deref())?;
        return serve_privately(config, config_path, users, true, &command);
    }
    logging::start(Level::INFO);
    raise_descriptor_limit();
    let paths = Paths::own().context(
        "a user's agent needs XDG_RUNTIME_DIR; set it, or start a private one with `daemon -- CMD`",
    )?;
    block_on(async {
        let mut watch = ConfigWatch::new(config_path.clone())?;
        let mut settings = Settings::new(config_path, users, paths, Mode::Standing);
        settings.load(&mut watch).await?;
        stand(settings, watch, pid_file.as_deref()).await.map(|()| ExitCode::SUCCESS)
    })
}

pub fn take_care(directory: PathBuf) -> Result<()> {
    // It may have been started from a terminal, and outlives that.
    let _ = rustix::process::setsid();
    rustix::thread::set_name(c"buildgovernor")?;
    logging::start(Level::WARN);
    raise_descriptor_limit();
    block_on(crate::caretaker::take_care(&Paths { directory }))
}

/// Each build that waits costs a few descriptors.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

async fn stand(settings: Settings, watch: ConfigWatch, pid_file: Option<&Path>) -> Result<()> {
    let stopped = host::stop_signal()?;
    let socket = settings.paths.socket();
    let mut agent = Agent::start(settings, watch).await?;
    let handle = agent.handle.clone();
    let serve = async {
        let quotas = dbus::Quotas::default();
        if host::is_root() {
            dbus::serve_bus(handle.clone(), quotas.clone()).await;
        }
        dbus::serve_socket(&socket, handle.clone(), quotas)?;
        if let Some(path) = pid_file {
            let line = format!("{}\n", std::process::id());
            host::replace_file(path, line.as_bytes(), 0o644).at(path)?;
        }
        sd_notify::notify(&[NotifyState::Ready]).context("cannot report readiness")?;
        std::future::pending::<Result<()>>().await
    };
    let until_stopped = async {
        tokio::select! {
            outcome = serve => outcome,
            _ = stopped => Ok(()),
        }
    };
    let outcome = agent.run_until(until_stopped).await;
    agent.stop().await?;
    pid_file.inspect(|path| drop(std::fs::remove_file(path)));
    outcome?
}

/// Runs `command` under a private agent, and exits with its status. Builds that are still running
/// then are killed.
pub fn serve_privately(
    config: Config,
    config_path: Option<PathBuf>,
    users: ExtraUsers,
    wants_gate: bool,
    command: &[OsString],
) -> Result<ExitCode> {
    logging::start(Level::WARN);
    let make_in =
        |parent: &Path| tempfile::Builder::new().prefix("buildgovernor-").tempdir_in(parent);
    let usual = std::env::temp_dir();
    // Bazel's sandbox hides /tmp from its tests.
    let directory = make_in(if usual.starts_with("/tmp") { Path::new("/var/tmp") } else { &usual })
        .or_else(|_| make_in(&usual))
        .context("cannot make a temporary directory")?;
    let paths = Paths { directory: std::path::absolute(directory.path())? };
    let socket = paths.socket();
    let gate = match wants_gate {
        false => PrivateGate::Unneeded,
        true if host::is_root() && host::leave_mount_namespace().is_ok() => PrivateGate::Wanted,
        true => PrivateGate::Impossible,
    };
    let mut child = Child::fork(command, |command, socket| {
        command.env(SOCKET_VARIABLE, socket);
        Ok(Vec::new())
    })?;
    let mode = Mode::Private { gate, command_pid: child.process.pid() };
    raise_descriptor_limit();
    let ending = block_on(async {
        let watch = ConfigWatch::new(config_path.clone())?;
        let mut settings = Settings::new(config_path, users, paths, mode);
        settings.config = config;
        let mut agent = Agent::start(settings, watch).await?;
        let handle = agent.handle.clone();
        let serve = async {
            dbus::serve_socket(&socket, handle, dbus::Quotas::default())?;
            child.start(&socket);
            anyhow::Ok(child.wait().await?)
        };
        let ending = agent.run_until(serve).await;
        agent.stop().await?;
        ending?
    })?;
    drop((directory, child));
    Ok(ending.imitate())
}
