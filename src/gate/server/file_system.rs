//! The FUSE adapter: turns requests into calls, and keeps the table of open files.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileAttr, FileHandle, Filesystem, FopenFlags, Generation,
    INodeNo, IoctlFlags, LockOwner, OpenFlags, PollEvents, PollFlags, PollNotifier, ReplyAttr,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyPoll,
    ReplyWrite, Request, RequestId, TimeOrNow, WriteFlags,
};
use tokio::sync::oneshot;

use super::entries::Entry;
use super::inodes::{Caller, is_doorbell};
use super::state::Shared;
use super::{doorbell, groups, proxy, terminal};
use crate::sandbox::is_first_of_its_namespace;

const NO_CACHING: Duration = Duration::ZERO;

#[derive(Clone)]
enum OpenFile {
    Text(Arc<str>),
    Group { _opener: Arc<groups::Opener> },
    Proxy(Arc<proxy::Handle>),
}

#[derive(Default)]
struct Tables {
    files: Mutex<HashMap<u64, OpenFile>>,
    opened: AtomicU64,
    /// A request that we have read cannot be killed until we answer it.
    interruptible: Mutex<HashMap<RequestId, oneshot::Sender<()>>>,
}

pub(super) struct FileSystem {
    shared: Arc<Shared>,
    tables: Arc<Tables>,
    runtime: tokio::runtime::Handle,
}

/// Ends a wait when its caller gets a signal.
struct Interruption {
    signalled: oneshot::Receiver<()>,
    tables: Arc<Tables>,
    request: RequestId,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn caller(request: &Request) -> Caller {
    Caller { thread: request.pid(), uid: request.uid() }
}

fn may_wait(flags: OpenFlags) -> bool {
    flags.0 & libc::O_NONBLOCK == 0
}

impl Interruption {
    async fn or<T, E: Into<Errno>>(
        self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Errno> {
        let outcome = tokio::select! {
            biased;
            outcome = work => outcome.map_err(Into::into),
            _ = self.signalled => Err(Errno::EINTR),
        };
        lock(&self.tables.interruptible).remove(&self.request);
        outcome
    }
}

impl Tables {
    fn finish_open(&self, file: Result<OpenFile, Errno>, reply: ReplyOpen) {
        let file = match file {
            Ok(file) => file,
            Err(errno) => return reply.error(errno),
        };
        let position = if matches!(file, OpenFile::Proxy(_)) {
            FopenFlags::FOPEN_STREAM
        } else {
            FopenFlags::empty()
        };
        let handle = self.opened.fetch_add(1, Ordering::Relaxed);
        lock(&self.files).insert(handle, file);
        reply.opened(
            FileHandle(handle),
            FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH | position,
        );
    }
}

impl FileSystem {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, tables: Arc::default(), runtime: tokio::runtime::Handle::current() }
    }

    fn interruption(&self, request: &Request) -> Interruption {
        let (signal, signalled) = oneshot::channel::<()>();
        lock(&self.tables.interruptible).insert(request.request_id(), signal);
        Interruption { signalled, tables: self.tables.clone(), request: request.request_id() }
    }

    fn file(&self, handle: FileHandle) -> Option<OpenFile> {
        lock(&self.tables.files).get(&handle.0).cloned()
    }

    /// Looking at a doorbell is what rings it.
    fn describe(
        &self,
        request: &Request,
        inode: Result<INodeNo, Errno>,
        reply: impl FnOnce(Result<FileAttr, Errno>) + Send + 'static,
    ) {
        let attributes = inode.and_then(|inode| self.shared.lock().attributes(inode));
        let pid = request.pid();
        if !(inode.is_ok_and(is_doorbell)
            && is_first_of_its_namespace(pid)
            && self.shared.lock().tree.build_of(pid).is_none())
        {
            return reply(attributes);
        }
        let shared = self.shared.clone();
        self.runtime.spawn(async move {
            reply(if doorbell::ring(&shared, pid).await {
                attributes
            } else {
                Err(Errno::EHOSTDOWN)
            });
        });
    }
}

impl Filesystem for FileSystem {
    fn interrupt(&self, _: &Request, interrupted: RequestId) -> Result<(), Errno> {
        lock(&self.tables.interruptible).remove(&interrupted);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let inode = self.shared.lock().lookup(caller(request), parent, &name.to_string_lossy());
        self.describe(request, inode, |attributes| match attributes {
            Ok(attributes) => reply.entry(&NO_CACHING, &attributes, Generation(0)),
            Err(errno) => reply.error(errno),
        });
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.describe(request, Ok(inode), |attributes| match attributes {
            Ok(attributes) => reply.attr(&NO_CACHING, &attributes),
            Err(errno) => reply.error(errno),
        });
    }

