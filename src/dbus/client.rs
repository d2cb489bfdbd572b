//! The commands' side of the socket.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use zbus::connection::Builder;
use zbus::zvariant::{self, DynamicType, OwnedObjectPath, OwnedValue, Type, Value};
use zbus::{Connection, Message, MessageStream};

use super::objects::grant_path;
use super::{BUS, BUSY, GRANT_INTERFACE, NAME, PATH, PROPERTIES, TOO_FAST};
use crate::agent::{Acquisition, State, Status};
use crate::history::{Entry, MAX_PAGE, Page};

const TOO_FAST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Client {
    pub(super) connection: Connection,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Denied(String),
    #[error("lost the agent: {0}")]
    Lost(zbus::Error),
}

/// What happens to the grant that a connection follows.
#[derive(Debug)]
pub enum GrantEvent {
    Notice(String),
    /// With the grant's gate directory.
    Granted(String),
    Ended,
    /// The reply to a call, which comes after everything that the call changed.
    Replied,
}

pub struct GrantEvents(mpsc::UnboundedReceiver<Message>);

impl From<zbus::Error> for Refusal {
    fn from(error: zbus::Error) -> Self {
        match error {
            zbus::Error::MethodError(name, message, _) if !name.ends_with(".Disconnected") => {
                let refusal = if name == BUSY { Refusal::Busy } else { Refusal::Denied };
                refusal(message.unwrap_or_else(|| name.to_string()))
            }
            other => Refusal::Lost(other),
        }
    }
}

impl Client {
    pub async fn connect(socket: &Path) -> zbus::Result<Self> {
        Ok(Self {
            connection: Builder::unix_stream(UnixStream::connect(socket).await?)
                .p2p()
                .build()
                .await?,
        })
    }

    /// Whether an agent owns its name on the system bus.
    pub async fn is_on_system_bus() -> zbus::Result<bool> {
        let bus = Connection::system().await?;
        bus.call_method(Some(BUS), "/org/freedesktop/DBus", Some(BUS), "NameHasOwner", &(NAME,))
            .await?
            .body()
            .deserialize()
    }

    pub async fn status(&self) -> Result<Status> {
        Ok(serde_json::from_str(&self.call::<String>("Status", &()).await?)?)
    }

    /// The builds that ended since then, oldest first.
    pub async fn history(&self, since_ms: u64) -> Result<Vec<Entry>> {
        let mut entries: Vec<Entry> = Vec::new();
        loop {
            let before = entries.last().map_or(0, |oldest| oldest.id);
            let page: Page =
                serde_json::from_str(&self.call::<String>("History", &(before, MAX_PAGE)).await?)?;
            let is_last = page
                .builds
                .last()
                .is_none_or(|oldest| oldest.ended_ms < since_ms || oldest.id == 0);
            entries.extend(page.builds);
            if is_last {
                return Ok(entries
                    .into_iter()
                    .rev()
                    .filter(|entry| entry.ended_ms >= since_ms)
                    .collect());
            }
        }
    }

    pub async fn next_try(&self, grant: &OwnedObjectPath) -> Result<Option<u64>, Refusal> {
        Ok(Some(self.call("NextTry", &(grant,)).await?).filter(|bytes| *bytes > 0))
    }

    /// 0 once it is admitted.
    pub async fn place(&self, grant: &OwnedObjectPath) -> zbus::Result<u32> {
        let arguments = (GRANT_INTERFACE, "Place");
        let reply = self.call_at(grant, PROPERTIES, "Get", &arguments).await?;
        Ok(reply.body().deserialize::<OwnedValue>()?.try_into()?)
    }

    /// Each build's id, name, state and lines.
    pub async fn why(
        &self,
        name: &str,
    ) -> Result<Vec<(u64, String, String, Vec<String>)>, Refusal> {
        self.call("Why", &(name,)).await
    }

    pub async fn set_offer(
        &self,
        amounts: &[String],
        lifetime: Option<Duration>,
    ) -> Result<(), Refusal> {
        self.call("SetOffer", &(amounts, milliseconds(lifetime))).await
    }

    pub async fn resize(
        &self,
        id: u64,
        amounts: &[String],
        lifetime: Option<Duration>,
    ) -> Result<(), Refusal> {
        self.call_grant(id, "Resize", &(amounts, milliseconds(lifetime))).await
    }

    /// Calls one of a grant's methods that take nothing.
    pub async fn steer(&self, id: u64, method: &str) -> Result<(), Refusal> {
        self.call_grant(id, method, &()).await
    }

    pub async fn drain(&self, drained: bool) -> Result<(), Refusal> {
        self.call("Drain", &(drained,)).await
    }

