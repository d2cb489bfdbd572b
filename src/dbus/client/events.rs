//! What happens to a grant that a connection follows.
//!
//! A proxy has a stream for each signal, and loses the order between them. So this reads the
//! connection's messages as they come.

use std::collections::HashMap;
use std::future::ready;

use futures_util::StreamExt;
use governor::{DIRECTORY_VARIABLE, State};
use tokio::sync::mpsc;
use zbus::zvariant::{OwnedObjectPath, OwnedValue};
use zbus::{Message, MessageStream};

#[derive(Debug, PartialEq)]
pub enum GrantEvent {
    Notice(String),
    /// With the grant's gate directory.
    Granted(String),
    Ended,
    /// The reply to a call, which comes after everything that the call changed.
    Replied,
}

pub struct GrantEvents(mpsc::UnboundedReceiver<Message>);

impl GrantEvents {
    /// From now on. They are queued without bound, since zbus stalls a call behind a full queue.
    pub fn of(client: &super::Client) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let pass_on = move |it: zbus::Result<_>| ready(it.is_ok_and(|it| sender.send(it).is_ok()));
        tokio::spawn(MessageStream::from(client.connection()).all(pass_on));
        Self(events)
    }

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
    match header.member().map(|member| member.as_str()) {
        None => header.error_name().is_none().then_some(GrantEvent::Replied),
        Some("Notice") if is_from_grant => body.deserialize().ok().map(GrantEvent::Notice),
        Some("InterfacesRemoved") => {
            let (removed, _): (OwnedObjectPath, Vec<String>) = body.deserialize().ok()?;
            (removed == *grant).then_some(GrantEvent::Ended)
        }
        Some("PropertiesChanged") if is_from_grant => {
            let (_, mut changed, _): (String, HashMap<String, OwnedValue>, Vec<String>) =
                body.deserialize().ok()?;
            let state = String::try_from(changed.remove("State")?).ok()?;
            let mut environment: HashMap<String, String> =
                changed.remove("Environment")?.try_into().ok()?;
            let directory = environment.remove(DIRECTORY_VARIABLE)?;
            (state == State::Granted.name()).then_some(GrantEvent::Granted(directory))
        }
        _ => None,
    }
}
