//! Proxied devices. Every open passes through here, which is what lets handles be counted.
//!
//! The real device is always non-blocking. A caller that wants to block becomes a task that waits,
//! and that can be interrupted.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fuser::{Errno, PollNotifier};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, spawn_blocking};

use super::state::Shared;
use crate::gate::Report;

/// One of the grant's handles, returned when dropped.
struct Slot {
    shared: Arc<Shared>,
    id: u64,
    feature: String,
}

/// The slot is returned only after the file has closed, as the fields are dropped in this order.
pub(super) struct Device {
    pub file: File,
    _slot: Slot,
}

pub(super) struct Handle {
    /// Absent for a device that cannot be polled, which never makes a caller wait.
    readiness: Option<AsyncFd<File>>,
    poll_relay: OnceLock<AbortHandle>,
    pub device: Arc<Device>,
}

pub(super) async fn open(
    shared: Arc<Shared>,
    id: u64,
    feature: String,
    flags: i32,
) -> Result<Handle, Errno> {
    let take_slot = shared.wait_for(|state| {
        let Some(grant) = state.grants.get_mut(&id) else { return Some(Err(Errno::EPERM)) };
        let Some(node) = grant.listing.proxy(&feature) else { return Some(Err(Errno::EPERM)) };
        let limit = node.handles.unwrap_or(0);
        let open = grant.proxy_handles.entry(feature.clone()).or_default();
        if *open < limit {
            *open += 1;
            state.agent.report_handles(id, &feature, *open);
            return Some(Ok(node.path.clone()));
        }
        state.complain(id, Report::ProxyFull { id, feature: feature.clone(), limit });
        (flags & libc::O_NONBLOCK != 0).then_some(Err(Errno::EBUSY))
    });
    let path = take_slot.await?;
    let slot = Slot { shared, id, feature };
    let mode = flags & libc::O_ACCMODE;
    let mut options = File::options();
    options.read(mode != libc::O_WRONLY).write(mode != libc::O_RDONLY);
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    let open_device = move || options.open(path).map(|file| Arc::new(Device { file, _slot: slot }));
    let device = spawn_blocking(open_device).await.map_err(|_| Errno::EIO)??;
    Ok(Handle { readiness: register(&device).ok(), poll_relay: OnceLock::new(), device })
}

fn register(device: &Device) -> io::Result<AsyncFd<File>> {
    crate::host::register(device.file.try_clone()?, Interest::READABLE | Interest::WRITABLE)
}

impl Drop for Slot {
    fn drop(&mut self) {
        let state = &mut *self.shared.lock();
        let grant = state.grants.get_mut(&self.id);
        if let Some(open) = grant.and_then(|grant| grant.proxy_handles.get_mut(&self.feature)) {
            *open = open.saturating_sub(1);
            state.agent.report_handles(self.id, &self.feature, *open);
        }
        self.shared.announce_change();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.poll_relay.get().inspect(|relay| relay.abort());
    }
}

impl Handle {
    pub fn try_read(&self, size: usize) -> io::Result<Vec<u8>> {
        let mut bytes: Vec<u8> = vec![0; size];
        let length = (&self.device.file).read(&mut bytes)?;
        bytes.truncate(length);
        Ok(bytes)
    }

    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        (&self.device.file).write(bytes)
    }

    pub async fn read(&self, size: usize) -> io::Result<Vec<u8>> {
        let read = self.when_ready(Interest::READABLE, || self.try_read(size));
        let Some(timeout) = self.terminal_read_timeout() else { return read.await };
        tokio::time::timeout(timeout, read).await.unwrap_or(Ok(Vec::new()))
    }

    /// Counts in `written`, which the caller still has if this is interrupted.
    pub async fn write_rest(&self, bytes: &[u8], written: &mut usize) -> io::Result<()> {
        while let Some(rest) = bytes.get(*written..).filter(|rest| !rest.is_empty()) {
            match self.when_ready(Interest::WRITABLE, || self.try_write(rest)).await? {
                0 => break,
                length => *written += length,
            }
        }
        Ok(())
    }

    pub fn poll_now(&self, events: PollFlags) -> io::Result<PollFlags> {
        let mut watched = [PollFd::new(&self.device.file, events)];
        poll(&mut watched, Some(&Timespec::default()))?;
        Ok(watched[0].revents())
    }

    /// From now on tells the kernel of every change, since epoll asks only once.
    pub fn relay_changes(&self, notifier: PollNotifier, runtime: &tokio::runtime::Handle) {
        let relay = |device: Arc<Device>| async move {
            // A registration of its own, so that clearing readiness takes none from a reader.
            let changes = register(&device)?;
            loop {
                let mut change = changes.ready(Interest::READABLE | Interest::WRITABLE).await?;
                let hung_up = change.ready().is_read_closed() || change.ready().is_write_closed();
                change.clear_ready();
                notifier.clone().notify()?;
                if hung_up {
                    return io::Result::Ok(());
                }
            }
        };
        self.poll_relay.get_or_init(|| runtime.spawn(relay(self.device.clone())).abort_handle());
    }

    async fn when_ready<T>(
        &self,
        interest: Interest,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(readiness) = &self.readiness else { return attempt() };
        readiness.async_io(interest, |_| attempt()).await
    }

    /// The time after which a terminal that is set to `min 0` returns nothing.
    fn terminal_read_timeout(&self) -> Option<Duration> {
        let settings = tcgetattr(&self.device.file).ok()?;
        let is_timed = !settings.local_modes.contains(LocalModes::ICANON)
            && settings.special_codes[SpecialCodeIndex::VMIN] == 0;
        let tenths: u32 = settings.special_codes[SpecialCodeIndex::VTIME].into();
        is_timed.then(|| Duration::from_millis(100) * tenths)
    }
}
