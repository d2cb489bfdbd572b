//! `run`: one command under a grant.

mod child;
mod grant_directory;
mod nested;
mod place_line;
mod session;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, anyhow};
use governor::feature::{MEM, Needs, spell_amount};
use tokio::time::{sleep, timeout};

pub use child::Child;

use super::arguments::Run;
use super::{NO_CAPACITY, block_on, complain, daemon, locate};
use crate::agent::{Acquisition, ExtraUsers};
use child::Ending;
use session::{Admission, Session};

/// How long the command's status may be held back for the agent's account of it.
const LAST_WORD_PATIENCE: Duration = Duration::from_secs(5);

pub fn run(mut arguments: Run) -> Result<ExitCode> {
    arguments.no_wait |= arguments.timeout.take_if(|timeout| timeout.is_zero()).is_some();
    let (enclosing, socket) = (grant_directory::enclosing(), locate::socket());
    if let Some(directory) = &enclosing {
        if let Some(group) =
            arguments.group.as_deref().filter(|_| nested::is_declared(&arguments, directory))
        {
            return nested::run_in_group(&arguments, directory, group);
        }
        if socket.is_none() {
            return nested::run_in_grant(&arguments, directory);
        }
    }
    let Some(socket) = socket else { return run_alone(&arguments) };
    // What is said of a grant that we are inside already is for its own `run` to print.
    let quiet = arguments.quiet
        || enclosing.zip(socket.parent()).is_some_and(|(grant, agent)| grant.starts_with(agent));
    let mut child = Child::fork(&arguments.command, grant_directory::exporter(&arguments))?;
    let program = arguments.command.first().and_then(|program| Path::new(program).file_name());
    let wish = Acquisition {
        needs: arguments.needs.clone(),
        hints: arguments.hints.clone(),
        name: arguments.name.clone().or_else(|| Some(program?.to_string_lossy().into_owned())),
        pidfd: Some(child.process.as_fd().try_clone_to_owned()?),
        group: arguments.group.clone(),
        reservation: arguments.reservation.clone(),
        must_not_wait: arguments.no_wait,
        must_not_learn: arguments.name.is_none(),
    };
    let mut session = Session::new(socket, quiet);
    let (ending, next_try) = block_on(async {
        if let Some(ending) =
            start_when(session.admission(&wish), &mut child, arguments.timeout).await?
        {
            return Ok((ending, None));
        }
        let ending = tokio::select! {
            ending = child.wait() => ending?,
            never = session.relay_notices() => match never {},
        };
        let last_word = async {
            session
                .hear_last_word(ending)
                .await
                .filter(|()| arguments.retry && ending != Ending::Exited(0))?;
            session.next_try().await
        };
        Ok((ending, timeout(LAST_WORD_PATIENCE, last_word).await.ok().flatten()))
    })?;
    if let Some(bytes) = next_try {
        child.restore_signals();
        return Err(try_again_with(bytes));
    }
    drop(child);
    Ok(ending.imitate())
}

/// Becomes this same command line with a larger need, which wins over the smaller.
fn try_again_with(bytes: u64) -> anyhow::Error {
    let need = format!("{MEM}:{}", spell_amount(MEM, bytes));
    complain(format_args!("trying again with {need}"));
    let mut words = std::env::args_os();
    let mut again = Command::new("/proc/self/exe");
    again
        .arg0(words.next().unwrap_or_default())
        .args(words.next())
        .args(["--need", &need])
        .args(words);
    anyhow!(again.exec()).context("cannot start again")
}

/// Starts the command on admission. Returns how we must end if it is never to start.
async fn start_when(
    admission: impl Future<Output = Result<Admission>>,
    child: &mut Child,
    patience: Option<Duration>,
) -> Result<Option<Ending>> {
    let admission = tokio::select! {
        biased;
        admission = admission => admission?,
        ending = child.wait() => return Ok(Some(ending?)),
        () = sleep(patience.unwrap_or(Duration::MAX)) => {
            complain(format_args!("no capacity within {}", humantime::format_duration(patience.unwrap_or_default())));
            Admission::Exit(NO_CAPACITY)
        }
    };
    Ok(match admission {
        Admission::Granted(directory) => {
            child.start(&directory);
            None
        }
        Admission::Exit(code) => Some(Ending::Exited(code)),
    })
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
