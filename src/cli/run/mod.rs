//! `run`: one command under a grant.

mod child;
mod grant_directory;
mod nested;
mod place_line;
mod session;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, anyhow};
use governor::Request;
use governor::feature::{MEM, Needs, spell_amount};
use humantime::format_duration;
use tokio::time::{sleep, timeout};

pub use child::Child;

use super::arguments::Run;
use super::{block_on, complain, daemon, locate, no_capacity};
use crate::state::ExtraUsers;
use child::Ending;
use session::Session;

/// How long we wait for the agent to explain the command's end before we exit.
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run(mut arguments: Run) -> Result<ExitCode> {
    arguments.no_wait |= arguments.timeout.take_if(|timeout| timeout.is_zero()).is_some();
    let (enclosing, socket) = (grant_directory::enclosing(), locate::socket());
    if let Some(directory) = &enclosing {
        match &arguments.group {
            Some(group) if nested::is_declared(&arguments, directory) => {
                return nested::run_in_group(&arguments, directory, group);
            }
            _ if socket.is_none() => return nested::run_in_grant(&arguments, directory),
            _ => {}
        }
    }
    let Some(socket) = socket else { return run_alone(&arguments) };
    // Inside a grant of the same agent, the outer `run` prints the notices.
    let quiet = arguments.quiet
        || enclosing.zip(socket.parent()).is_some_and(|(grant, agent)| grant.starts_with(agent));
    let mut child = fork(&arguments)?;
    let program = arguments.command.first().and_then(|program| Path::new(program).file_name());
    let request = Request {
        needs: arguments.needs.clone(),
        hints: arguments.hints.clone(),
        name: arguments.name.clone().or_else(|| Some(program?.to_string_lossy().into_owned())),
        group: arguments.group.clone(),
        reservation: arguments.reservation.clone(),
        must_not_wait: arguments.no_wait,
        must_not_learn: arguments.name.is_none(),
        ..Request::default()
    };
    let mut session = Session::new(socket, child.process.as_fd().try_clone_to_owned()?, quiet);
    let (ending, next_try) = block_on(async {
        if !start_when(session.admission(&request), &mut child, arguments.timeout).await? {
            return Ok((child.wait().await?, None));
        }
        let ending = tokio::select! {
            ending = child.wait() => ending?,
            never = session.print_notices() => match never {},
        };
        let may_retry = arguments.retry && ending != Ending::Exited(0);
        let next_try = async {
            session.finish(ending).await.filter(|()| may_retry)?;
            session.next_try().await
        };
        Ok((ending, timeout(FINISH_TIMEOUT, next_try).await.ok().flatten()))
    })?;
    if let Some(bytes) = next_try {
        child.restore_signals();
        return Err(try_again_with(bytes));
    }
    drop(child);
    Ok(ending.imitate())
}

/// Executes this same command line again with a larger `mem`, which overrides the smaller one.
fn try_again_with(bytes: u64) -> anyhow::Error {
    let need = format!("{MEM}:{}", spell_amount(MEM, bytes));
    complain(format_args!("trying again with {need}"));
    let mut words = std::env::args_os();
    let mut again = Command::new("/proc/self/exe");
    again.arg0(words.next().unwrap_or_default());
    again.args(words.next()).args(["--need", &need]).args(words);
    anyhow!(again.exec()).context("cannot start again")
}

fn fork(arguments: &Run) -> std::io::Result<Child> {
    let with_jobs = arguments.jobserver && !crate::jobserver::is_serial_by_request();
    Child::fork(&arguments.command, |command, at| grant_directory::export(command, at, with_jobs))
}

/// Starts the command once `admission` gives its gate directory. False if it is killed first.
async fn start_when(
    admission: impl Future<Output = Result<PathBuf>>,
    child: &mut Child,
    limit: Option<Duration>,
) -> Result<bool> {
    let limit = limit.unwrap_or(Duration::MAX);
    let directory = tokio::select! {
        biased;
        directory = admission => directory?,
        ending = child.wait() => return Ok(ending.map(|_| false)?),
        () = sleep(limit) => {
            return Err(no_capacity(format!("no capacity within {}", format_duration(limit))));
        }
    };
    child.start(&directory);
    Ok(true)
}

/// Starts a private agent, and this same command line under it.
fn run_alone(arguments: &Run) -> Result<ExitCode> {
    let config = crate::config_file::load(None)?;
    let has_groups = !Needs::parse(&arguments.needs, &config.groups)?.groups.is_empty();
    let wants_gate = has_groups || !config.devices.is_empty();
    if !arguments.quiet {
        complain(
            "no agent is installed, so this command is governed alone, and counted against no other",
        );
    }
    let again: Vec<OsString> =
        [std::env::current_exe()?.into()].into_iter().chain(std::env::args_os().skip(1)).collect();
    daemon::serve_privately(config, None, ExtraUsers::default(), wants_gate, &again)
}
