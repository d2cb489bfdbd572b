//! What a dispatcher asks of an agent, whether near or far.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use governor::feature::Amounts;
use tokio::net::UnixStream;
use zbus::connection::Builder;
use zbus::zvariant::{OwnedValue, Value};
use zbus::{Guid, MessageStream};

use super::{Client, NAME, PATH, PROPERTIES, Refusal};
use crate::agent::{Booking, HostView, Verdict};

impl Client {
    /// `stream` leads to a relay, which has done the handshake.
    pub async fn through_relay(stream: UnixStream) -> zbus::Result<Self> {
        let builder = Builder::authenticated_socket(stream, Guid::generate())?;
        Ok(Self { connection: builder.p2p().build().await? })
    }

    /// An item for each change of the host's properties. Calls stall unless it is polled.
    pub fn host_changes(&self) -> impl Stream<Item = ()> + use<> {
        MessageStream::from(&self.connection)
            .take_while(|message| std::future::ready(message.is_ok()))
            .filter_map(|message| async move {
                let message = message.ok()?;
                let header = message.header();
                (*header.path()? == PATH && *header.member()? == "PropertiesChanged").then_some(())
            })
    }

    pub async fn host(&self) -> anyhow::Result<HostView> {
        let reply = self.call_at(PATH, PROPERTIES, "GetAll", &(NAME,));
        let mut all = Received(reply.await?.body().deserialize()?);
        Ok(HostView {
            capacity: all.amounts("Capacity")?,
            remaining: all.amounts("Remaining")?,
            features: all.take("Features")?,
            offer: all.take("Offer")?,
            groups: all.take("Groups")?,
            running: all.take("Running")?,
            waiting: all.take("Waiting")?,
            load: all.take("Load")?,
            overload_threshold: Some(all.take("OverloadThreshold")?).filter(|limit| *limit != 0.0),
            overloaded: all.take("Overloaded")?,
            free_disk: all.take("FreeDisk")?,
            minimum_free_disk: all.take("MinimumFreeDisk")?,
            pressure: all.take::<HashMap<String, f64>>("Pressure")?.into_iter().collect(),
            speed: all.take("Speed")?,
            accepting: all.take("Accepting")?,
            reason: all.take("Reason")?,
            drained: all.take("Drained")?,
        })
    }

    /// Its needs are taken as a derivation's features.
    pub async fn fits_booking(&self, booking: &Booking) -> Result<Verdict, Refusal> {
        let name = booking.name.as_deref().unwrap_or_default();
        let (verdict, reason): (String, String) =
            self.call("FitsDerivation", &(name, &booking.needs)).await?;
        Ok(match verdict.as_str() {
            "now" => Verdict::Now,
            "never" => Verdict::Never(reason),
            _ => Verdict::Later(reason),
        })
    }

    pub async fn reserve(&self, booking: &Booking) -> Result<String, Refusal> {
        let mut options: BTreeMap<&str, Value<'_>> =
            BTreeMap::from([("derivation", booking.is_derivation.into())]);
        options.extend(booking.name.as_deref().map(|name| ("name", name.into())));
        options.extend(booking.key.as_deref().map(|key| ("key", key.into())));
        self.call("Reserve", &(&booking.needs, milliseconds(booking.lifetime), options)).await
    }

    /// Whether it is still held.
    pub async fn renew(&self, token: &str, lifetime: Duration) -> Result<bool, Refusal> {
        self.call("Renew", &(token, milliseconds(lifetime))).await
    }
}

fn milliseconds(lifetime: Duration) -> u32 {
    u32::try_from(lifetime.as_millis()).unwrap_or(u32::MAX)
}

struct Received(HashMap<String, OwnedValue>);

impl Received {
    fn take<T: TryFrom<OwnedValue>>(&mut self, name: &str) -> anyhow::Result<T> {
        let value = self.0.remove(name).and_then(|value| T::try_from(value).ok());
        value.ok_or_else(|| anyhow::anyhow!("its agent has no usable `{name}`; upgrade it"))
    }

    fn amounts(&mut self, name: &str) -> anyhow::Result<Amounts> {
        Ok(self.take::<HashMap<String, u64>>(name)?.into_iter().collect())
    }
}
