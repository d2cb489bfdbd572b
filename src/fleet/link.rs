//! One ssh connection to a builder's agent.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::StreamExt;
use governor::HostView;
use tempfile::NamedTempFile;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::address::Address;
use super::sharing::Sharing;
use crate::dbus::{self, Client};
use crate::host;

const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const HEARTBEAT: Duration = Duration::from_secs(5);
/// The least time between two questions, so that a builder that signals without end costs little.
const LEAST_INTERVAL: Duration = Duration::from_millis(20);
const STDERR_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a builder is asked for the features of its Nix. Its agent must run Nix to answer.
const NIX_FEATURES_INTERVAL: Duration = Duration::from_secs(600);

pub struct Report {
    pub view: HostView,
    /// The features of its nix-daemon, if they have just been read.
    pub of_nix: Option<Vec<String>>,
    /// Why our user may not acquire there.
    pub denial: Option<String>,
}

/// Gives `update` each state of the host, until the connection fails. `program` is how the
/// builder's login shell finds this one.
pub async fn follow(
    address: &Address,
    program: &str,
    update: impl FnMut(&Client, Report) -> Result<()>,
    sharing: Option<(&Sharing, &str)>,
) -> Result<std::convert::Infallible> {
    let (mut command, _known_hosts) = relay_command(address, program)?;
    let (ours, theirs) = UnixStream::pair()?;
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut ssh = command.kill_on_drop(true).spawn().context("cannot run ssh")?;
    let pipes = (ssh.stdin.take(), ssh.stdout.take(), ssh.stderr.take());
    let (Some(mut input), Some(output), Some(errors)) = pipes else { bail!("ssh has no pipes") };
    let (mut calls, answers) = theirs.into_split();
    let mut complaints = tokio::task::JoinSet::new();
    complaints.spawn(last_line(errors));
    let client = Client::through_relay(ours).await?;
    tokio::select! {
        biased;
        screened = dbus::screen(output, answers) => screened?,
        _ = tokio::io::copy(&mut calls, &mut input) => {}
        watched = watch(&client, update, sharing) => watched?,
    }
    let said = timeout(STDERR_TIMEOUT, complaints.join_next()).await.ok().flatten();
    let said = said.and_then(Result::ok).filter(|line| !line.is_empty());
    // Nix says one of these to what is not its protocol.
    let by_nix = ["protocol mismatch", "serialised integer"];
    if said.as_ref().is_some_and(|line| by_nix.iter().any(|it| line.contains(it))) {
        bail!(
            "its ssh user may only run Nix, as under `nix.sshServe`; there, put `buildgovernor relay --` before the forced command"
        );
    }
    Err(anyhow!(said.unwrap_or("the connection ended".to_owned())))
}

/// With the same options as Nix's own connection. The file must last as long as ssh.
fn relay_command(address: &Address, program: &str) -> Result<(Command, Option<NamedTempFile>)> {
    // Nix takes this to mean the dispatcher itself, and uses no ssh.
    if address.host == "localhost" && address.user.is_none() && address.port.is_none() {
        let mut relay = Command::new(std::env::current_exe()?);
        relay.arg("relay");
        return Ok((relay, None));
    }
    let mut ssh = Command::new("ssh");
    ssh.args(std::env::var("NIX_SSHOPTS").unwrap_or_default().split_whitespace());
    ssh.args(["-xT", "-Snone", "-oBatchMode=yes", "-oConnectTimeout=10"]);
    ssh.args(address.key.iter().flat_map(|key| ["-i", key]));
    ssh.args(address.user.iter().flat_map(|user| ["-l", user]));
    ssh.args(address.port.map(|port| format!("-p{port}")));
    let mut known_hosts: Option<NamedTempFile> = None;
    if let Some(key) = &address.host_key {
        let file = known_hosts.insert(NamedTempFile::new().context("cannot keep its host key")?);
        writeln!(file, "* {key}")?;
        ssh.arg(format!("-oUserKnownHostsFile={}", file.path().display()));
    }
    ssh.args([&address.host, program, "relay"]);
    Ok((ssh, known_hosts))
}

/// Asks anew at each signal, since a signal can overtake an older reply.
async fn watch(
    client: &Client,
    mut update: impl FnMut(&Client, Report) -> Result<()>,
    sharing: Option<(&Sharing, &str)>,
) -> Result<()> {
    let (changed, may_have_learned, is_let_in) = (Notify::new(), Notify::new(), Notify::new());
    let listen = client.host_changes().for_each(|()| async {
        changed.notify_one();
        may_have_learned.notify_one();
    });
    let ask = async {
        let (mut limit, mut asked_nix) = (FIRST_ANSWER_TIMEOUT, None);
        loop {
            let silent = |_| anyhow!("no answer within {} s", limit.as_secs());
            let view = timeout(limit, client.host()).await.map_err(silent)??;
            // A daemon that has started again may have other settings.
            let interval = host::now().as_secs() / NIX_FEATURES_INTERVAL.as_secs();
            let occasion = Some((interval, view.offer.clone(), view.stopped_daemons.clone()));
            let mut answer: Option<Result<Vec<String>, String>> = None;
            if std::mem::replace(&mut asked_nix, occasion) != asked_nix {
                answer =
                    timeout(ANSWER_TIMEOUT, client.nix_features()).await.ok().and_then(Result::ok);
            }
            let (of_nix, denial) =
                (answer.clone().and_then(Result::ok), answer.and_then(Result::err));
            update(client, Report { view, of_nix, denial })?;
            is_let_in.notify_one();
            limit = ANSWER_TIMEOUT;
            sleep(LEAST_INTERVAL).await;
            let _ = timeout(HEARTBEAT, changed.notified()).await;
        }
    };
    let share = async {
        is_let_in.notified().await;
        let (sharing, uri) = sharing?;
        Some(sharing.keep_up(client, uri, &may_have_learned).await)
    };
    tokio::select! {
        () = listen => bail!("it answers nonsense"),
        outcome = ask => outcome,
        Some(never) = share => match never {},
    }
}

async fn last_line(mut errors: impl AsyncRead + Unpin) -> String {
    let (mut tail, mut chunk) = (Vec::<u8>::new(), [0u8; 512]);
    while let Ok(count @ 1..) = errors.read(&mut chunk).await {
        tail.drain(..tail.len().saturating_sub(chunk.len()));
        tail.extend(&chunk[..count]);
    }
    String::from_utf8_lossy(&tail).trim().lines().next_back().unwrap_or_default().to_owned()
}
