//! A Unix socket whose other end may be anyone, and may send descriptors.
//!
//! Closing a descriptor can block for as long as its sender likes: a file waits for its FUSE server,
//! and a TCP socket lingers. Even one that is never received is let go of by whoever reads past it,
//! or closes the socket. So the agent's own thread touches none but pidfds.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::task::{Context, Poll, ready};
use std::thread;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, Shutdown};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;

/// The most descriptors that one read takes. Any more are dropped.
const MAX_DESCRIPTORS: usize = 8;
/// The limit for each of the two counts below. They are kept apart, so that a stranger cannot keep
/// pidfds from being taken.
const MAX_BLOCKED_THREADS: usize = 64;
static CLOSING_THREADS: AtomicUsize = AtomicUsize::new(0);
static SKIPPING_THREADS: AtomicUsize = AtomicUsize::new(0);

/// Which of a client's descriptors are taken. /dev/null stands in for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptors {
    Pidfds,
    None,
}

#[derive(Debug)]
pub struct ClientStream {
    stream: UnixStream,
    /// It is dropped after `stream`, so that its thread closes the socket last.
    last_keeper: Option<Keeper>,
}

/// Keeps a thread that has a descriptor table of its own. The thread ends when this is dropped.
type Keeper = mpsc::Sender<()>;

/// What one `recvmsg` gave.
#[derive(Default)]
struct Received {
    length: usize,
    files: Vec<OwnedFd>,
    had_more_files: bool,
}

impl ClientStream {
    pub fn new(stream: UnixStream) -> Self {
        // An urgent byte would otherwise be skipped, along with its descriptors.
        let _ = rustix::net::sockopt::set_socket_oobinline(&stream, true);
        Self { stream, last_keeper: None }
    }

    /// For writing, and for asking who is there.
    pub fn socket(&self) -> &UnixStream {
        &self.stream
    }

    /// Returns how many bytes there are, and whether descriptors come with them.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<(usize, bool)> {
        self.stream.async_io(Interest::READABLE, || self.try_peek(buffer)).await
    }

    pub async fn receive(
        &self,
        buffer: &mut [u8],
        taken: Descriptors,
    ) -> io::Result<(usize, Vec<OwnedFd>)> {
        let (length, has_files) = self.peek(buffer).await?;
        let may_look = has_files
            && taken == Descriptors::Pidfds
            && CLOSING_THREADS.load(Ordering::Relaxed) < MAX_BLOCKED_THREADS;
        let looked = may_look.then(|| self.look_at_files(length)).transpose()?;
        let (count, are_pidfds) = looked.as_ref().map_or((1, false), |(found, _)| *found);
        if !has_files || are_pidfds {
            let (socket, bytes) = (self.stream.as_fd(), &mut buffer[..length]);
            let received = receive(socket, bytes, has_files, RecvFlags::empty())?;
            return Ok((received.length, received.files));
        }
        self.skip(length).await?;
        let stand_ins = (0..count).map(|_| File::open("/dev/null").map(OwnedFd::from));
        Ok((length, stand_ins.collect::<io::Result<Vec<OwnedFd>>>()?))
    }

    fn try_peek(&self, buffer: &mut [u8]) -> io::Result<(usize, bool)> {
        let seen = receive(self.stream.as_fd(), buffer, false, RecvFlags::PEEK)?;
        Ok((seen.length, seen.had_more_files))
    }

    /// How many come with the next `length` bytes, and whether all are pidfds.
    fn look_at_files(&self, length: usize) -> io::Result<((usize, bool), Keeper)> {
        keep_on_own_thread(self.stream.as_fd(), move |socket| {
            let seen = receive(socket, &mut vec![0; length], true, RecvFlags::PEEK)?;
            let are_pidfds = !seen.had_more_files && seen.files.iter().all(is_pidfd);
            Ok(((seen.files.len(), are_pidfds), seen.files))
        })
    }

    /// Discards the bytes on another thread, so that only this connection waits if their descriptors
    /// block on closing.
    async fn skip(&self, length: usize) -> io::Result<()> {
        if SKIPPING_THREADS.load(Ordering::Relaxed) >= MAX_BLOCKED_THREADS {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let socket: OwnedFd = self.stream.as_fd().try_clone_to_owned()?;
        let (report, skipped) = tokio::sync::oneshot::channel::<io::Result<usize>>();
        thread::Builder::new().spawn(move || {
            let read = move || rustix::io::read(socket, &mut vec![0u8; length][..]);
            let outcome = counted(&SKIPPING_THREADS, read);
            let _ = report.send(outcome.map_err(io::Error::from));
        })?;
        skipped.await.map_err(io::Error::other)?.map(drop)
    }
}