    pub async fn drain_unit(&self, unit: &str, drained: bool) -> Result<(), Refusal> {
        self.call("DrainUnit", &(unit, drained)).await
    }

    pub async fn acquire_and_follow(
        &self,
        wish: &Acquisition,
    ) -> Result<(OwnedObjectPath, OwnedFd), Refusal> {
        let mut options: BTreeMap<&str, Value<'_>> = BTreeMap::from([
            ("follow", true.into()),
            ("wait", (!wish.must_not_wait).into()),
            ("learn", (!wish.must_not_learn).into()),
        ]);
        options.extend((!wish.hints.is_empty()).then(|| ("hints", wish.hints.clone().into())));
        let texts =
            [("name", &wish.name), ("group", &wish.group), ("reservation", &wish.reservation)];
        options.extend(
            texts.into_iter().filter_map(|(key, text)| Some((key, text.as_deref()?.into()))),
        );
        options
            .extend(wish.pidfd.as_ref().map(|pidfd| ("pidfd", zvariant::Fd::from(pidfd).into())));
        let (grant, lease): (OwnedObjectPath, zvariant::OwnedFd) =
            self.call("Acquire", &(&wish.needs, options)).await?;
        Ok((grant, lease.into()))
    }

    pub async fn follow(&self, grant: &OwnedObjectPath) -> Result<(), Refusal> {
        self.call("Follow", &(grant,)).await
    }

    /// From now on. They are queued without bound, since zbus stalls a call behind a full queue.
    pub fn events(&self) -> GrantEvents {
        let (sender, events) = mpsc::unbounded_channel::<Message>();
        let mut messages = MessageStream::from(&self.connection);
        tokio::spawn(async move {
            while messages
                .next()
                .await
                .is_some_and(|message| message.is_ok_and(|message| sender.send(message).is_ok()))
            {
            }
        });
        GrantEvents(events)
    }

    async fn call_grant(
        &self,
        id: u64,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> Result<(), Refusal> {
        Ok(self.call_at(&grant_path(id), GRANT_INTERFACE, method, arguments).await.map(drop)?)
    }

    pub(super) async fn call<T: DeserializeOwned + Type>(
        &self,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> Result<T, Refusal> {
        Ok(self.call_at(PATH, NAME, method, arguments).await?.body().deserialize()?)
    }

    /// Slows down to the user's rate.
    pub(super) async fn call_at(
        &self,
        path: &str,
        interface: &str,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> zbus::Result<Message> {
        loop {
            match self
                .connection
                .call_method(Some(NAME), path, Some(interface), method, arguments)
                .await
            {
                Err(zbus::Error::MethodError(name, ..)) if name == TOO_FAST => {
                    tokio::time::sleep(TOO_FAST_PAUSE).await
                }
                outcome => return outcome,
            }
        }
    }
}

fn milliseconds(lifetime: Option<Duration>) -> u64 {
    lifetime.map_or(0, |lifetime| u64::try_from(lifetime.as_millis()).unwrap_or(u64::MAX).max(1))
}

impl GrantEvents {
    /// Nothing once the connection is lost.
    pub async fn next(&mut self, grant: &OwnedObjectPath) -> Option<GrantEvent> {
        loop {
            if let Some(event) = event_in(&self.0.recv().await?, grant) {
                return Some(event);
            }
        }
    }
}

fn event_in(message: &Message, grant: &OwnedObjectPath) -> Option<GrantEvent> {
    let (header, body) = (message.header(), message.body());
    let is_from_grant = header.path() == Some(grant);
    let Some(member) = header.member() else {
        return header.error_name().is_none().then_some(GrantEvent::Replied);
    };
    match member.as_str() {
        "Notice" if is_from_grant => body.deserialize().ok().map(GrantEvent::Notice),
        "InterfacesRemoved" => (body.deserialize::<(OwnedObjectPath, Vec<String>)>().ok()?.0
            == *grant)
            .then_some(GrantEvent::Ended),
        "PropertiesChanged" if is_from_grant => {
            let (_, mut changed, _): (String, HashMap<String, OwnedValue>, Vec<String>) =
                body.deserialize().ok()?;
            let is_granted =
                String::try_from(changed.remove("State")?).ok()? == State::Granted.name();
            let mut environment: HashMap<String, String> =
                changed.remove("Environment")?.try_into().ok()?;
            environment
                .remove(crate::gate::DIRECTORY_VARIABLE)
                .filter(|_| is_granted)
                .map(GrantEvent::Granted)
        }
        _ => None,
    }
}
