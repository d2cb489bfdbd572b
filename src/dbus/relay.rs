//! The agent's socket at the far end of a pipe, such as ssh.
//!
//! The relay authenticates, since the agent knows it by its own user and not by the dispatcher's.
//! What crosses the pipe is then plain D-Bus messages.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::header::{HEADER_BYTES, bytes_after, has_valid_names};

/// zbus would set aside up to 128 MiB if a header asks for it.
const MAX_MESSAGE_BYTES: u64 = 1 << 20;

/// Reading fails once it has had nothing for that long.
struct Impatient(File, Duration);

impl Read for Impatient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let patience = Timespec::try_from(self.1).ok();
        match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], patience.as_ref())? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => self.0.read(buffer),
        }
    }
}

/// Joins standard input and output to the socket, until either closes. It also ends after `silence`
/// with no input, since a relay that a half-open connection has left behind would count against its
/// user's limit.
pub fn relay(socket: &Path, silence: Duration) -> io::Result<()> {
    let mut agent = UnixStream::connect(socket)?;
    let uid = rustix::process::geteuid().as_raw().to_string();
    let uid: String = uid.bytes().map(|digit| format!("{digit:02x}")).collect();
    agent.write_all(format!("\0AUTH EXTERNAL {uid}\r\n").as_bytes())?;
    let mut answer = String::new();
    BufReader::new(&agent).read_line(&mut answer)?;
    if !answer.starts_with("OK ") {
        return Err(io::Error::other("it refused the handshake"));
    }
    agent.write_all(b"BEGIN\r\n")?;
    let mut input = Impatient(io::stdin().as_fd().try_clone_to_owned()?.into(), silence);
    let mut to_agent = agent.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        let _ = pass_on(&mut input, &mut to_agent);
        to_agent.shutdown(Shutdown::Both)
    })?;
    pass_on(&mut agent, &mut File::from(io::stdout().as_fd().try_clone_to_owned()?))
}

/// Hides the types from `io::copy`, whose `splice` keeps a pipe locked while it waits for a socket.
pub fn pass_on(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<()> {
    io::copy(from, to).map(drop)
}

/// Copies what a relay sends until it ends, or stops looking like messages of a sane size.
pub async fn screen(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> Result<()> {
    let mut header = [0u8; HEADER_BYTES];
    while from.read_exact(&mut header).await.is_ok() {
        let rest = bytes_after(header).with_context(|| {
            let text = header.escape_ascii();
            format!("it answers `{text}`, which is not D-Bus; make its login shell print nothing")
        })?;
        ensure!(rest <= MAX_MESSAGE_BYTES, "it sends a message beyond the limit of 1 MiB");
        let mut message = header.to_vec();
        if (&mut from).take(rest).read_to_end(&mut message).await? as u64 != rest {
            break;
        }
        ensure!(has_valid_names(&message), "it sends a message that is not D-Bus");
        to.write_all(&message).await?;
    }
    Ok(())
}
