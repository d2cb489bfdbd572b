//! Limits on what zbus reads, since anyone can write to our socket, or to us through the bus.
//!
//! Left to itself, zbus takes an endless handshake and any number of descriptors, and sets aside up
//! to 128 MiB if a header asks for it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use async_trait::async_trait;
use rustix::net::Shutdown;
use tokio::io::Interest;
use zbus::Message;
use zbus::connection::socket::{BoxedSplit, ReadHalf, Split, WriteHalf};
use zbus::fdo::ConnectionCredentials;

use super::header::{HEADER_BYTES, bytes_after, has_valid_names};
use crate::host::{ClientStream, Descriptors, sockets};

const MAX_HANDSHAKE_BYTES: usize = 4 << 10;
const MAX_MESSAGE_BYTES: u64 = 128 << 10;
const MAX_DESCRIPTORS: usize = 4;

#[derive(Debug)]
struct Intake {
    uid: u32,
    handshake_bytes: usize,
    messages: Messages,
}

#[derive(Debug)]
struct Messages {
    stream: Arc<ClientStream>,
    descriptors: Descriptors,
    /// The descriptors of the present message that zbus has not been given yet, and how many more
    /// the message may have.
    received: Vec<OwnedFd>,
    room: usize,
}

#[derive(Debug)]
struct Replies(Arc<ClientStream>);

pub(super) fn of_client(stream: ClientStream, uid: u32, descriptors: Descriptors) -> BoxedSplit {
    let (messages, replies) = split(stream, descriptors);
    Split::new(Box::new(Intake { uid, handshake_bytes: 0, messages }), Box::new(replies))
}

/// The bus has its own limits, and has checked each header.
pub(super) fn of_bus(stream: ClientStream) -> BoxedSplit {
    let (messages, replies) = split(stream, Descriptors::Pidfds);
    Split::new(Box::new(messages), Box::new(replies))
}

fn split(stream: ClientStream, descriptors: Descriptors) -> (Messages, Replies) {
    let stream = Arc::new(stream);
    let replies = Replies(stream.clone());
    (Messages { stream, descriptors, received: Vec::new(), room: usize::MAX }, replies)
}

fn past_a_limit() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

#[async_trait]
impl ReadHalf for Intake {
    /// For the handshake. It stops at a line's end, so that no part of a message is read here.
    async fn recvmsg(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        let stream: &ClientStream = &self.messages.stream;
        let (seen, _) = stream.peek(buffer).await?;
        let end = memchr::memchr(b'\n', &buffer[..seen]).map_or(seen, |newline| newline + 1);
        let (length, _) = stream.receive(&mut buffer[..end], Descriptors::None).await?;
        self.handshake_bytes += length;
        match length {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if self.handshake_bytes > MAX_HANDSHAKE_BYTES => Err(past_a_limit()),
            _ => Ok((length, Vec::new())),
        }
    }

    async fn receive_message(
        &mut self,
        sequence: u64,
        _: &mut Vec<u8>,
        _: &mut Vec<OwnedFd>,
    ) -> zbus::Result<Message> {
        let (mut header, mut length) = ([0u8; HEADER_BYTES], 0usize);
        self.messages.room = MAX_DESCRIPTORS;
        while length < HEADER_BYTES {
            length += self.messages.read(&mut header[length..]).await?;
        }
        bytes_after(header).filter(|bytes| *bytes <= MAX_MESSAGE_BYTES).ok_or_else(past_a_limit)?;
        let message =
            self.messages.receive_message(sequence, &mut header.to_vec(), &mut Vec::new()).await?;
        if has_valid_names(message.data()) { Ok(message) } else { Err(zbus::Error::InvalidField) }
    }

    fn can_pass_unix_fd(&self) -> bool {
        true
    }

    async fn peer_credentials(&mut self) -> io::Result<ConnectionCredentials> {
        Ok(ConnectionCredentials::default().set_unix_user_id(self.uid))
    }
}

#[async_trait]
impl ReadHalf for Messages {
    async fn recvmsg(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        Ok((self.read(buffer).await?, std::mem::take(&mut self.received)))
    }

    fn can_pass_unix_fd(&self) -> bool {
        true
    }
}

impl Messages {
    async fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (length, files) = self.stream.receive(buffer, self.descriptors).await?;
        self.room = self.room.checked_sub(files.len()).ok_or_else(past_a_limit)?;
        self.received.extend(files);
        if length == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(length) }
    }
}

#[async_trait]
impl WriteHalf for Replies {
    async fn sendmsg(&mut self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<usize> {
        let socket = self.0.socket();
        socket.async_io(Interest::WRITABLE, || sockets::send(socket, bytes, files)).await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(rustix::net::shutdown(self.0.socket(), Shutdown::Write)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_messages() {
        use tokio::io::AsyncWriteExt;
        let call = Message::method_call("/a", "Fits")
            .unwrap()
            .interface("a.b")
            .unwrap()
            .build(&(vec!["mem:1"],));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        governor::fuzz::bytes(&[call.unwrap().data()], |bytes| {
            runtime.block_on(async {
                let (mut client, server) = tokio::net::UnixStream::pair().unwrap();
                client.write_all(bytes).await.unwrap();
                drop(client);
                let mut reader =
                    of_client(ClientStream::new(server), 0, Descriptors::Pidfds).take().0;
                let Ok(message) = reader.receive_message(1, &mut Vec::new(), &mut Vec::new()).await
                else {
                    return false;
                };
                let _ = crate::dbus::failure::Failure::too_fast().reply_to(&message);
                message.body().deserialize::<Vec<String>>().is_ok()
            })
        });
    }
}