/// Unread data may carry descriptors that block on closing. So another thread closes the socket
/// last, by exiting, since the kernel does not linger for a thread that exits.
impl Drop for ClientStream {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.stream, Shutdown::Read);
        if rustix::io::ioctl_fionread(&self.stream).is_ok_and(|unread| unread > 0) {
            let kept = keep_on_own_thread(self.stream.as_fd(), |_| Ok(((), Vec::new())));
            self.last_keeper = kept.ok().map(|((), keeper)| keeper);
        }
    }
}

/// For a protocol that has no use for descriptors. Sending one is an error.
impl AsyncRead for ClientStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.stream.poll_read_ready(context))?;
            let space = buffer.initialize_unfilled();
            let length = match self.stream.try_io(Interest::READABLE, || self.try_peek(space)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Err(error) => Err(error),
                Ok((_, true)) => Err(io::ErrorKind::InvalidData.into()),
                Ok((length, false)) => self.stream.try_read(&mut space[..length]),
            };
            return Poll::Ready(length.map(|length| buffer.advance(length)));
        }
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

fn counted<T>(threads: &AtomicUsize, work: impl FnOnce() -> T) -> T {
    threads.fetch_add(1, Ordering::Relaxed);
    let outcome = work();
    threads.fetch_sub(1, Ordering::Relaxed);
    outcome
}

fn receive(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
    takes_files: bool,
    flags: RecvFlags,
) -> io::Result<Received> {
    // With an empty buffer, the kernel would wait for data, or hand over the next descriptors.
    if buffer.is_empty() {
        return Ok(Received::default());
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(if takes_files { &mut space } else { &mut [] });
    let (mut parts, flags) = ([IoSliceMut::new(buffer)], flags | RecvFlags::CMSG_CLOEXEC);
    let outcome = rustix::net::recvmsg(socket, &mut parts, &mut control, flags)?;
    let mut files: Vec<OwnedFd> = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(sent) = message {
            files.extend(sent);
        }
    }
    let had_more_files = outcome.flags.contains(ReturnFlags::CTRUNC);
    Ok(Received { length: outcome.bytes, files, had_more_files })
}

/// Judged by the text of its link, since any other question would go to the file's own file system,
/// and could block.
fn is_pidfd(file: &OwnedFd) -> bool {
    let link = std::fs::read_link(format!("/proc/thread-self/fd/{}", file.as_raw_fd()));
    link.is_ok_and(|name| name.as_os_str() == "anon_inode:[pidfd]")
}

/// Runs `work`, which must not block, on a thread that has `socket` and no other descriptor. That
/// thread keeps the socket and the files from `work` until the keeper is dropped. If it then blocks,
/// it keeps nothing of the agent's open.
#[allow(unsafe_code)]
fn keep_on_own_thread<T: Send + 'static>(
    socket: BorrowedFd<'_>,
    work: impl FnOnce(BorrowedFd<'_>) -> io::Result<(T, Vec<OwnedFd>)> + Send + 'static,
) -> io::Result<(T, Keeper)> {
    let (report, outcome) = mpsc::channel::<io::Result<T>>();
    let (release, released) = mpsc::channel::<()>();
    let number = socket.as_raw_fd();
    thread::Builder::new().spawn(move || {
        // SAFETY: the first call gives this thread a table of its own, and the second runs only
        // then. Nothing on this thread uses another of the old descriptors. The caller keeps the
        // socket open until it has the outcome, and nothing closes this thread's copy before it ends.
        let socket = unsafe {
            let close_range = |first: i32, last: u32, flags: u32| {
                libc::syscall(libc::SYS_close_range, first, last, flags) == 0
            };
            let is_alone = close_range(number + 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE)
                && (number == 0 || close_range(0, number.unsigned_abs() - 1, 0));
            is_alone.then(|| BorrowedFd::borrow_raw(number)).ok_or_else(io::Error::last_os_error)
        };
        let mut files: Vec<OwnedFd> = Vec::new();
        let _ = report.send(socket.and_then(work).map(|(found, kept)| {
            files = kept;
            found
        }));
        let _ = released.recv();
        counted(&CLOSING_THREADS, || drop(files));
    })?;
    Ok((outcome.recv().map_err(io::Error::other)??, release))
}
