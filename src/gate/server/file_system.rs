//! The FUSE adapter: turns requests into calls.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileAttr, FileHandle, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, IoctlFlags, KernelConfig, LockOwner, OpenFlags, PollEvents, PollFlags,
    PollNotifier, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl,
    ReplyOpen, ReplyPoll, ReplyStatfs, ReplyWrite, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::entries::Entry;
use super::inodes::{Caller, is_doorbell};
use super::open_files::{OpenFile, OpenFiles};
use super::state::Shared;
use super::throttle::{self, Throttle};
use super::{doorbell, groups, proxy, terminal};
use crate::sandbox::is_first_of_its_namespace;

const NO_CACHING: Duration = Duration::ZERO;
/// Whoever reads the device must offer room for a write of this size.
pub(super) const MAX_WRITE_BYTES: u32 = 1 << 20;

#[derive(Clone)]
pub(super) struct FileSystem {
    shared: Arc<Shared>,
    files: Arc<OpenFiles>,
    throttle: Arc<Throttle>,
    runtime: tokio::runtime::Handle,
}

fn may_wait(flags: OpenFlags) -> bool {
    flags.0 & libc::O_NONBLOCK == 0
}

impl FileSystem {
    pub fn new(shared: Arc<Shared>) -> Self {
        let runtime = tokio::runtime::Handle::current();
        Self { shared, files: Arc::default(), throttle: Arc::new(Throttle::new()), runtime }
    }

    /// Answers now, or later if the caller asks too fast.
    fn throttled(&self, request: &Request, answer: impl FnOnce(&Self, Caller) + Send + 'static) {
        let thread = request.pid();
        let build = self.shared.lock().tree.build_of(thread);
        let caller = Caller { thread, uid: request.uid(), build };
        let delay = self.throttle.delay(caller, throttle::REQUEST);
        if delay.is_zero() {
            return answer(self, caller);
        }
        let later = self.clone();
        self.runtime.spawn(async move {
            tokio::time::sleep(delay).await;
            answer(&later, caller);
        });
    }

    /// A sandbox rings the doorbell by asking for its attributes.
    fn describe(
        &self,
        caller: Caller,
        inode: Result<INodeNo, Errno>,
        reply: impl FnOnce(Result<FileAttr, Errno>) + Send + 'static,
    ) {
        let attributes = inode.and_then(|inode| self.shared.lock().attributes(inode));
        let is_ring = inode.is_ok_and(is_doorbell)
            && caller.build.is_none()
            && !self.shared.lock().doorbell.has_caught(caller.thread)
            && is_first_of_its_namespace(caller.thread);
        if !is_ring {
            return reply(attributes);
        }
        let shared = self.shared.clone();
        self.runtime.spawn(async move {
            let may_go_on = doorbell::ring(&shared, caller.thread).await;
            reply(if may_go_on { attributes } else { Err(Errno::EHOSTDOWN) });
        });
    }
}

