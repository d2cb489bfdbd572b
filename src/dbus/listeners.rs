//! The two ways in: a socket, and the system bus while there is one.

use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};
use zbus::address::transport::{Transport, UnixSocket};
use zbus::connection::Builder;
use zbus::fdo::RequestNameFlags;
use zbus::{Address, Guid, MessageStream};

use super::{NAME, Quotas, connection, intake, quota};
use crate::agent::Handle;
use crate::host::{ClientStream, Credentials, Descriptors, PathWatch, sockets};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(20);
/// How many connections one user may have, besides one for each request that it may make.
const MAX_CONNECTIONS: usize = 64;
const QUEUED_MESSAGES: usize = 4;
const BUS_SOCKET: &str = "/run/dbus/system_bus_socket";
const FIRST_BUS_RETRY: Duration = Duration::from_millis(250);
const LAST_BUS_RETRY: Duration = Duration::from_secs(300);

/// The socket stays when the agent stops, which is how `run` knows to wait for the next.
pub fn serve_socket(path: &Path, agent: Handle, quotas: Quotas) -> io::Result<()> {
    let listener = sockets::listen(path, 0o666)?;
    tokio::spawn(async move {
        loop {
            let stream =
                ClientStream::new(sockets::next_client("D-Bus", || listener.accept()).await);
            tokio::spawn(serve_peer(stream, agent.clone(), quotas.clone()));
        }
    });
    Ok(())
}

async fn serve_peer(stream: ClientStream, agent: Handle, quotas: Quotas) -> Option<()> {
    let credentials = stream.socket().peer_cred().ok()?;
    let mut caller =
        Credentials { uid: credentials.uid(), groups: supplementary_groups(stream.socket()).ok()? };
    caller.groups.push(credentials.gid());
    // The rate is checked before the caller is identified, which can cost a look-up in a directory
    // service.
    let wait = quotas.wait(&caller);
    if !wait.is_zero() && quotas.has_no_seat(&caller) {
        return None;
    }
    quotas.charge(&caller, quota::CALL);
    let requests = if caller.is_operator() {
        usize::MAX
    } else {
        let identified = agent.identify(&caller).await;
        agent.look(|governor| governor.requests_allowed(&identified))
    };
    let _seat = quotas.seat(&caller, requests.saturating_add(MAX_CONNECTIONS))?;
    if !wait.is_zero() {
        sleep(wait).await;
    }
    let descriptors = if requests > 0 { Descriptors::Pidfds } else { Descriptors::None };
    let builder = Builder::socket(intake::of_client(stream, caller.uid, descriptors));
    let handshake =
        builder.server(Guid::generate()).ok()?.p2p().max_queued(QUEUED_MESSAGES).build();
    match timeout(HANDSHAKE_PATIENCE, handshake).await {
        Ok(Ok(connection)) => {
            connection::serve(connection.into(), Some(caller), agent, quotas).await
        }
        _ => debug!("a client did not finish its handshake"),
    }
    Some(())
}

/// The groups that the peer had when it connected.
#[allow(unsafe_code)]
fn supplementary_groups(stream: &UnixStream) -> io::Result<Vec<u32>> {
    let mut groups: Vec<libc::gid_t> = Vec::new();
    loop {
        let mut bytes = size_of_val(groups.as_slice()) as libc::socklen_t;
        // SAFETY: the kernel writes at most `bytes` bytes to `groups`, and the size needed to `bytes`.
        let result = unsafe {
            libc::getsockopt(
                stream.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &raw mut bytes,
            )
        };
        let error = io::Error::last_os_error();
        groups.resize(bytes as usize / size_of::<libc::gid_t>(), libc::gid_t::MAX);
        match result {
            0 => return Ok(groups),
            _ if error.raw_os_error() == Some(libc::ERANGE) => {}
            _ => return Err(error),
        }
    }
}

/// Returns after the first attempt, and goes on trying whenever there is no connection.
pub async fn serve_bus(agent: Handle, quotas: Quotas) {
    let mut joined = join_bus().await;
    if let Err(error) = &joined {
        warn!("not on the system bus yet, so only the socket works: {error}");
    }
    tokio::spawn(async move {
        let mut socket = PathWatch::new(vec![BUS_SOCKET.into()]).ok();
        let mut pause = FIRST_BUS_RETRY;
        loop {
            if let Ok(calls) = joined {
                connection::serve(calls, None, agent.clone(), quotas.clone()).await;
                warn!("lost the system bus; reconnecting");
                pause = FIRST_BUS_RETRY;
            }
            tokio::select! {
                () = sleep(pause) => pause = LAST_BUS_RETRY.min(pause * 2),
                Some(Ok(())) = async { Some(socket.as_mut()?.changed().await) } => pause = FIRST_BUS_RETRY,
            }
            joined = join_bus().await;
        }
    });
}

async fn join_bus() -> zbus::Result<MessageStream> {
    let join = async {
        let stream = ClientStream::new(UnixStream::connect(bus_socket()?).await?);
        let connection = Builder::socket(intake::of_bus(stream)).build().await?;
        let calls = MessageStream::from(&connection);
        connection.request_name_with_flags(NAME, RequestNameFlags::DoNotQueue.into()).await?;
        Ok(calls)
    };
    timeout(HANDSHAKE_PATIENCE, join)
        .await
        .unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()))
}

fn bus_socket() -> zbus::Result<PathBuf> {
    if let Transport::Unix(unix) = Address::system()?.transport() {
        if let UnixSocket::File(path) = unix.path() {
            return Ok(path.clone());
        }
    }
    Err(zbus::Error::Address("the system bus must have a `unix:path=` address".to_owned()))
}
