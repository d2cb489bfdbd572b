//! Listening for clients and for the kernel, and sending descriptors.

use std::fs;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, SendFlags, SocketFlags, SocketType};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};
use tokio::net::UnixListener;
use tracing::warn;

use super::AtPath;

/// Replaces an earlier socket with no moment in which there is none.
pub fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    let draft = path.with_extension("new");
    let _ = fs::remove_file(&draft);
    let listener = UnixListener::bind(&draft).at(&draft)?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(mode)).at(&draft)?;
    fs::rename(&draft, path).at(path).map(|()| listener)
}

/// An error is waited out, since builds may have used up our descriptors only for a while.
pub async fn next_client<Stream, Address, F>(of: &str, accept: impl Fn() -> F) -> Stream
where
    F: Future<Output = io::Result<(Stream, Address)>>,
{
    loop {
        match accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => warn!("cannot accept a client of {of}: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// It never waits, and takes up to four `files`.
pub fn send(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags)?)
}

/// A netlink socket in the protocol's first group, where the kernel sends its events. None
/// arrives before `prepare` has returned.
pub fn kernel_events(
    protocol: Protocol,
    prepare: fn(&OwnedFd) -> io::Result<()>,
) -> io::Result<OwnedFd> {
    let (kind, flags) = (SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, kind, flags, Some(protocol))?;
    prepare(&socket)?;
    Ok(rustix::net::bind(&socket, &SocketAddrNetlink::new(0, 1)).map(|()| socket)?)
}
