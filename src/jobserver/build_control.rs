//! The build-control protocol. A client sends its token and a line ending; we then send the job
//! count and CRLF, at once and on each change. Anything else from us would make clients spin.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::host::{ClientStream, sockets::next_client};

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_LINE_BYTES: usize = 128;
const MAX_FOLLOWERS: usize = 256;
/// Past this, the stranger that has been silent longest makes room for the newest.
const MAX_STRANGERS: usize = 256;

pub enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The connections of one build. Recursive makes share its token, and so divide its count.
#[derive(Debug, Default)]
pub struct Followers(Vec<watch::Sender<u64>>);

impl Followers {
    /// It hears its count at the next `divide`.
    pub fn add(&mut self) -> Option<watch::Receiver<u64>> {
        let (sender, count) = watch::channel(0);
        (self.count() < MAX_FOLLOWERS).then(|| self.0.push(sender)).map(|()| count)
    }

    pub fn count(&mut self) -> usize {
        self.0.retain(|follower| !follower.is_closed());
        self.0.len()
    }

    /// Nobody gets 0, which wedges ninja.
    pub fn divide(&mut self, slots: u64) {
        let followers = self.count() as u64;
        for (index, follower) in (0u64..).zip(&self.0) {
            let share = (slots / followers + u64::from(index < slots % followers)).max(1);
            follower.send_if_modified(|count| std::mem::replace(count, share) != share);
        }
    }
}

/// `join` gives the counts for a token, and `left` is called when a client that joined has gone.
pub async fn serve_build_control<Join, Joined, Left>(listener: Listener, join: Join, left: Left)
where
    Join: Fn(String) -> Joined + Clone + Send + 'static,
    Joined: Future<Output = Option<watch::Receiver<u64>>> + Send,
    Left: Fn() + Clone + Send + 'static,
{
    let mut strangers: VecDeque<JoinHandle<Option<()>>> = VecDeque::new();
    loop {
        let mut stream: Box<dyn Stream> = match &listener {
            Listener::Unix(unix) => {
                Box::new(ClientStream::new(next_client("build control", || unix.accept()).await))
            }
            Listener::Tcp(tcp) => Box::new(next_client("build control", || tcp.accept()).await),
        };
        strangers.retain(|stranger| !stranger.is_finished());
        let too_many = strangers.len().saturating_sub(MAX_STRANGERS);
        strangers.drain(..too_many).for_each(|oldest| oldest.abort());
        let (join, left) = (join.clone(), left.clone());
        strangers.push_back(tokio::spawn(async move {
            let token = timeout(PATIENCE, read_token(&mut stream)).await.ok()??;
            let counts = join(token).await?;
            tokio::spawn(async move {
                push_counts(stream, counts).await;
                left();
            });
            Some(())
        }));
    }
}

async fn read_token(stream: &mut Box<dyn Stream>) -> Option<String> {
    let mut line = [0u8; MAX_LINE_BYTES];
    let mut length: usize = 0;
    loop {
        length += stream.read(&mut line[length..]).await.ok().filter(|read| *read > 0)?;
        if let Some(end) = line[..length].iter().position(|byte| b"\r\n".contains(byte)) {
            return String::from_utf8(line[..end].to_vec()).ok();
        }
    }
}

/// Until the client closes, stops reading or chatters, or its build ends.
async fn push_counts(mut stream: Box<dyn Stream>, mut counts: watch::Receiver<u64>) -> Option<()> {
    let mut chatter = [0u8; MAX_LINE_BYTES];
    let mut heard: usize = 0;
    loop {
        tokio::select! {
            changed = counts.changed() => {
                changed.ok()?;
                let line = format!("{}\r\n", *counts.borrow_and_update());
                timeout(PATIENCE, stream.write_all(line.as_bytes())).await.ok()?.ok()?;
            }
            read = stream.read(&mut chatter[heard..]) => heard += read.ok().filter(|read| *read > 0)?,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_token() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        governor::fuzz::bytes(&[b"8d2f6c1be0a94477\r\n"], |line| {
            let mut stream: Box<dyn Stream> = Box::new(std::io::Cursor::new(line.to_vec()));
            let token = runtime.block_on(read_token(&mut stream));
            assert!(
                token.iter().all(|it| it.len() < MAX_LINE_BYTES && line.starts_with(it.as_bytes()))
            );
            token.is_some()
        });
    }
}
