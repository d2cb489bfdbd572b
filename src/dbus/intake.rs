//! Reading from a client of the socket, who may be anyone.
//!
//! Left to itself, zbus takes an endless handshake and any number of descriptors, and sets aside up
//! to 128 MiB on the word of a header.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use async_trait::async_trait;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use zbus::Message;
use zbus::connection::socket::{BoxedSplit, ReadHalf, Split};
use zbus::fdo::ConnectionCredentials;

use super::header::{HEADER_BYTES, bytes_after, has_valid_names};

const MAX_HANDSHAKE_BYTES: usize = 4 << 10;
const MAX_MESSAGE_BYTES: u64 = 128 << 10;
const MAX_DESCRIPTORS: usize = 4;

/// What becomes of the descriptors that a client sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Descriptors {
    Taken,
    /// By /dev/null. Even closing a file can hang, if its sender serves its file system.
    Replaced,
}

#[derive(Debug)]
struct Intake {
    uid: u32,
    handshake_bytes: usize,
    messages: Messages,
}

#[derive(Debug)]
struct Messages {
    stream: OwnedReadHalf,
    descriptors: Descriptors,
    /// Those of the present message that zbus has not been given, and how many it has had in all.
    received: Vec<OwnedFd>,
    count: usize,
}

pub(super) fn limit(stream: UnixStream, uid: u32, descriptors: Descriptors) -> BoxedSplit {
    let (stream, writer) = stream.into_split();
    let messages = Messages { stream, descriptors, received: Vec::new(), count: 0 };
    Split::new(Box::new(Intake { uid, handshake_bytes: 0, messages }), Box::new(writer))
}

fn past_a_limit() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

#[async_trait]
impl ReadHalf for Intake {
    /// For the handshake. It stops at a line's end, so that no part of a message is read here.
    async fn recvmsg(&mut self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        let stream: &UnixStream = self.messages.stream.as_ref();
        let read_line = || -> io::Result<usize> {
            let (seen, _) = rustix::net::recv(stream, &mut *buffer, RecvFlags::PEEK)?;
            let end = memchr::memchr(b'\n', &buffer[..seen]).map_or(seen, |newline| newline + 1);
            Ok(rustix::io::read(stream, &mut buffer[..end])?)
        };
        let length = stream.async_io(Interest::READABLE, read_line).await?;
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
        self.messages.count = 0;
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
}

impl Messages {
    async fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let room = if self.descriptors == Descriptors::Taken { space.len() } else { 0 };
        let stream: &UnixStream = self.stream.as_ref();
        let receive = || -> io::Result<(usize, Vec<OwnedFd>)> {
            let mut control = RecvAncillaryBuffer::new(&mut space[..room]);
            let mut parts = [IoSliceMut::new(buffer)];
            let outcome =
                rustix::net::recvmsg(stream, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            let mut files: Vec<OwnedFd> = Vec::new();
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(sent) = message {
                    files.extend(sent);
                }
            }
            if outcome.flags.contains(ReturnFlags::CTRUNC) {
                files.push(File::open("/dev/null")?.into());
            }
            Ok((outcome.bytes, files))
        };
        let (length, files) = stream.async_io(Interest::READABLE, receive).await?;
        self.count += files.len();
        self.received.extend(files);
        match length {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if self.count > MAX_DESCRIPTORS => Err(past_a_limit()),
            _ => Ok(length),
        }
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
        crate::fuzz::bytes(&[call.unwrap().data()], |bytes| {
            runtime.block_on(async {
                let (mut client, server) = UnixStream::pair().unwrap();
                client.write_all(bytes).await.unwrap();
                drop(client);
                let mut reader = limit(server, 0, Descriptors::Taken).take().0;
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
