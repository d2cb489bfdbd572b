//! Answering one method call.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use governor::text::label;
use governor::{Command, Denial, Governor, GrantView, Id, Issued, Request, Source, State, Verdict};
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
use crate::agent::Handle;
use crate::format::history::{Batch, Page};
use crate::history::{self, MAX_PAGE, answer_of};
use crate::host::{self, Credentials};

const UNRECORDED: &str = "it cannot be recorded; see `buildgovernor doctor`";
const MAX_CALL_BYTES: usize = 64 << 10;
/// This many builds of history count as one more call.
const ROWS_PER_CALL: u32 = 20;
/// A call that makes us start a program counts as this many.
const CALLS_FOR_A_PROGRAM: u32 = 250;

type Reply = Result<Message, Failure>;

pub(super) struct Call<'a> {
    pub message: &'a Message,
    pub peer: &'a Peer,
    pub caller: Credentials,
}

impl Call<'_> {
    pub async fn answer(&self) -> Reply {
        if self.message.body().len() > MAX_CALL_BYTES {
            let limit = "a call has at most 64 KiB of arguments";
            return Err(Failure::standard("LimitsExceeded", limit));
        }
        let header = self.message.header();
        let path = header.path().map_or("", |path| path.as_str());
        let member = header.member().map_or("", |member| member.as_str());
        let interface = header.interface().map(|interface| interface.as_str());
        let is = |wanted: &str| interface.is_none_or(|interface| interface == wanted);
        match (Object::at(path), member) {
            (_, "Ping") if is("org.freedesktop.DBus.Peer") => self.reply(&()),
            (_, "GetMachineId") if is("org.freedesktop.DBus.Peer") => {
                let id = std::fs::read_to_string("/etc/machine-id").map_err(Denial::from)?;
                self.reply(&(id.trim(),))
            }
            // Tools such as busctl take any socket for a bus.
            (_, "Hello") if is(BUS) => self.reply(&(":1.1",)),
            (_, "AddMatch" | "RemoveMatch") if is(BUS) => self.reply(&()),
            (None, _) => Err(Failure::standard("UnknownObject", "there is no such object")),
            (Some(object), "Introspect") if is("org.freedesktop.DBus.Introspectable") => {
                let grants: Vec<Id> = self.look(|governor| governor.grant_ids().collect())?;
                self.reply(&(object.introspect(grants.into_iter()),))
            }
            (Some(object), "Get") if is(PROPERTIES) => {
                let (interface, name): (String, String) = self.arguments()?;
                let value = self.properties(object, &interface).await?.remove(name.as_str());
                let unknown = || Failure::standard("UnknownProperty", "there is no such property");
                self.reply(&(value.ok_or_else(unknown)?,))
            }
            (Some(object), "GetAll") if is(PROPERTIES) => {
                self.reply(&(self.properties(object, &self.arguments::<String>()?).await?,))
            }
            (Some(_), "Set") if is(PROPERTIES) => {
                Err(Failure::standard("PropertyReadOnly", "no property can be set"))
            }
            (Some(Object::Governor), "GetManagedObjects") if is(OBJECT_MANAGER) => {
                let mut grants = self.look(|governor| governor.status(host::clocks()).grants)?;
                self.count_handles(&mut grants).await;
                let objects = grants.iter().map(|it| (grant_path(it.id), grant_interfaces(it)));
                self.reply(&(objects.collect::<HashMap<_, _>>(),))
            }
            (Some(Object::Governor), _) if is(NAME) => self.governor(member).await,
            (Some(Object::Grant(id)), _) if is(GRANT_INTERFACE) => self.grant(id, member).await,
            _ => Err(unknown_method()),
        }
    }

    async fn governor(&self, member: &str) -> Reply {
        match member {
            "Fits" => {
                self.reply_with_verdict(&Request { needs: self.arguments()?, ..Request::default() })
            }
            "FitsDerivation" => {
                let (name, needs): (String, Vec<String>) = self.arguments()?;
                let request = Request { name: Some(name), needs, ..Request::default() };
                self.reply_with_verdict(&Request { is_derivation: true, ..request })
            }
            "Acquire" => self.acquire().await,
            "Reserve" => self.reserve().await,
            "Renew" => {
                let (token, lifetime_ms): (String, u32) = self.arguments()?;
                let (id, lifetime) =
                    (self.agent().ids.next(), Duration::from_millis(lifetime_ms.into()));
                self.reply(&(self.command(Command::Renew(id, token, lifetime)).await?.is_some(),))
            }
            "Follow" => {
                let (id, subscriber) = (self.named_grant()?, self.peer.own_subscription()?);
                self.agent().narrow(subscriber);
                self.agent().check(id).await?;
                self.reply(&self.agent().follow(subscriber, id)?)
            }
            "Status" => {
                let mut status = self.metered(|| self.agent().status())?;
                self.count_handles(&mut status.grants).await;
                status.daemon_uids = self.agent().daemon_uids().await.unwrap_or_default();
                self.reply_in_json(&status)
            }
            "History" => self.history().await,
            "ExportHistory" => self.export_history().await,
            "ImportHistory" => self.import_history().await,
            "Rules" => self.reply(&(self.look(|it| it.host().config.rules_by_name())?,)),
            "NixFeatures" => {
                let caller = self.agent().identify(&self.caller).await;
                self.look(|governor| governor.may_acquire(&caller))??;
                self.peer.quotas.charge(&self.caller, quota::CALL * CALLS_FOR_A_PROGRAM);
                self.reply(&(self.agent().nix_features().await?,))
            }
            "NextTry" => {
                let id = self.named_grant()?;
                self.reply(&(self.agent().look(|governor| governor.next_try(id))?.unwrap_or(0),))
            }
            "Why" => {
                let name = label(&self.arguments::<String>()?);
                let stories = self.look(|governor| governor.stories(&name))?.into_iter();
                let stories = stories.map(|it| (it.id, it.name, it.state.name(), it.lines));
                self.reply(&(Vec::from_iter(stories),))
            }
            "SetOffer" => {
                let (amounts, lifetime) = self.amounts_and_lifetime()?;
                self.steer(Command::SetOffer(amounts, lifetime)).await
            }
            "PauseAll" => self.steer(Command::PauseAll(self.arguments()?)).await,
            "Drain" => self.steer(Command::Drain(None, self.arguments()?)).await,
            "DrainUnit" => {
                let (unit, drained): (String, bool) = self.arguments()?;
                self.steer(Command::Drain(Some(unit), drained)).await
            }
            _ => Err(unknown_method()),
        }
    }

    async fn grant(&self, id: Id, member: &str) -> Reply {
        match member {
            "Resize" => {
                let (amounts, lifetime) = self.amounts_and_lifetime()?;
                self.steer(Command::Resize(id, amounts, lifetime)).await
            }
            "Pause" => self.steer(Command::Pause(id, true)).await,
            "Resume" => self.steer(Command::Pause(id, false)).await,
            "Cancel" => self.steer(Command::Cancel(id)).await,
            _ => Err(unknown_method()),
        }
    }

    fn named_grant(&self) -> Result<Id, Failure> {
        match Object::at(&self.arguments::<OwnedObjectPath>()?) {
            Some(Object::Grant(id)) => Ok(id),
            _ => Err(Failure::invalid("that is not the path of a grant")),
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
        let pidfd = pidfd.map(|pidfd| pidfd.as_fd().try_clone_to_owned()).transpose();
        let request = Request {
            needs,
            hints: options.take("hints")?.unwrap_or_default(),
            name: options.take("name")?,
            group: options.take("group")?,
            reservation: options.take("reservation")?,
            must_not_wait: options.take("wait")? == Some(false),
            must_not_learn: options.take("learn")? == Some(false),
            ..Request::default()
        };
        let follows = options.take("follow")? == Some(true);
        let follower = follows.then(|| self.peer.own_subscription()).transpose()?;
        options.finish()?;
        follower.inspect(|subscriber| self.agent().narrow(*subscriber));
        let pidfd = pidfd.map_err(Denial::from)?;
        let (id, lease) = self.agent().acquire(&self.caller, request, pidfd).await?;
        follower.map(|subscriber| self.agent().follow(subscriber, id)).transpose()?;
        self.reply(&(grant_path(id), zvariant::Fd::from(lease)))
    }

    async fn reserve(&self) -> Reply {
        let (needs, lifetime_ms, options): (Vec<String>, u32, _) = self.arguments()?;
        let mut options = Options(options);
        let request = Request {
            needs,
            lifetime: Duration::from_millis(lifetime_ms.into()),
            name: options.take("name")?,
            key: options.take("key")?,
            is_derivation: options.take("derivation")? == Some(true),
            ..Request::default()
        };
        options.finish()?;
        let (id, secret) = (self.agent().ids.next(), host::random_token().map_err(Denial::from)?);
        let issued = self.command(Command::Reserve(id, request, secret)).await?;
        // It is not granted before it is recorded, and a reservation does not wait.
        let state = self.agent().look(|governor| Some(governor.grant_view(id)?.state));
        match issued {
            Some(Issued::Token(token)) if state != Some(State::Waiting) => self.reply(&(token,)),
            _ => {
                self.command(Command::Cancel(id)).await.and(Err(Denial::Busy(UNRECORDED.into())))?
            }
        }
    }

    async fn history(&self) -> Reply {
        let (before, count): (u64, u32) = self.arguments()?;
        let before = if before == 0 { u64::MAX } else { before };
        let page = self.metered(|| self.agent().ask_history(|it| it.page(before, count)))?;
        self.peer.quotas.charge(&self.caller, quota::CALL * (count.min(MAX_PAGE) / ROWS_PER_CALL));
        self.reply_in_json(&Page::of(answer_of(page).await.map_err(Denial::Failed)?))
    }

    async fn export_history(&self) -> Reply {
        let after: u64 = self.arguments()?;
        let batch = self.metered(|| self.agent().ask_history(|it| it.export(after)))?;
        let history::Batch { entries, next, newest } =
            answer_of(batch).await.map_err(Denial::Failed)?;
        self.peer.quotas.charge(&self.caller, quota::CALL * (entries.len() as u32 / ROWS_PER_CALL));
        self.reply_in_json(&Batch { page: Page::of(entries), next, newest })
    }

    /// Whoever may acquire may import sandboxed builds, since it could teach us the same sizes by
    /// building. The history of commands belongs to their users, so only an operator may import
    /// that.
    async fn import_history(&self) -> Reply {
        let caller = self.agent().identify(&self.caller).await;
        self.look(|governor| governor.may_acquire(&caller))??;
        let mut entries = Page::parse(&self.arguments::<String>()?).map_err(Failure::invalid)?;
        entries.retain(|entry| caller.is_operator || entry.source != Source::Client.name());
        self.peer.quotas.charge(&self.caller, quota::CALL * (entries.len() as u32 / ROWS_PER_CALL));
        let count = self.agent().ask_history(|it| it.import(entries));
        self.reply(&(answer_of(count).await.map_err(Denial::Failed)?,))
    }

    async fn properties(&self, object: Object, interface: &str) -> Result<Properties, Failure> {
        match (object, interface) {
            (Object::Governor, NAME | "") => {
                Ok(host_properties(self.agent().look(Governor::host_view)))
            }
            (Object::Grant(id), GRANT_INTERFACE | "") => {
                let grant = self.look(|governor| governor.inspect(id, host::clocks()))?;
                let mut grants = [grant.ok_or(Denial::NoSuchGrant(id))?];
                self.count_handles(&mut grants).await;
                Ok(grant_properties(&grants[0]))
            }
            _ if interface.is_empty() || interface.starts_with(BUS) => Ok(Properties::new()),
            _ => Err(Failure::standard("UnknownInterface", "this object has no such interface")),
        }
    }

    fn agent(&self) -> &Handle {
        &self.peer.agent
    }

    async fn command(&self, command: Command) -> Result<Option<Issued>, Denial> {
        self.agent().command(&self.caller, command).await
    }

    async fn steer(&self, command: Command) -> Reply {
        self.reply(&self.command(command).await.map(drop)?)
    }

    fn look<T>(&self, question: impl FnOnce(&Governor) -> T) -> Result<T, Failure> {
        self.metered(|| self.agent().look(question))
    }

    /// For a question whose cost grows with the builds, and is charged to the caller.
    fn metered<T>(&self, answer: impl FnOnce() -> T) -> Result<T, Failure> {
        // The rate is checked again, since many calls can begin before the first is charged for.
        if self.peer.quotas.wait(&self.caller) > quota::CALL {
            return Err(Failure::too_fast());
        }
        let (started, answer) = (Instant::now(), answer());
        self.peer.quotas.charge(&self.caller, started.elapsed() * quota::PARTS_OF_TIME);
        Ok(answer)
    }

    /// A build can make the counting slow, so it is charged too.
    async fn count_handles(&self, grants: &mut [GrantView]) {
        let started = Instant::now();
        self.agent().count_handles(grants).await;
        self.peer.quotas.charge(&self.caller, started.elapsed());
    }

    fn arguments<T: DeserializeOwned + Type>(&self) -> Result<T, Failure> {
        let wanted = || T::SIGNATURE.to_string_no_parens();
        let wrong =
            |_| Failure::invalid(format!("the arguments must have the signature {}", wanted()));
        self.message.body().deserialize().map_err(wrong)
    }

    fn reply_in_json(&self, value: &impl Serialize) -> Reply {
        self.reply(&(serde_json::to_string(value).map_err(|it| Denial::Failed(it.to_string()))?,))
    }

    fn reply_with_verdict(&self, request: &Request) -> Reply {
        self.reply(&match self.look(|governor| governor.fits(request))?? {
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
    fn take<T: TryFrom<Value<'static>> + Type>(&mut self, key: &str) -> Result<Option<T>, Denial> {
        let wrong =
            |_| Denial::Invalid(format!("the option `{key}` must have the type {}", T::SIGNATURE));
        self.0.remove(key).map(|value| T::try_from(value.into()).map_err(wrong)).transpose()
    }

    /// A misspelt `pidfd` would otherwise leave a build counted and not confined.
    fn finish(self) -> Result<(), Failure> {
        let unknown =
            |name: &String| Failure::invalid(format!("there is no option `{}`", label(name)));
        self.0.keys().next().map(unknown).map_or(Ok(()), Err)
    }
}
