//! `run`'s connection to the agent, made again whenever the agent restarts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use governor::Request;
use tokio::time::{Instant, sleep, timeout};
use zbus::zvariant::{OwnedFd, OwnedObjectPath};

use super::child::Ending;
use super::place_line::PlaceLine;
use crate::cli::{Exit, RUN_FAILED, complain, locate, no_capacity};
use crate::dbus::{Client, GrantEvent, GrantEvents, GrantProxy, Refusal};

const RESTART_TIMEOUT: Duration = Duration::from_secs(60);
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);
const REDRAW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Session {
    socket: PathBuf,
    /// Of the command.
    pidfd: Option<std::os::fd::OwnedFd>,
    connection: Option<(Client, GrantEvents)>,
    grant: OwnedObjectPath,
    /// Absent until the agent has taken the request.
    lease: Option<OwnedFd>,
    /// The agent repeats its notices on each new connection, and each is printed only once.
    printed: BTreeSet<String>,
    quiet: bool,
    has_ended: bool,
}

impl Session {
    pub fn new(socket: PathBuf, pidfd: std::os::fd::OwnedFd, quiet: bool) -> Self {
        Self { socket, pidfd: Some(pidfd), quiet, ..Self::default() }
    }

    /// Waits for the grant, and returns its gate directory.
    pub async fn admission(&mut self, request: &Request) -> Result<PathBuf> {
        loop {
            let Some(client) = self.connect(!request.must_not_wait).await? else {
                return Err(no_capacity("no capacity now: the agent is not running"));
            };
            match self.follow(client, Some(request).filter(|_| self.lease.is_none())).await {
                Err(Refusal::Denied(why)) => bail!(why),
                Err(Refusal::Busy(why)) => return Err(no_capacity(why)),
                Ok(()) | Err(Refusal::Lost(_)) => {}
            }
            match self.wait_in_line().await {
                Some(outcome) => return outcome,
                None => sleep(RECONNECT_PAUSE).await,
            }
        }
    }

    /// Waits for an agent that is restarting. Returns `None` at once if it is away and not
    /// `may_wait`.
    async fn connect(&mut self, may_wait: bool) -> Result<Option<Client>> {
        let deadline = Instant::now() + RESTART_TIMEOUT;
        loop {
            match Client::connect(&self.socket).await {
                Ok(client) => return Ok(Some(client)),
                Err(error) if Instant::now() > deadline || !self.socket.exists() => {
                    bail!("{}: {error}", locate::why_no_answer(&self.socket))
                }
                Err(_) if !may_wait => return Ok(None),
                Err(_) => self.print("waiting for the agent to restart"),
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    /// Follows a `new` request, or else the grant that we have.
    async fn follow(&mut self, client: Client, new: Option<&Request>) -> Result<(), Refusal> {
        let events = GrantEvents::of(&client);
        if let Some(request) = new {
            let (grant, lease) = client.acquire_and_follow(request, self.pidfd.as_ref()).await?;
            (self.grant, self.lease) = (grant, Some(lease));
        } else {
            client.call(|agent| agent.follow(&self.grant)).await?;
        }
        self.connection = Some((client, events));
        Ok(())
    }

    /// Returns the gate directory once the request is granted, or `None` if the connection is lost.
    async fn wait_in_line(&mut self) -> Option<Result<PathBuf>> {
        let mut place_line = PlaceLine::new().filter(|_| !self.quiet);
        let redraw = if place_line.is_some() { REDRAW } else { Duration::MAX };
        loop {
            let (client, events) = self.connection.as_mut()?;
            let Ok(event) = timeout(redraw, events.next(&self.grant)).await else {
                if let Ok(place @ 1..) = client.call_grant(&self.grant, GrantProxy::place).await {
                    place_line.iter_mut().for_each(|line| line.draw(place));
                }
                continue;
            };
            if event != Some(GrantEvent::Replied) {
                place_line.iter_mut().for_each(PlaceLine::erase);
            }
            match self.record(event)? {
                GrantEvent::Granted(directory) => return Some(Ok(directory.into())),
                GrantEvent::Ended if self.quiet => {
                    let why = "the request was withdrawn; `buildgovernor why` has the reason";
                    return Some(Err(anyhow!(why)));
                }
                GrantEvent::Ended => return Some(Err(Exit(RUN_FAILED).into())),
                GrantEvent::Notice(_) | GrantEvent::Replied => {}
            }
        }
    }

    async fn next_event(&mut self) -> Option<GrantEvent> {
        let event = self.connection.as_mut()?.1.next(&self.grant).await;
        self.record(event)
    }

    fn record(&mut self, event: Option<GrantEvent>) -> Option<GrantEvent> {
        match &event {
            Some(GrantEvent::Notice(line)) => self.print(line),
            Some(GrantEvent::Ended) => self.has_ended = true,
            Some(_) => {}
            None => self.connection = None,
        }
        event
    }

    pub async fn print_notices(&mut self) -> std::convert::Infallible {
        while self.next_event().await.is_some() {}
        std::future::pending().await
    }

    /// Makes the agent look at the grant now. It then explains a kill before we exit, and whatever
    /// runs after us finds the capacity returned.
    pub async fn finish(&mut self, ending: Ending) -> Option<()> {
        if ending == Ending::Exited(0) && self.wait_for_end().await.is_some() {
            return Some(());
        }
        let client = match self.connection.take() {
            Some((client, _)) => client,
            None => self.connect(ending != Ending::Exited(0)).await.ok()??,
        };
        self.quiet &= !matches!(ending, Ending::Killed(_));
        self.follow(client, None).await.ok()?;
        while self.next_event().await? != GrantEvent::Replied {}
        Some(())
    }

    /// Waits for the agent to announce the grant's end, which it soon does unless processes are
    /// left in it. Returns `None` if it answers a call first.
    async fn wait_for_end(&mut self) -> Option<()> {
        let (client, grant) = (self.connection.as_ref()?.0.clone(), self.grant.clone());
        let ended = async {
            while !self.has_ended {
                self.next_event().await?;
            }
            Some(())
        };
        tokio::select! {
            biased;
            ended = ended => ended,
            _ = client.call(|agent| agent.follow(&grant)) => None,
        }
    }

    /// After `finish`: the memory for another try, if more would help.
    pub async fn next_try(&self) -> Option<u64> {
        let answer = self.connection.as_ref()?.0.call(|agent| agent.next_try(&self.grant)).await;
        let bytes = answer.inspect_err(|why| complain(format_args!("not trying again: {why}")));
        bytes.ok().filter(|bytes| *bytes > 0)
    }

    fn print(&mut self, line: &str) {
        if !self.quiet && self.printed.insert(line.to_owned()) {
            complain(line);
        }
    }
}
