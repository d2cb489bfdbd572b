//! `run`: one command under a grant.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::time::{Instant, sleep};
use zbus::zvariant::OwnedObjectPath;

use super::arguments::Run;
use super::child::{Child, Ending};
use super::{NO_CAPACITY, RUN_FAILED, block_on, complain, daemon, locate};
use crate::agent::{Acquisition, ExtraUsers, GrantFile};
use crate::config::Config;
use crate::dbus::{Client, GrantEvent, GrantEvents, Refusal};
use crate::feature::{Needs, is_valid_name, split_list};
use crate::gate::{DIRECTORY_VARIABLE, GRANT_FILE, GROUPS, JOBSERVER, SANDBOX_PATH};
use crate::host::AtPath;
use crate::jobserver::export_jobserver;

const RESTART_PATIENCE: Duration = Duration::from_secs(60);
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);
/// How long the command's status may be held back for the agent's account of it.
const LAST_WORD_PATIENCE: Duration = Duration::from_secs(5);

/// What came of waiting.
enum Admission {
    /// With the grant's gate directory.
    Granted(PathBuf),
    /// Whatever there was to say has been said.
    Exit(u8),
}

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
        reservation: None,
        must_not_wait: arguments.no_wait,
    };
    let mut session =
        Session { socket, connection: None, grant: None, told: BTreeSet::new(), quiet };
    let ending = block_on(async {
        if let Some(ending) =
            start_when(session.admission(&wish), &mut child, arguments.timeout).await?
        {
            return Ok(ending);
        }
        let ending = tokio::select! {
            ending = child.wait() => ending?,
            never = session.relay_notices() => match never {},
        };
        let _ = tokio::time::timeout(LAST_WORD_PATIENCE, session.hear_last_word(ending)).await;
        Ok(ending)
    })?;
    Ok(ending.imitate())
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
    timeout: Option<Duration>,
) -> Result<Option<Ending>> {
    let admission = tokio::select! {
        biased;
        admission = admission => admission?,
        ending = child.wait() => return Ok(Some(ending?)),
        () = sleep(timeout.unwrap_or(Duration::MAX)) => {
            complain(format_args!("no capacity within {}", humantime::format_duration(timeout.unwrap_or_default())));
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

/// Our connection to the agent, made again whenever the agent restarts.
struct Session {
    socket: PathBuf,
    connection: Option<(Client, GrantEvents)>,
    grant: Option<(OwnedObjectPath, OwnedFd)>,
    /// The agent repeats itself to whoever follows a grant anew.
    told: BTreeSet<String>,
    quiet: bool,
}

impl Session {
    async fn admission(&mut self, wish: &Acquisition) -> Result<Admission> {
        loop {
            match self.ask_and_wait(wish).await? {
                Ok(admission) => return Ok(admission),
                Err(Refusal::Lost(_)) => sleep(RECONNECT_PAUSE).await,
                Err(Refusal::Denied(why)) => bail!(why),
                Err(Refusal::Busy(why)) => {
                    complain(why);
                    return Ok(Admission::Exit(NO_CAPACITY));
                }
            }
        }
    }

    async fn ask_and_wait(&mut self, wish: &Acquisition) -> Result<Result<Admission, Refusal>> {
        let Some(client) = self.connect_patiently(!wish.must_not_wait).await? else {
            return Ok(Err(Refusal::Busy("no capacity now: the agent is not running".to_owned())));
        };
        let events = client.events();
        let asked = match &self.grant {
            Some((grant, _)) => client.follow(grant).await,
            None => {
                client.acquire_and_follow(wish).await.map(|acquired| self.grant = Some(acquired))
            }
        };
        if let Err(refusal) = asked {
            return Ok(Err(refusal));
        }
        self.connection = Some((client, events));
        loop {
            match self.next_event().await {
                Some(GrantEvent::Granted(directory)) => {
                    return Ok(Ok(Admission::Granted(directory.into())));
                }
                Some(GrantEvent::Ended) if self.quiet => {
                    bail!("the request was withdrawn; `buildgovernor why` has the reason")
                }
                Some(GrantEvent::Ended) => return Ok(Ok(Admission::Exit(RUN_FAILED))),
                Some(_) => {}
                None => return Ok(Err(Refusal::Lost(zbus::Error::InvalidReply))),
            }
        }
    }

    async fn connect_patiently(&mut self, may_wait: bool) -> Result<Option<Client>> {
        let deadline = Instant::now() + RESTART_PATIENCE;
        loop {
            match Client::connect(&self.socket).await {
                Ok(client) => return Ok(Some(client)),
                Err(error) if Instant::now() > deadline || !self.socket.exists() => {
                    bail!(
                        "the agent at {} does not answer; start its service: {error}",
                        self.socket.display()
                    )
                }
                Err(_) if !may_wait => return Ok(None),
                Err(_) => self.tell("waiting for the agent to restart".to_owned()),
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn next_event(&mut self) -> Option<GrantEvent> {
        let event = self.connection.as_mut()?.1.next(&self.grant.as_ref()?.0).await;
        match &event {
            Some(GrantEvent::Notice(line)) => self.tell(line.clone()),
            Some(_) => {}
            None => self.connection = None,
        }
        event
    }

    async fn relay_notices(&mut self) -> std::convert::Infallible {
        while self.next_event().await.is_some() {}
        std::future::pending().await
    }

    /// Makes the agent look at the grant now. It then explains a kill before we exit, and whatever
    /// runs after us finds the capacity returned.
    async fn hear_last_word(&mut self, ending: Ending) -> Option<()> {
        let client = match self.connection.take() {
            Some((client, _)) => client,
            None => self.connect_patiently(ending != Ending::Exited(0)).await.ok()??,
        };
        let events = client.events();
        self.quiet &= !matches!(ending, Ending::Killed(_));
        client.follow(&self.grant.as_ref()?.0).await.ok()?;
        self.connection = Some((client, events));
        while !matches!(self.next_event().await?, GrantEvent::Replied) {}
        Some(())
    }

    fn tell(&mut self, line: String) {
        if !self.quiet && self.told.insert(line.clone()) {
            complain(line);
        }
    }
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
    drop(inside);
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