    /// A shell's `>` truncates, which means nothing to a device.
    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        _: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        match mode.or(uid).or(gid) {
            Some(_) => reply.error(Errno::EPERM),
            None => self.getattr(request, inode, None, reply),
        }
    }

    fn access(&self, _: &Request, _: INodeNo, _: AccessFlags, reply: ReplyEmpty) {
        reply.ok();
    }

    fn readdir(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let state = self.shared.lock();
        let children = match state.children(caller(request), inode) {
            Ok(children) => children,
            Err(errno) => return reply.error(errno),
        };
        let entries = [".", ".."].map(|name| (name.to_owned(), inode)).into_iter().chain(children);
        for (next_offset, (name, child)) in
            (1..).zip(entries).filter(|(next_offset, _)| *next_offset > offset)
        {
            if state
                .attributes(child)
                .is_ok_and(|attributes| reply.add(child, next_offset, attributes.kind, name))
            {
                break;
            }
        }
        reply.ok();
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (shared, tables) = (self.shared.clone(), self.tables.clone());
        let state = self.shared.lock();
        match state.reach(caller(request), inode) {
            Ok((id, file @ (Entry::GrantFile | Entry::Jobs)))
                if flags.0 & libc::O_ACCMODE == libc::O_RDONLY =>
            {
                let text = state
                    .grants
                    .get(&id)
                    .map(|grant| OpenFile::Text(grant.listing.text(file).into()));
                tables.finish_open(text.ok_or(Errno::ENOENT), reply);
            }
            Ok((id, Entry::Group(group))) => {
                let entered = self.interruption(request).or(groups::enter(
                    shared,
                    id,
                    group.clone(),
                    may_wait(flags),
                ));
                self.runtime.spawn(async move {
                    tables.finish_open(
                        entered.await.map(|opener| OpenFile::Group { _opener: Arc::new(opener) }),
                        reply,
                    );
                });
            }
            Ok((id, Entry::Proxy { feature })) => {
                let opened = self.interruption(request).or(proxy::open(
                    shared,
                    id,
                    feature.clone(),
                    flags.0,
                ));
                self.runtime.spawn(async move {
                    tables.finish_open(
                        opened.await.map(|handle| OpenFile::Proxy(Arc::new(handle))),
                        reply,
                    );
                });
            }
            Ok(_) => reply.error(Errno::EACCES),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let size = size as usize;
        let device = match self.file(handle) {
            Some(OpenFile::Proxy(device)) => device,
            Some(OpenFile::Text(text)) => {
                let rest = usize::try_from(offset)
                    .ok()
                    .and_then(|offset| text.as_bytes().get(offset..))
                    .unwrap_or_default();
                return reply.data(rest.get(..size).unwrap_or(rest));
            }
            _ => return reply.data(&[]),
        };
        let finish = |bytes: Result<Vec<u8>, Errno>| match bytes {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        };
        match device.try_read(size) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && may_wait(flags) => {
                let interruption = self.interruption(request);
                self.runtime.spawn(async move { finish(interruption.or(device.read(size)).await) });
            }
            outcome => finish(outcome.map_err(Errno::from)),
        }
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: u64,
        bytes: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let Some(OpenFile::Proxy(device)) = self.file(handle) else {
            return reply.error(Errno::EINVAL);
        };
        let mut written = match device.try_write(bytes) {
            Ok(written) if written == bytes.len() || !may_wait(flags) => {
                return reply.written(written as u32);
            }
            Ok(written) => written,
            Err(error) if error.kind() == ErrorKind::WouldBlock && may_wait(flags) => 0,
            Err(error) => return reply.error(error.into()),
        };
        let (bytes, interruption) = (bytes.to_vec(), self.interruption(request));
        self.runtime.spawn(async move {
            match interruption.or(device.write_rest(&bytes, &mut written)).await {
                Err(errno) if written == 0 => reply.error(errno),
                _ => reply.written(written as u32),
            }
        });
    }

    fn ioctl(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        flags: IoctlFlags,
        command: u32,
        input: &[u8],
        output_bytes: u32,
        reply: ReplyIoctl,
    ) {
        let Some(OpenFile::Proxy(proxied)) =
            self.file(handle).filter(|_| !flags.contains(IoctlFlags::FUSE_IOCTL_DIR))
        else {
            return reply.error(Errno::ENOTTY);
        };
        let call = terminal::Call {
            thread: request.pid(),
            request: command,
            input: input.to_vec(),
            output_bytes: output_bytes as usize,
        };
        let forwarded =
            self.interruption(request).or(terminal::forward(proxied.device.clone(), call));
        self.runtime.spawn(async move {
            match forwarded.await {
                Ok(output) => reply.ioctl(0, &output),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn poll(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        notifier: PollNotifier,
        events: PollEvents,
        flags: PollFlags,
        reply: ReplyPoll,
    ) {
        let Some(OpenFile::Proxy(device)) = self.file(handle) else {
            return reply.poll(events & (PollEvents::POLLIN | PollEvents::POLLOUT));
        };
        if flags.contains(PollFlags::FUSE_POLL_SCHEDULE_NOTIFY) {
            device.relay_changes(notifier, &self.runtime);
        }
        match device.poll_now(rustix::event::PollFlags::from_bits_truncate(events.bits() as u16)) {
            Ok(ready) => reply.poll(PollEvents::from_bits_truncate(ready.bits().into())),
            Err(error) => reply.error(error.into()),
        }
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.ok();
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let file = lock(&self.tables.files).remove(&handle.0);
        // Closing a serial port waits for its output to drain.
        if let Some(OpenFile::Proxy(device)) = file {
            self.runtime.spawn_blocking(move || drop(device));
        }
        reply.ok();
    }
}
