//! A blocking client of the agent's D-Bus interface, written from its documentation alone.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use futures_util::StreamExt;
use serde::Serialize;
use tokio::runtime::Runtime;
use zbus::zvariant::{self, DynamicType, OwnedObjectPath, OwnedValue, Value};
use zbus::{Connection, MatchRule, Message, MessageStream, connection};

use super::Status;
use super::wait::PATIENCE;

/// Both the bus name and the interface.
pub const GOVERNOR: &str = "org.buildgovernor.Governor1";
pub const ROOT: &str = "/org/buildgovernor/Governor1";
pub const GRANT: &str = "org.buildgovernor.Grant1";
const PROPERTIES: &str = "org.freedesktop.DBus.Properties";

#[derive(Clone, Copy)]
pub enum Transport {
    System,
    Socket,
}

pub struct Bus {
    connection: Connection,
    runtime: Runtime,
}

/// What `Acquire` returns. Dropping it closes the lease.
#[derive(Debug)]
pub struct Acquired {
    pub path: String,
    _lease: OwnedFd,
}

impl Bus {
    /// The other end takes a connection's user from the moment at which it is made.
    pub fn connect_as(user: &str, transport: Transport) -> Bus {
        let user = ::nix::unistd::User::from_name(user).unwrap().unwrap();
        let name = std::ffi::CString::new(user.name).unwrap();
        let groups = ::nix::unistd::getgrouplist(&name, user.gid).unwrap();
        ::nix::unistd::setgroups(&groups).unwrap();
        ::nix::unistd::seteuid(user.uid).unwrap();
        let bus = Bus::connect(transport);
        ::nix::unistd::seteuid(0.into()).unwrap();
        ::nix::unistd::setgroups(&[]).unwrap();
        bus
    }

    #[track_caller]
    pub fn connect(transport: Transport) -> Bus {
        Bus::try_connect(transport).unwrap()
    }

    pub fn try_connect(transport: Transport) -> zbus::Result<Bus> {
        match transport {
            Transport::System => Bus::build(connection::Builder::system()?),
            Transport::Socket => Bus::on_socket("/run/buildgovernor/socket"),
        }
    }

    pub fn on_socket(path: &str) -> zbus::Result<Bus> {
        Bus::build(connection::Builder::address(format!("unix:path={path}").as_str())?.p2p())
    }

    fn build(builder: connection::Builder) -> zbus::Result<Bus> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let connection = runtime.block_on(builder.method_timeout(PATIENCE).build())?;
        Ok(Bus { connection, runtime })
    }

    pub fn status(&self) -> zbus::Result<Status> {
        let reply = self.call(ROOT, GOVERNOR, "Status", &())?;
        Ok(Status::parse(reply.body().deserialize::<&str>()?.as_bytes()))
    }

    pub fn call(
        &self,
        path: &str,
        interface: &str,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> zbus::Result<Message> {
        let bus = &self.connection;
        let call = bus.call_method(Some(GOVERNOR), path, Some(interface), method, arguments);
        self.runtime.block_on(call)
    }

    /// Hangs up without waiting for the answer.
    pub fn acquire_and_leave(self, needs: &[&str]) {
        let call = Message::method_call(ROOT, "Acquire").unwrap().interface(GOVERNOR).unwrap();
        let call = call.build(&(needs, HashMap::<&str, Value>::new())).unwrap();
        self.runtime.block_on(self.connection.send(&call)).unwrap();
    }

    pub fn acquire(&self, needs: &[&str], options: &[(&str, Value)]) -> zbus::Result<Acquired> {
        println!("Acquire({needs:?}, {options:?})");
        self.acquire_quietly(needs, options)
    }

    pub fn acquire_quietly(
        &self,
        needs: &[&str],
        options: &[(&str, Value)],
    ) -> zbus::Result<Acquired> {
        let options: HashMap<_, _> = options.iter().map(|(key, value)| (key, value)).collect();
        let reply = self.call(ROOT, GOVERNOR, "Acquire", &(needs, options))?;
        let (path, lease): (OwnedObjectPath, zvariant::OwnedFd) = reply.body().deserialize()?;
        Ok(Acquired { path: path.to_string(), _lease: lease.into() })
    }

    #[track_caller]
    pub fn state(&self, grant: &Acquired) -> String {
        self.property(&grant.path, "State").try_into().unwrap()
    }

    /// A property of the grant at `path`.
    #[track_caller]
    pub fn property(&self, path: &str, name: &str) -> OwnedValue {
        let reply = self.call(path, PROPERTIES, "Get", &(GRANT, name));
        reply.unwrap().body().deserialize().unwrap()
    }

    /// Subscribes to the root object's change signals.
    pub fn watch(&self) -> Changes<'_> {
        let rule = format!("type='signal',path='{ROOT}',member='PropertiesChanged'");
        let rule = MatchRule::try_from(rule.as_str()).unwrap().into_owned();
        let subscription = MessageStream::for_match_rule(rule, &self.connection, None);
        Changes {
            signals: Some(self.runtime.block_on(subscription).unwrap()),
            runtime: &self.runtime,
        }
    }
}

pub struct Changes<'a> {
    signals: Option<MessageStream>,
    runtime: &'a Runtime,
}

impl Changes<'_> {
    /// Waits for a signal that gives `Remaining` this amount of `feature`.
    #[track_caller]
    pub fn wait_for_remaining(&mut self, feature: &str, amount: u64) {
        type Changed = (String, HashMap<String, OwnedValue>, Vec<String>);
        let signals = self.signals.as_mut().unwrap();
        let search = async {
            loop {
                let signal = signals.next().await.unwrap().unwrap();
                let (_, mut changed, _): Changed = signal.body().deserialize().unwrap();
                if let Some(remaining) = changed.remove("Remaining") {
                    let remaining = HashMap::<String, u64>::try_from(remaining).unwrap();
                    println!("  signal| Remaining = {remaining:?}");
                    if remaining[feature] == amount {
                        break;
                    }
                }
            }
        };
        let found = self.runtime.block_on(async { tokio::time::timeout(PATIENCE, search).await });
        found.expect("a signal announces the amount");
    }
}

impl Drop for Changes<'_> {
    fn drop(&mut self) {
        // Unsubscribing spawns a task, which needs the runtime.
        let _context = self.runtime.enter();
        self.signals = None;
    }
}
