//! A blocking client of the agent's D-Bus interface, written from its documentation alone.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use futures_util::StreamExt;
use serde::Serialize;
use tokio::runtime::Runtime;
use zbus::zvariant::{self, DynamicType, OwnedObjectPath, OwnedValue, Value};
use zbus::{Connection, MatchRule, Message, MessageStream, connection};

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

    pub fn connect(transport: Transport) -> Bus {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().build().unwrap();
        let builder = match transport {
            Transport::System => connection::Builder::system(),
            Transport::Socket => {
                connection::Builder::address("unix:path=/run/buildgovernor/socket")
                    .map(connection::Builder::p2p)
            }
        };
        let builder = builder.unwrap().method_timeout(PATIENCE);
        Bus { connection: runtime.block_on(builder.build()).unwrap(), runtime }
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

    pub fn acquire(&self, needs: &[&str], options: &[(&str, Value)]) -> zbus::Result<Acquired> {
        println!("Acquire({needs:?}, {options:?})");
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
