//! `run`: one command under a grant.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::time::{sleep, timeout};

use super::arguments::Run;
use super::child::{Child, Ending};
use super::session::{Admission, Session};
use super::{NO_CAPACITY, block_on, complain, daemon, locate};
use crate::agent::{Acquisition, ExtraUsers, GrantFile};
use crate::config::Config;
use crate::feature::{MEM, Needs, is_valid_name, spell_amount, split_list};
use crate::gate::{DIRECTORY_VARIABLE, GRANT_FILE, GROUPS, JOBSERVER, SANDBOX_PATH};
use crate::host::AtPath;
use crate::jobserver::export_jobserver;

/// How long the command's status may be held back for the agent's account of it.
const LAST_WORD_PATIENCE: Duration = Duration::from_secs(5);

pub fn run(mut arguments: Run) -> Result<ExitCode> {
    arguments.no_wait |= arguments.timeout.take_if(|timeout| timeout.is_zero()).is_some();
    let enclosing = enclosing_grant();
    if let Some((group, directory)) = arguments.group.as_deref().zip(enclosing.as_deref()) {
        let is_declared = || {
            read_grant(directory).is_ok_and(|grant| {
                arguments
                    .needs
                    .iter()
                    .flat_map(|list| split_list(list))
                    .all(|word| grant.needs.iter().any(|need| need == word))
            })
        };
        if arguments.needs.is_empty() || is_declared() {
            return run_in_group(&arguments, directory, group);
        }
    }
    let Some(socket) = locate::socket() else { return run_alone(&arguments) };
    // What is said of a grant that we are inside already is for its own `run` to print.
    let quiet = arguments.quiet
        || enclosing.zip(socket.parent()).is_some_and(|(grant, agent)| grant.starts_with(agent));
    let mut child = Child::fork(&arguments.command, |command, directory| {
        if !directory.exists() {
            complain(
                "this mount namespace does not have the gate, so the command gets no directory or jobserver",
            );
            return Ok(Vec::new());
        }
        export_grant(command, directory)?;
        export_jobserver(command, &directory.join(JOBSERVER)).context("cannot open the jobserver")
    })?;
    let program = arguments.command.first().and_then(|program| Path::new(program).file_name());
    let wish = Acquisition {
        needs: arguments.needs.clone(),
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

fn read_grant(directory: &Path) -> Result<GrantFile> {
    let path = directory.join(GRANT_FILE);
    serde_json::from_slice(&std::fs::read(&path).at(&path)?).context("cannot read the grant")
}

/// Done by the child, since only a process of the build may see its directory.
fn export_grant(command: &mut Command, directory: &Path) -> Result<()> {
    command.envs(read_grant(directory)?.environment).env(DIRECTORY_VARIABLE, directory);
    Ok(())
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

/// The gate directory of the build that we are part of.
fn enclosing_grant() -> Option<PathBuf> {
    let named = std::env::var_os(DIRECTORY_VARIABLE).map(PathBuf::from);
    named
        .into_iter()
        .chain([SANDBOX_PATH.into()])
        .find(|directory| directory.join(GRANT_FILE).exists())
}

/// Needs no connection, so it works in a sandbox too.
fn run_in_group(arguments: &Run, directory: &Path, group: &str) -> Result<ExitCode> {
    anyhow::ensure!(is_valid_name(group), "`{group}` cannot name a group");
    let mut child = Child::fork(&arguments.command, |command, directory| {
        export_grant(command, directory).map(|()| Vec::new())
    })?;
    let (path, flags) =
        (directory.join(GROUPS).join(group), if arguments.no_wait { libc::O_NONBLOCK } else { 0 });
    let mut inside: Option<File> = None;
    let enter = async {
        match tokio::task::spawn_blocking(move || {
            File::options().read(true).custom_flags(flags).open(path)
        })
        .await?
        {
            Ok(file) => inside = Some(file),
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                complain(format_args!("no capacity now for the group `{group}`"));
                return Ok(Admission::Exit(NO_CAPACITY));
            }
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => bail!(
                "there is no group `{group}` in this build's needs; ask for one, as in {group}.gpu:1"
            ),
            Err(error) => {
                return Err(anyhow!(error).context(format!("cannot enter the group `{group}`")));
            }
        }
        Ok(Admission::Granted(directory.to_owned()))
    };
    let ending = block_on(async {
        match start_when(enter, &mut child, arguments.timeout).await? {
            Some(ending) => Ok(ending),
            None => Ok(child.wait().await?),
        }
    })?;
    drop((inside, child));
    Ok(ending.imitate())
}

/// Starts a private agent, and this same command line under it.
fn run_alone(arguments: &Run) -> Result<ExitCode> {
    let config = Config::load(None)?;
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
