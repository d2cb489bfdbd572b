//! Serving one connection: calls in, and replies and signals out.

use std::sync::Arc;

use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use zbus::fdo::ConnectionCredentials;
use zbus::message::{Flags, Type};
use zbus::{Connection, Message, MessageStream};

use super::BUS;
use super::methods::{Call, Failure};
use super::objects::signal_for;
use crate::agent::{Caller, Change, Handle, SubscriberId};

const MAX_CALLS_IN_PROGRESS: usize = 1024;

pub(super) struct Peer {
    pub agent: Handle,
    connection: Connection,
    subscriber: SubscriberId,
    /// Absent on the bus, where each call has its own.
    caller: Option<Caller>,
}

impl Peer {
    pub async fn caller(&self, call: &Message) -> Result<Caller, Failure> {
        if let Some(caller) = &self.caller {
            return Ok(caller.clone());
        }
        let unknown = || Failure::standard("AccessDenied", "the bus does not say who you are");
        let sender = call.header().sender().ok_or_else(unknown)?.to_string();
        let reply = self
            .connection
            .call_method(
                Some(BUS),
                "/org/freedesktop/DBus",
                Some(BUS),
                "GetConnectionCredentials",
                &(sender,),
            )
            .await?;
        let credentials: ConnectionCredentials = reply.body().deserialize()?;
        Ok(Caller {
            uid: credentials.unix_user_id().ok_or_else(unknown)?,
            groups: credentials.unix_group_ids().cloned().unwrap_or_default(),
        })
    }

    /// The bus's subscription is everybody's, so no caller may narrow it.
    pub fn own_subscription(&self) -> Result<SubscriberId, Failure> {
        let on_bus = || {
            Failure::standard(
                "NotSupported",
                "following is for the socket; on the bus, add a match rule",
            )
        };
        self.caller.as_ref().map(|_| self.subscriber).ok_or_else(on_bus)
    }
}

/// Returns when the connection is lost, or falls too far behind.
pub(super) async fn serve(calls: MessageStream, caller: Option<Caller>, agent: Handle) {
    let Some((subscriber, changes)) = agent.ask(|agent| agent.subscribe()).await else { return };
    let peer = Arc::new(Peer { agent, connection: Connection::from(&calls), subscriber, caller });
    let (replies, queued) = mpsc::channel::<Message>(MAX_CALLS_IN_PROGRESS);
    tokio::select! {
        () = read(calls, &peer, replies) => {}
        _ = write(&peer.connection, changes, queued) => {}
    }
    peer.agent.post(move |agent| agent.unsubscribe(subscriber));
}

/// Never waits for a call, since one may itself be waiting for a message from the bus.
async fn read(mut messages: MessageStream, peer: &Arc<Peer>, replies: mpsc::Sender<Message>) {
    let mut in_progress: JoinSet<()> = JoinSet::new();
    while let Some(Ok(message)) = messages.next().await {
        while in_progress.try_join_next().is_some() {}
        if message.message_type() != Type::MethodCall {
            continue;
        }
        if in_progress.len() >= MAX_CALLS_IN_PROGRESS {
            let _ = Failure::standard("LimitsExceeded", "too many calls are in progress")
                .reply_to(&message)
                .map(|reply| replies.try_send(reply));
            continue;
        }
        let (peer, replies) = (peer.clone(), replies.clone());
        in_progress.spawn(async move {
            let reply = Call { message: &message, peer: &peer }
                .answer()
                .await
                .or_else(|failure| failure.reply_to(&message));
            if let Some(reply) = reply
                .ok()
                .filter(|_| !message.primary_header().flags().contains(Flags::NoReplyExpected))
            {
                let _ = replies.send(reply).await;
            }
        });
    }
}

/// Signals go first, so that whoever has a reply has also heard what the call changed.
async fn write(
    connection: &Connection,
    mut changes: mpsc::Receiver<Arc<Change>>,
    mut replies: mpsc::Receiver<Message>,
) -> zbus::Result<()> {
    loop {
        let message = tokio::select! {
            biased;
            change = changes.recv() => change.map(|change| signal_for(&change)).transpose()?,
            reply = replies.recv() => reply,
        };
        let Some(message) = message else { return Ok(()) };
        connection.send(&message).await?;
    }
}
