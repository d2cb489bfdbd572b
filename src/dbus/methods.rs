//! Answering one method call.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use governor::scheduler::Id;
use governor::text::label;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zbus::Message;
use zbus::zvariant::{self, DynamicType, OwnedObjectPath, OwnedValue, Type, Value};

use super::connection::Peer;
use super::failure::Failure;
use super::objects::{
    Object, Properties, grant_interfaces, grant_path, grant_properties, host_properties,
};
use super::{BUS, GRANT_INTERFACE, NAME, OBJECT_MANAGER, PROPERTIES, quota};
use crate::agent::{Acquisition, Agent, Booking, Caller, Denial, Verdict};
use crate::history::MAX_PAGE;

const MAX_CALL_BYTES: usize = 64 << 10;
/// This many builds of history count as one more call.
const ROWS_PER_CALL: u32 = 20;
const HISTORY_PATIENCE: Duration = Duration::from_secs(10);

type Reply = Result<Message, Failure>;

pub(super) struct Call<'a> {
    pub message: &'a Message,
    pub peer: &'a Peer,
    pub caller: Caller,
}

impl Call<'_> {
    pub async fn answer(&self) -> Reply {
        if self.message.body().len() > MAX_CALL_BYTES {
            return Err(Failure::standard(
                "LimitsExceeded",
                "a call has at most 64 KiB of arguments",
            ));
        }
        let header = self.message.header();
        let (path, member) = (
            header.path().map_or("", |path| path.as_str()),
            header.member().map_or("", |member| member.as_str()),
        );
        let interface = header.interface().map(|interface| interface.as_str());
        let is = |wanted: &str| interface.is_none_or(|interface| interface == wanted);
        match (Object::at(path), member) {
            (_, "Ping") if is("org.freedesktop.DBus.Peer") => self.reply(&()),
            (_, "GetMachineId") if is("org.freedesktop.DBus.Peer") => {
                self.reply(&(std::fs::read_to_string("/etc/machine-id")
                    .map_err(Denial::from)?
                    .trim(),))
            }
            // Tools such as busctl take any socket for a bus.
            (_, "Hello") if is(BUS) => self.reply(&(":1.1",)),
            (_, "AddMatch" | "RemoveMatch") if is(BUS) => self.reply(&()),
            (None, _) => Err(Failure::standard("UnknownObject", "there is no such object")),
            (Some(object), "Introspect") if is("org.freedesktop.DBus.Introspectable") => {
                let grants = self.query(|agent| Ok(agent.grant_ids())).await?;
                self.reply(&(object.introspect(grants.into_iter()),))
            }
            (Some(object), "Get") if is(PROPERTIES) => {
                let (interface, name): (String, String) = self.arguments()?;
                let value = self.properties(object, &interface).await?.remove(name.as_str());
                self.reply(&(value.ok_or_else(|| {
                    Failure::standard("UnknownProperty", "there is no such property")
                })?,))
            }
            (Some(object), "GetAll") if is(PROPERTIES) => {
                self.reply(&(self.properties(object, &self.arguments::<String>()?).await?,))
            }
            (Some(_), "Set") if is(PROPERTIES) => {
                Err(Failure::standard("PropertyReadOnly", "no property can be set"))
            }
            (Some(Object::Governor), "GetManagedObjects") if is(OBJECT_MANAGER) => {
                let grants = self.query(|agent| Ok(agent.grant_views())).await?;
                self.reply(&(grants
                    .iter()
                    .map(|grant| (grant_path(grant.id), grant_interfaces(grant)))
                    .collect::<HashMap<_, _>>(),))
            }
            (Some(Object::Governor), _) if is(NAME) => self.governor(member).await,
            (Some(Object::Grant(id)), _) if is(GRANT_INTERFACE) => self.grant(id, member).await,
            _ => Err(unknown_method()),
        }
    }

    async fn governor(&self, member: &str) -> Reply {
        match member {
            "Fits" => {
                let needs: Vec<String> = self.arguments()?;
                self.reply_with_verdict(self.query(move |agent| agent.fits(&needs)).await?)
            }
            "FitsDerivation" => {
                let (name, features): (String, Vec<String>) = self.arguments()?;
                self.reply_with_verdict(
                    self.query(move |agent| agent.fits_derivation(&name, &features)).await?,
                )
            }
            "Acquire" => self.acquire().await,
            "Reserve" => {
                let (needs, lifetime_ms, options): (
                    Vec<String>,
                    u32,
                    BTreeMap<String, OwnedValue>,
                ) = self.arguments()?;
                let mut options = Options(options);
                let booking = Booking {
                    needs,
                    lifetime: Duration::from_millis(lifetime_ms.into()),
                    name: options.take("name")?,
                    key: options.take("key")?,
                    is_derivation: options.take("derivation")? == Some(true),
                };
                options.finish()?;
                let caller = self.caller.clone();
                self.reply(&(self.ask(move |agent| agent.reserve(&caller, booking)).await?,))
            }
            "Renew" => {
                let (token, lifetime_ms): (String, u32) = self.arguments()?;
                let lifetime = Duration::from_millis(lifetime_ms.into());
                self.reply(&(self.ask(move |agent| agent.renew(&token, lifetime)).await?,))
            }
            "Follow" => {
                let (id, subscriber) = (self.named_grant()?, self.peer.own_subscription()?);
                self.reply(&self.ask(move |agent| agent.follow(subscriber, id)).await?)
            }
            "Status" => self.reply_in_json(&self.query(|agent| Ok(agent.status())).await?),
            "History" => {
                let (before, count): (u64, u32) = self.arguments()?;
                let before = if before == 0 { u64::MAX } else { before };
                let page = self.query(move |agent| Ok(agent.history_page(before, count))).await?;
                self.peer
                    .quotas
                    .charge(&self.caller, quota::CALL * (count.min(MAX_PAGE) / ROWS_PER_CALL));
                let page =
                    tokio::time::timeout(HISTORY_PATIENCE, page).await.ok().and_then(Result::ok);
                let page =
                    page.unwrap_or_else(|| Err("the history store does not answer".to_owned()));
                self.reply_in_json(&page.map_err(Denial::Failed)?)
            }
            "NextTry" => {
                let id = self.named_grant()?;
                self.reply(&(self.ask(move |agent| agent.next_try(id)).await?.unwrap_or(0),))
            }
            "Why" => {
                let name = label(&self.arguments::<String>()?);
                let stories = self.query(move |agent| Ok(agent.stories(&name))).await?;
                self.reply(&(stories
                    .into_iter()
                    .map(|story| (story.id, story.name, story.state.name(), story.lines))
                    .collect::<Vec<_>>(),))
            }
            "SetOffer" => {
                let (amounts, lifetime) = self.amounts_and_lifetime()?;
                self.steer(move |agent, caller| agent.set_offer(caller, &amounts, lifetime)).await
            }
            "Drain" => {
                let drained: bool = self.arguments()?;
                self.steer(move |agent, caller| agent.drain(caller, drained)).await
            }
            "DrainUnit" => {
                let (unit, drained): (String, bool) = self.arguments()?;
                self.steer(move |agent, caller| agent.drain_unit(caller, &unit, drained)).await
            }
            _ => Err(unknown_method()),
        }
    }

    async fn grant(&self, id: Id, member: &str) -> Reply {
        match member {
            "Resize" => {
                let (amounts, lifetime) = self.amounts_and_lifetime()?;
                self.steer(move |agent, caller| agent.resize(caller, id, &amounts, lifetime)).await
            }
            "Pause" => self.steer(move |agent, caller| agent.pause(caller, id, true)).await,
            "Resume" => self.steer(move |agent, caller| agent.pause(caller, id, false)).await,
            "Cancel" => self.steer(move |agent, caller| agent.cancel(caller, id)).await,
            _ => Err(unknown_method()),
        }
    }

    async fn steer(
        &self,
        change: impl FnOnce(&mut Agent, &Caller) -> Result<(), Denial> + Send + 'static,
    ) -> Reply {
        let caller = self.caller.clone();
        self.reply(&self.ask(move |agent| change(agent, &caller)).await?)
    }

    fn named_grant(&self) -> Result<Id, Failure> {
        match Object::at(&self.arguments::<OwnedObjectPath>()?) {
            Some(Object::Grant(id)) => Ok(id),
            _ => Err(Failure::standard("InvalidArgs", "that is not the path of a grant")),
        }
    }

    /// A lifetime of 0 has no end.
    fn amounts_and_lifetime(&self) -> Result<(Vec<String>, Option<Duration>), Failure> {
        let (amounts, milliseconds): (Vec<String>, u64) = self.arguments()?;
        Ok((amounts, (milliseconds > 0).then(|| Duration::from_millis(milliseconds))))
    }

    async fn acquire(&self) -> Reply {
        let (needs, options): (Vec<String>, BTreeMap<String, OwnedValue>) = self.arguments()?;
        let mut options = Options(options);
        let pidfd: Option<zvariant::Fd<'static>> = options.take("pidfd")?;
        let wish = Acquisition {
            needs,
            hints: options.take("hints")?.unwrap_or_default(),
            name: options.take("name")?,
            pidfd: pidfd
                .map(|pidfd| std::os::fd::AsFd::as_fd(&pidfd).try_clone_to_owned())
                .transpose()
                .map_err(Denial::from)?,
            group: options.take("group")?,
            reservation: options.take("reservation")?,
            must_not_wait: options.take("wait")? == Some(false),
            must_not_learn: options.take("learn")? == Some(false),
        };
        let follower = (options.take("follow")? == Some(true))
            .then(|| self.peer.own_subscription())
            .transpose()?;
        options.finish()?;
        let caller = self.caller.clone();
        let (id, lease) = self
            .ask(move |agent| {
                follower.inspect(|subscriber| agent.narrow(*subscriber));
                let (id, lease) = agent.acquire(&caller, wish)?;
                follower.map(|subscriber| agent.follow(subscriber, id)).transpose()?;
                Ok((id, lease))
            })
            .await?;
        self.reply(&(grant_path(id), zvariant::Fd::from(lease)))
    }

    async fn properties(&self, object: Object, interface: &str) -> Result<Properties, Failure> {
        match (object, interface) {
            (Object::Governor, NAME | "") => {
                Ok(host_properties(&self.ask(|agent| Ok(agent.host_view())).await?, None))
            }
            (Object::Grant(id), GRANT_INTERFACE | "") => Ok(grant_properties(
                &self.query(move |agent| agent.inspect(id).ok_or(Denial::NoSuchGrant(id))).await?,
            )),
            _ if interface.is_empty() || interface.starts_with(BUS) => Ok(Properties::new()),
            _ => Err(Failure::standard("UnknownInterface", "this object has no such interface")),
        }
    }

    async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Agent) -> Result<T, Denial> + Send + 'static,
    ) -> Result<T, Failure> {
        Ok(self
            .peer
            .agent
            .ask(job)
            .await
            .ok_or_else(|| Failure::standard("Disconnected", "the agent is stopping"))??)
    }

    /// As `ask`, for a question whose cost grows with the builds, and is charged to the caller.
    async fn query<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Agent) -> Result<T, Denial> + Send + 'static,
    ) -> Result<T, Failure> {
        let (quotas, caller) = (self.peer.quotas.clone(), self.caller.clone());
        let metered = move |agent: &mut Agent| {
            // Many can be on their way before the first is charged for.
            if quotas.wait(&caller) > quota::CALL {
                return Ok(None);
            }
            let started = Instant::now();
            let outcome = job(agent);
            quotas.charge(&caller, started.elapsed() * quota::PARTS_OF_TIME);
            outcome.map(Some)
        };
        self.ask(metered).await?.ok_or_else(Failure::too_fast)
    }

    fn arguments<T: DeserializeOwned + Type>(&self) -> Result<T, Failure> {
        let wrong = |_| {
            Failure::standard(
                "InvalidArgs",
                format!(
                    "the arguments must have the signature {}",
                    T::SIGNATURE.to_string_no_parens()
                ),
            )
        };
        self.message.body().deserialize().map_err(wrong)
    }

    fn reply_in_json(&self, value: &impl Serialize) -> Reply {
        self.reply(&(
            serde_json::to_string(value).map_err(|error| Failure::standard("Failed", error))?,
        ))
    }

    fn reply_with_verdict(&self, verdict: Verdict) -> Reply {
        self.reply(&match verdict {
            Verdict::Now => ("now", String::new()),
            Verdict::Later(reason) => ("later", reason),
            Verdict::Never(reason) => ("never", reason),
        })
    }

    fn reply(&self, body: &(impl Serialize + DynamicType)) -> Reply {
        Ok(Message::method_return(&self.message.header())?.build(body)?)
    }
}

fn unknown_method() -> Failure {
    Failure::standard("UnknownMethod", "this object has no such method")
}

struct Options(BTreeMap<String, OwnedValue>);

impl Options {
    fn take<T: TryFrom<Value<'static>> + Type>(
        &mut self,
        name: &str,
    ) -> Result<Option<T>, Failure> {
        let wrong = |_| {
            Failure::standard(
                "InvalidArgs",
                format!("the option `{name}` must have the type {}", T::SIGNATURE),
            )
        };
        self.0.remove(name).map(|value| T::try_from(value.into()).map_err(wrong)).transpose()
    }

    /// A misspelt `pidfd` would otherwise leave a build counted and not confined.
    fn finish(self) -> Result<(), Failure> {
        match self.0.keys().next() {
            Some(name) => Err(Failure::standard(
                "InvalidArgs",
                format!("there is no option `{}`", label(name)),
            )),
            None => Ok(()),
        }
    }
}
