//! Serving one connection: calls in, and replies and signals out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use zbus::fdo::DBusProxy;
use zbus::message::{Flags, Type};
use zbus::names::UniqueName;
use zbus::{Connection, Message, MessageStream};

use super::failure::Failure;
use super::methods::Call;
use super::objects::signal_for;
use super::{Quotas, quota};
use crate::agent::{Handle, Signal, SubscriberId};
use crate::host::{Credentials, groups_of, lock};

/// Past this many calls in progress, a socket is not read, and calls from the bus are refused.
const MAX_SOCKET_CALLS: usize = 16;
const MAX_BUS_CALLS: usize = 4096;
/// How long a call that came too fast still counts as in progress, since refusing has a cost too.
const PENALTY: Duration = Duration::from_secs(1);
const SHORT_BACKLOG: usize = 16;
const SENDERS_REMEMBERED: usize = 1024;

pub(super) struct Peer {
    pub agent: Handle,
    pub quotas: Quotas,
    connection: Connection,
    subscriber: SubscriberId,
    /// Absent on the bus, where each call has its own.
    caller: Option<Credentials>,
    /// By unique name, which a bus never gives out twice.
    senders: Mutex<HashMap<UniqueName<'static>, Credentials>>,
}

impl Peer {
    async fn caller(&self, call: &Message) -> Result<Credentials, Failure> {
        if let Some(caller) = &self.caller {
            return Ok(caller.clone());
        }
        let unknown = || Failure::standard("AccessDenied", "the bus does not say who you are");
        let sender = call.header().sender().ok_or_else(unknown)?.to_owned();
        if let Some(known) = lock(&self.senders).get(&sender) {
            return Ok(known.clone());
        }
        let (bus, name) = (DBusProxy::new(&self.connection).await?, sender.clone().into());
        let credentials = bus.get_connection_credentials(name).await.map_err(zbus::Error::from)?;
        let uid = credentials.unix_user_id().ok_or_else(unknown)?;
        let groups: Vec<u32> = match credentials.into_unix_group_ids() {
            Some(groups) => groups,
            // dbus 1.12 does not report groups. Its own policies go by the user database too.
            None => spawn_blocking(move || groups_of(uid)).await.map_err(|_| unknown())?,
        };
        let caller = Credentials { uid, groups };
        let mut senders = lock(&self.senders);
        if senders.len() >= SENDERS_REMEMBERED {
            senders.clear();
        }
        senders.insert(sender, caller.clone());
        Ok(caller)
    }

    async fn answer(&self, message: &Message) -> Result<Message, Failure> {
        let caller = self.caller(message).await?;
        let wait = self.quotas.wait(&caller);
        // After a restart, all of a user's commands come back at once to follow their requests.
        let is_delayed =
            self.caller.is_some() && message.header().member().is_some_and(|it| it == "Follow");
        if !wait.is_zero() && !is_delayed {
            return Err(Failure::too_fast());
        }
        self.quotas.charge(&caller, quota::CALL);
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        Call { message, peer: self, caller }.answer().await
    }

    /// The subscription of this connection, for `Follow`. On the bus one subscription serves every
    /// caller, so none of them may narrow it.
    pub fn own_subscription(&self) -> Result<SubscriberId, Failure> {
        let advice = "following is for the socket; on the bus, add a match rule";
        let on_bus = || Failure::standard("NotSupported", advice);
        self.caller.as_ref().map(|_| self.subscriber).ok_or_else(on_bus)
    }
}

/// Returns when the connection is lost, or falls too far behind.
pub(super) async fn serve(
    calls: MessageStream,
    caller: Option<Credentials>,
    agent: Handle,
    quotas: Quotas,
) {
    let (subscriber, changes) = agent.subscribe();
    let peer = Arc::new(Peer {
        agent,
        quotas,
        connection: Connection::from(&calls),
        subscriber,
        caller,
        senders: Mutex::default(),
    });
    let (replies, queued) = mpsc::channel::<Message>(MAX_SOCKET_CALLS);
    tokio::select! {
        () = read(calls, &peer, replies) => {}
        _ = write(&peer, changes, queued) => {}
    }
    peer.agent.unsubscribe(subscriber);
}

/// Reads calls, and answers each in a task. On the bus it never waits for those tasks, since one
/// may itself be waiting for a reply that has yet to be read.
async fn read(mut messages: MessageStream, peer: &Arc<Peer>, replies: mpsc::Sender<Message>) {
    let is_socket = peer.caller.is_some();
    let mut in_progress: JoinSet<()> = JoinSet::new();
    while let Some(Ok(message)) = messages.next().await {
        while in_progress.try_join_next().is_some() {}
        if message.message_type() != Type::MethodCall {
            continue;
        }
        if is_socket && in_progress.len() >= MAX_SOCKET_CALLS {
            in_progress.join_next().await;
        } else if in_progress.len() >= MAX_BUS_CALLS {
            let _ = Failure::standard("LimitsExceeded", "too many calls are in progress")
                .reply_to(&message)
                .map(|reply| replies.try_send(reply));
            continue;
        }
        let (peer, replies) = (peer.clone(), replies.clone());
        in_progress.spawn(async move {
            let outcome = peer.answer(&message).await;
            let was_too_fast = outcome.as_ref().is_err_and(Failure::is_too_fast);
            let wants_reply = !message.primary_header().flags().contains(Flags::NoReplyExpected);
            if let (Ok(reply), true) =
                (outcome.or_else(|failure| failure.reply_to(&message)), wants_reply)
            {
                let _ = replies.send(reply).await;
            }
            if is_socket && was_too_fast {
                tokio::time::sleep(PENALTY).await;
            }
        });
    }
}

/// Signals go first, so that whoever has a reply has also heard what the call changed.
async fn write(
    peer: &Peer,
    mut changes: mpsc::Receiver<Arc<Signal>>,
    mut replies: mpsc::Receiver<Message>,
) -> zbus::Result<()> {
    loop {
        let message = tokio::select! {
            biased;
            change = changes.recv() => {
                // The socket's clients go first: a command may be waiting there to start or to end.
                if peer.caller.is_none() && changes.len() < SHORT_BACKLOG {
                    tokio::task::yield_now().await;
                }
                change.map(|change| signal_for(&change)).transpose()?
            }
            reply = replies.recv() => reply,
        };
        let Some(message) = message else { return Ok(()) };
        peer.connection.send(&message).await?;
    }
}
