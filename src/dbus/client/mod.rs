//! The commands' side of a connection to an agent, on this host or through a relay.

mod events;
mod history;
mod proxies;

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{Stream, StreamExt};
use governor::{HostView, Request, Status, Verdict};
use tokio::net::UnixStream;
use zbus::connection::Builder;
use zbus::fdo::{DBusProxy, PropertiesProxy};
use zbus::zvariant::{Fd, OwnedFd, OwnedObjectPath, OwnedValue};
use zbus::{Connection, Guid, MessageStream};

pub use events::{GrantEvent, GrantEvents};
pub use proxies::GrantProxy;

use super::{BUSY, NAME, PATH, TOO_FAST};
use proxies::{GovernorProxy, Options};

const TOO_FAST_PAUSE: Duration = Duration::from_millis(200);

/// The proxy is lent only through `call`, so that no caller can forget the rate limit.
#[derive(Clone)]
pub struct Client(GovernorProxy<'static>);

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Busy(String),
    #[error("{0}")]
    Denied(String),
    #[error("lost the agent: {0}")]
    Lost(zbus::Error),
}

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
        Self::over(Builder::unix_stream(UnixStream::connect(socket).await?)).await
    }

    /// `stream` leads to a relay, which has done the handshake.
    pub async fn through_relay(stream: UnixStream) -> zbus::Result<Self> {
        Self::over(Builder::authenticated_socket(stream, Guid::generate())?).await
    }

    async fn over(socket: Builder<'_>) -> zbus::Result<Self> {
        GovernorProxy::new(&socket.p2p().build().await?).await.map(Self)
    }

    /// Whether an agent owns its name on the system bus.
    pub async fn is_on_system_bus() -> zbus::Result<bool> {
        let bus = DBusProxy::new(&Connection::system().await?).await?;
        Ok(bus.name_has_owner(NAME.try_into()?).await?)
    }

    /// Calls again for as long as the agent says that this user is too fast.
    pub async fn call<'a, T, F: Future<Output = zbus::Result<T>>>(
        &'a self,
        method: impl Fn(&'a GovernorProxy<'static>) -> F,
    ) -> Result<T, Refusal> {
        loop {
            match method(&self.0).await {
                Err(zbus::Error::MethodError(name, ..)) if name == TOO_FAST => {}
                outcome => return Ok(outcome?),
            }
            tokio::time::sleep(TOO_FAST_PAUSE).await;
        }
    }

    pub async fn call_grant<T>(
        &self,
        grant: &OwnedObjectPath,
        method: impl AsyncFn(&GrantProxy<'static>) -> zbus::Result<T>,
    ) -> Result<T, Refusal> {
        let builder = GrantProxy::builder(self.connection()).path(grant.clone())?;
        let grant = builder.cache_properties(zbus::proxy::CacheProperties::No).build().await?;
        self.call(|_| method(&grant)).await
    }

    pub async fn status(&self) -> Result<Status> {
        Ok(serde_json::from_str(&self.call(GovernorProxy::status).await?)?)
    }

    /// The `system-features` of the agent's Nix. The inner error says why this user may not ask,
    /// which is also why it may not acquire.
    pub async fn nix_features(&self) -> Result<Result<Vec<String>, String>, Refusal> {
        let ask = async |agent: &GovernorProxy<'static>| match agent.nix_features().await {
            Err(zbus::Error::MethodError(name, why, _)) if name.ends_with(".AccessDenied") => {
                Ok(Err(why.unwrap_or_default()))
            }
            answer => answer.map(Ok),
        };
        self.call(ask).await
    }

    /// Returns the grant and its lease.
    pub async fn acquire_and_follow(
        &self,
        request: &Request,
        pidfd: Option<&std::os::fd::OwnedFd>,
    ) -> Result<(OwnedObjectPath, OwnedFd), Refusal> {
        let Request { name, group, reservation, hints, .. } = request;
        let mut options = texts([("name", name), ("group", group), ("reservation", reservation)]);
        options.insert("follow", true.into());
        options.insert("wait", (!request.must_not_wait).into());
        options.insert("learn", (!request.must_not_learn).into());
        options.extend((!hints.is_empty()).then(|| ("hints", hints.clone().into())));
        options.extend(pidfd.map(|pidfd| ("pidfd", Fd::from(pidfd).into())));
        self.call(|agent| agent.acquire(&request.needs, &options)).await
    }

    /// Its needs are taken as a derivation's features.
    pub async fn fits(&self, request: &Request) -> Result<Verdict, Refusal> {
        let name = request.name.as_deref().unwrap_or_default();
        let (verdict, why) = self.call(|agent| agent.fits_derivation(name, &request.needs)).await?;
        Ok(match verdict.as_str() {
            "now" => Verdict::Now,
            "never" => Verdict::Never(why),
            _ => Verdict::Later(why),
        })
    }

    /// Returns the token.
    pub async fn reserve(&self, request: &Request) -> Result<String, Refusal> {
        let mut options = texts([("name", &request.name), ("key", &request.key)]);
        options.insert("derivation", request.is_derivation.into());
        let lifetime_ms = u32::try_from(request.lifetime.as_millis()).unwrap_or(u32::MAX);
        self.call(|agent| agent.reserve(&request.needs, lifetime_ms, &options)).await
    }

    pub async fn host(&self) -> Result<HostView> {
        let host = PropertiesProxy::new(self.connection(), NAME, PATH).await?;
        let all = &mut self.call(|_| async { Ok(host.get_all(NAME.try_into()?).await?) }).await?;
        Ok(HostView {
            capacity: take::<HashMap<String, u64>>(all, "Capacity")?.into_iter().collect(),
            remaining: take::<HashMap<String, u64>>(all, "Remaining")?.into_iter().collect(),
            features: take(all, "Features")?,
            offer: take(all, "Offer")?,
            groups: take(all, "Groups")?,
            running: take(all, "Running")?,
            waiting: take(all, "Waiting")?,
            load: take(all, "Load")?,
            overload_threshold: Some(take(all, "OverloadThreshold")?).filter(|it| *it != 0.0),
            overloaded: take(all, "Overloaded")?,
            free_disk: take(all, "FreeDisk")?,
            minimum_free_disk: take(all, "MinimumFreeDisk")?,
            pressure: take::<HashMap<String, f64>>(all, "Pressure")?.into_iter().collect(),
            speed: take(all, "Speed")?,
            accepting: take(all, "Accepting")?,
            reason: take(all, "Reason")?,
            drained: take(all, "Drained")?,
            paused: take(all, "Paused").unwrap_or_default(),
            stopped_daemons: take(all, "StoppedDaemons").unwrap_or_default(),
        })
    }

    /// An item for each change of the host's properties. Calls stall unless it is polled.
    pub fn host_changes(&self) -> impl Stream<Item = ()> + use<> {
        MessageStream::from(self.connection())
            .take_while(|message| std::future::ready(message.is_ok()))
            .filter_map(|message| async move {
                let header = message.as_ref().ok()?.header();
                (*header.path()? == PATH && *header.member()? == "PropertiesChanged").then_some(())
            })
    }

    fn connection(&self) -> &Connection {
        self.0.inner().connection()
    }
}

