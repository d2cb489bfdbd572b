//! dbus 1.12 does not tell a caller's groups. No guest has it, so a stand-in answers as it does.

use std::collections::HashMap;

use futures_util::StreamExt;
use zbus::message::Type;
use zbus::zvariant::Value;
use zbus::{Guid, Message, MessageStream};

use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::{GOVERNOR, ROOT};
use test_kit::{SHARED_DIRECTORY, cases, sh};

cases![groups_come_from_the_user_database];

fn groups_come_from_the_user_database() {
    agent::offer(USUAL_OFFER);
    let socket = format!("{SHARED_DIRECTORY}/old-bus");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let listener = tokio::net::UnixListener::bind(&socket).unwrap();
        agent::restart_with(&format!("Environment=DBUS_SYSTEM_BUS_ADDRESS=unix:path={socket}"));
        let mut bus = loop {
            if let Some(bus) = accept_owner(&listener).await {
                break bus;
            }
        };
        assert_eq!(acquire_as(&mut bus, "member").await, Type::MethodReturn);
        assert_eq!(acquire_as(&mut bus, "stranger").await, Type::Error);
    });
    agent::restart_with("");
}

/// Serves a connection until it owns a name.
async fn accept_owner(listener: &tokio::net::UnixListener) -> Option<MessageStream> {
    let builder = zbus::connection::Builder::unix_stream(listener.accept().await.unwrap().0);
    let builder = builder.server(Guid::generate()).unwrap().p2p();
    let mut calls = MessageStream::from(builder.build().await.ok()?);
    let connection = zbus::Connection::from(&calls);
    loop {
        let call = calls.next().await?.ok()?;
        let header = call.header();
        match header.member()?.as_str() {
            "Hello" => connection.reply(&header, &":1.1").await.ok()?,
            "RequestName" => return connection.reply(&header, &1u32).await.ok().map(|()| calls),
            _ => connection.reply(&header, &()).await.ok()?,
        }
    }
}

async fn acquire_as(bus: &mut MessageStream, user: &str) -> Type {
    let uid: u32 = sh(&format!("id -u {user}")).parse().unwrap();
    let connection = zbus::Connection::from(&*bus);
    let call = Message::method_call(ROOT, "Acquire").unwrap().interface(GOVERNOR).unwrap();
    let arguments = (vec!["mem:64M"], HashMap::<&str, Value>::new());
    let call = call.sender(format!(":1.{uid}")).unwrap().build(&arguments).unwrap();
    connection.send(&call).await.unwrap();
    loop {
        let message = bus.next().await.unwrap().unwrap();
        let header = message.header();
        match message.message_type() {
            Type::Signal => {}
            Type::MethodCall => {
                let credentials = HashMap::from([("UnixUserID", Value::from(uid))]);
                connection.reply(&header, &credentials).await.unwrap();
            }
            answer => return answer,
        }
    }
}
