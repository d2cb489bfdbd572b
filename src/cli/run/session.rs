//! `run`'s connection to the agent, made again whenever the agent restarts.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep, timeout};
use zbus::zvariant::{OwnedFd, OwnedObjectPath};

use super::child::Ending;
use super::place_line::PlaceLine;
use crate::agent::Acquisition;
use crate::cli::{NO_CAPACITY, RUN_FAILED, complain, locate};
use crate::dbus::{Client, GrantEvent, GrantEvents, Refusal};

const RESTART_PATIENCE: Duration = Duration::from_secs(60);
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);
const REDRAW: Duration = Duration::from_secs(1);

/// What came of waiting.
pub enum Admission {
    /// With the grant's gate directory.
    Granted(PathBuf),
    /// Whatever there was to say has been said.
    Exit(u8),
}

pub struct Session {
    socket: PathBuf,
    connection: Option<(Client, GrantEvents)>,
    grant: Option<(OwnedObjectPath, OwnedFd)>,
    /// The agent repeats itself to whoever follows a grant anew.
    told: BTreeSet<String>,
    quiet: bool,
    has_ended: bool,
}

impl Session {
    pub fn new(socket: PathBuf, quiet: bool) -> Self {
        Self {
            socket,
            connection: None,
            grant: None,
            told: BTreeSet::new(),
            quiet,
            has_ended: false,
        }
    }

    pub async fn admission(&mut self, wish: &Acquisition) -> Result<Admission> {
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
            Some((grant, _)) => client.call(|agent| agent.follow(grant)).await,
            None => {
                client.acquire_and_follow(wish).await.map(|acquired| self.grant = Some(acquired))
            }
        };
        if let Err(refusal) = asked {
            return Ok(Err(refusal));
        }
        self.connection = Some((client, events));
        let mut place_line = PlaceLine::new().filter(|_| !self.quiet);
        loop {
            match self.next_event_in_line(&mut place_line).await {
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
                    bail!("{}: {error}", locate::silence_of(&self.socket))
                }
                Err(_) if !may_wait => return Ok(None),
                Err(_) => self.tell("waiting for the agent to restart".to_owned()),
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn next_event_in_line(
        &mut self,
        place_line: &mut Option<PlaceLine>,
    ) -> Option<GrantEvent> {
        let Some(line) = place_line else { return self.next_event().await };
        let ((client, events), (grant, _)) = (self.connection.as_mut()?, self.grant.as_ref()?);
        let event = loop {
            match timeout(REDRAW, events.next(grant)).await {
                Ok(Some(GrantEvent::Replied)) => {}
                Ok(event) => break event,
                Err(_) => client
                    .place(grant)
                    .await
                    .into_iter()
                    .filter(|place| *place > 0)
                    .for_each(|place| line.draw(place)),
            }
        };
        line.erase();
        self.heed(event)
    }

    async fn next_event(&mut self) -> Option<GrantEvent> {
        let event = self.connection.as_mut()?.1.next(&self.grant.as_ref()?.0).await;
        self.heed(event)
    }

    fn heed(&mut self, event: Option<GrantEvent>) -> Option<GrantEvent> {
        match &event {
            Some(GrantEvent::Notice(line)) => self.tell(line.clone()),
            Some(GrantEvent::Ended) => self.has_ended = true,
            Some(_) => {}
            None => self.connection = None,
        }
        event
    }

    pub async fn relay_notices(&mut self) -> std::convert::Infallible {
        while self.next_event().await.is_some() {}
        std::future::pending().await
    }

    /// Makes the agent look at the grant now. It then explains a kill before we exit, and whatever
    /// runs after us finds the capacity returned.
    pub async fn hear_last_word(&mut self, ending: Ending) -> Option<()> {
        if ending == Ending::Exited(0) && self.hear_end().await.is_some() {
            return Some(());
        }
        let client = match self.connection.take() {
            Some((client, _)) => client,
            None => self.connect_patiently(ending != Ending::Exited(0)).await.ok()??,
        };
        let events = client.events();
        self.quiet &= !matches!(ending, Ending::Killed(_));
        let grant = &self.grant.as_ref()?.0;
        client.call(|agent| agent.follow(grant)).await.ok()?;
        self.connection = Some((client, events));
        while !matches!(self.next_event().await?, GrantEvent::Replied) {}
        Some(())
    }

    /// The agent soon says by itself that the grant has ended, unless processes are left in it.
    async fn hear_end(&mut self) -> Option<()> {
        let (client, grant) = (self.connection.as_ref()?.0.clone(), self.grant.as_ref()?.0.clone());
        let told = async {
            while !self.has_ended {
                self.next_event().await?;
            }
            Some(())
        };
        tokio::select! {
            biased;
            told = told => told,
            _ = client.call(|agent| agent.follow(&grant)) => None,
        }
    }

    /// After `hear_last_word`: the memory for another try, if more would help.
    pub async fn next_try(&self) -> Option<u64> {
        let grant = &self.grant.as_ref()?.0;
        let answer = self.connection.as_ref()?.0.call(|agent| agent.next_try(grant)).await;
        answer
            .inspect_err(|why| complain(format_args!("not trying again: {why}")))
            .ok()
            .filter(|bytes| *bytes > 0)
    }

    fn tell(&mut self, line: String) {
        if !self.quiet && self.told.insert(line.clone()) {
            complain(line);
        }
    }
}