/// The options among these that are set.
fn texts<'a, const N: usize>(options: [(&'static str, &'a Option<String>); N]) -> Options<'a> {
    options.into_iter().filter_map(|(key, text)| Some((key, text.as_deref()?.into()))).collect()
}

fn take<T: TryFrom<OwnedValue>>(all: &mut HashMap<String, OwnedValue>, name: &str) -> Result<T> {
    let value = all.remove(name).and_then(|value| T::try_from(value).ok());
    value.with_context(|| format!("its agent has no usable `{name}`; upgrade it"))
}

#[cfg(test)]
mod tests {
    use zbus::zvariant::Value;

    use super::*;

    #[tokio::test]
    async fn a_call_that_is_too_fast_is_repeated_and_nothing_else_is_sent() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let client = Client::through_relay(ours).await.unwrap();
        let peer = Client::through_relay(theirs).await.unwrap();
        let (peer, mut calls) = (peer.connection(), MessageStream::from(peer.connection()));
        let agent = async {
            let first = calls.next().await.unwrap().unwrap();
            assert_eq!(first.header().member().unwrap(), "Get");
            peer.reply_error(&first.header(), TOO_FAST, &"slow down").await.unwrap();
            let second = calls.next().await.unwrap().unwrap();
            assert_eq!(second.header().member().unwrap(), "Get");
            peer.reply(&second.header(), &Value::from(3u32)).await.unwrap();
        };
        let grant = crate::dbus::grant_path(7);
        assert_eq!(tokio::join!(client.call_grant(&grant, GrantProxy::place), agent).0.unwrap(), 3);
    }
}