impl Filesystem for FileSystem {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        config.set_max_write(MAX_WRITE_BYTES).map_err(|_| ErrorKind::Unsupported)?;
        // Otherwise a sandbox that waits in its look-up of the doorbell blocks the agent's own.
        let parallel = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        parallel.map_err(|_| ErrorKind::Unsupported.into())
    }

    fn interrupt(&self, _: &Request, interrupted: RequestId) -> Result<(), Errno> {
        self.files.interrupt(interrupted);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_string_lossy().into_owned();
        self.throttled(request, move |gate, caller| {
            let inode = gate.shared.lock().find(caller, parent, &name);
            gate.describe(caller, inode, |attributes| match attributes {
                Ok(attributes) => reply.entry(&NO_CACHING, &attributes, Generation(0)),
                Err(errno) => reply.error(errno),
            });
        });
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.throttled(request, move |gate, caller| {
            gate.describe(caller, Ok(inode), |attributes| match attributes {
                Ok(attributes) => reply.attr(&NO_CACHING, &attributes),
                Err(errno) => reply.error(errno),
            });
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
            Some(_) => self.throttled(request, |_, _| reply.error(Errno::EPERM)),
            None => self.getattr(request, inode, None, reply),
        }
    }

    fn access(&self, request: &Request, _: INodeNo, _: AccessFlags, reply: ReplyEmpty) {
        self.throttled(request, |_, _| reply.ok());
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.throttled(request, |_, _| reply.statfs(0, 0, 0, 0, 0, 512, 255, 0));
    }

    fn opendir(&self, request: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.throttled(request, |_, _| reply.opened(FileHandle(0), FopenFlags::empty()));
    }

    fn readdir(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        self.throttled(request, move |gate, caller| {
            let state = gate.shared.lock();
            let children = match state.children(caller, inode) {
                Ok(children) => children,
                Err(errno) => return reply.error(errno),
            };
            let entries =
                [".", ".."].map(|name| (name.to_owned(), inode)).into_iter().chain(children);
            for (next_offset, (name, child)) in (1..).zip(entries).skip(offset as usize) {
                let attributes = state.attributes(child);
                if attributes.is_ok_and(|it| reply.add(child, next_offset, it.kind, name)) {
                    break;
                }
            }
            reply.ok();
        });
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let interruption = self.files.interruption(request);
        self.throttled(request, move |gate, caller| {
            let FileSystem { shared, files, throttle, runtime } = gate.clone();
            let state = gate.shared.lock();
            match state.reach(caller, inode) {
                Ok((id, file @ (Entry::GrantFile | Entry::Jobs)))
                    if flags.0 & libc::O_ACCMODE == libc::O_RDONLY =>
                {
                    let text = state.listing(id).map(|it| OpenFile::Text(it.text(file)));
                    files.finish_open(text, reply);
                }
                Ok((id, Entry::Group(group))) => {
                    if !state.grants.get(&id).is_some_and(|grant| grant.is_visiting(group)) {
                        throttle.delay(caller, throttle::GROUP_ENTRY);
                    }
                    let entered =
                        interruption.or(groups::enter(shared, id, group.clone(), may_wait(flags)));
                    let file = |opener| OpenFile::Group { _opener: Arc::new(opener) };
                    runtime.spawn(async move { files.finish_open(entered.await.map(file), reply) });
                }
                Ok((id, Entry::Proxy { feature })) => {
                    let opened = interruption.or(proxy::open(shared, id, feature.clone(), flags.0));
                    let file = |handle| OpenFile::Proxy(Arc::new(handle));
                    runtime.spawn(async move { files.finish_open(opened.await.map(file), reply) });
                }
                Ok(_) => reply.error(Errno::EACCES),
                Err(errno) => reply.error(errno),
            }
        });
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
        let device = match self.files.get(handle) {
            Some(OpenFile::Proxy(device)) => device,
            Some(OpenFile::Text(text)) => {
                return self.throttled(request, move |_, _| {
                    let offset = usize::try_from(offset).unwrap_or(usize::MAX);
                    let rest = text.as_bytes().get(offset..).unwrap_or_default();
                    reply.data(rest.get(..size).unwrap_or(rest));
                });
            }
            _ => return self.throttled(request, |_, _| reply.data(&[])),
        };
        let finish = |bytes: Result<Vec<u8>, Errno>| match bytes {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        };
        match device.try_read(size) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && may_wait(flags) => {
                let interruption = self.files.interruption(request);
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
        let Some(OpenFile::Proxy(device)) = self.files.get(handle) else {
            return self.throttled(request, |_, _| reply.error(Errno::EINVAL));
        };
        let mut written = match device.try_write(bytes) {
            Ok(written) if written == bytes.len() || !may_wait(flags) => {
                return reply.written(written as u32);
            }
            Ok(written) => written,
            Err(error) if error.kind() == ErrorKind::WouldBlock && may_wait(flags) => 0,
            Err(error) => return reply.error(error.into()),
        };
        let (bytes, interruption) = (bytes.to_vec(), self.files.interruption(request));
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
        let file = self.files.get(handle).filter(|_| !flags.contains(IoctlFlags::FUSE_IOCTL_DIR));
        let Some(OpenFile::Proxy(proxied)) = file else {
            return self.throttled(request, |_, _| reply.error(Errno::ENOTTY));
        };
        let (thread, output_bytes) = (request.pid(), output_bytes as usize);
        let call = terminal::Call { thread, request: command, input: input.to_vec(), output_bytes };
        let forwarded =
            self.files.interruption(request).or(terminal::forward(proxied.device.clone(), call));
        self.runtime.spawn(async move {
            match forwarded.await {
                Ok(output) => reply.ioctl(0, &output),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn poll(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        notifier: PollNotifier,
        events: PollEvents,
        flags: PollFlags,
        reply: ReplyPoll,
    ) {
        let Some(OpenFile::Proxy(device)) = self.files.get(handle) else {
            let ready = events & (PollEvents::POLLIN | PollEvents::POLLOUT);
            return self.throttled(request, move |_, _| reply.poll(ready));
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
        // Closing a serial port waits for its output to drain.
        if let Some(OpenFile::Proxy(device)) = self.files.close(handle) {
            self.runtime.spawn_blocking(move || drop(device));
        }
        reply.ok();
    }
}
