//! Learning that a build's cgroup has emptied, or run out of memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask, Watches};
use rustix::event::{EventfdFlags, eventfd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;

use super::{Branch, Cgroup};
use crate::host::{AtPath, lock};

/// Pure v1 cannot report that a cgroup is empty.
const V1_POLL: Duration = Duration::from_millis(500);
/// v1 reports a shortage before it has chosen a victim, so the count of kills is read again.
const V1_RECHECKS: [Duration; 3] =
    [Duration::from_millis(20), Duration::from_millis(200), Duration::from_secs(1)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alert {
    MayHaveChanged,
    /// v1 is about to kill one process, here or beside it. Until `ShortageOver`, the rest of the
    /// build should not run, or it could finish without that process.
    Shortage,
    ShortageOver,
}

type Notify = Arc<dyn Fn(u64, Alert) + Send + Sync>;

#[derive(Clone)]
pub struct Watcher {
    watches: Watches,
    owners: Arc<Mutex<HashMap<WatchDescriptor, u64>>>,
    notify: Notify,
}

/// Stops watching when dropped.
pub struct Watch {
    watcher: Watcher,
    file: Option<WatchDescriptor>,
    tasks: JoinSet<io::Result<()>>,
}

impl Watcher {
    pub fn new(notify: impl Fn(u64, Alert) + Send + Sync + 'static) -> io::Result<Self> {
        let mut events = Inotify::init()?.into_event_stream([0u8; 4096])?;
        let watcher =
            Self { watches: events.watches(), owners: Arc::default(), notify: Arc::new(notify) };
        let (owners, notify) = (watcher.owners.clone(), watcher.notify.clone());
        tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                let owners = lock(&owners);
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    owners.values().for_each(|id| notify(*id, Alert::MayHaveChanged));
                } else if let Some(id) = owners.get(&event.wd) {
                    notify(*id, Alert::MayHaveChanged);
                }
            }
        });
        Ok(watcher)
    }

    pub fn watch(&mut self, id: u64, cgroup: &Cgroup) -> io::Result<Watch> {
        let mut watch = Watch { watcher: self.clone(), file: None, tasks: JoinSet::new() };
        if let Some(branch) = cgroup.unified() {
            let path = branch.directory.join("cgroup.events");
            let file = watch.file.insert(self.watches.add(&path, WatchMask::MODIFY).at(&path)?);
            lock(&self.owners).insert(file.clone(), id);
        } else if cgroup.is_usable() {
            let notify = self.notify.clone();
            watch.tasks.spawn(async move {
                loop {
                    tokio::time::sleep(V1_POLL).await;
                    notify(id, Alert::MayHaveChanged);
                }
            });
        }
        // v2 kills the whole cgroup, so there the memory events need no watch of their own.
        if let Some(branch) = cgroup.branch("memory").filter(|branch| !branch.unified) {
            let counter = subscribe_to_v1_shortages(branch)?;
            watch.tasks.spawn(relay_v1_shortages(counter, id, self.notify.clone()));
        }
        Ok(watch)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Some(file) = self.file.take() else { return };
        lock(&self.watcher.owners).remove(&file);
        let _ = self.watcher.watches.remove(file);
    }
}

fn subscribe_to_v1_shortages(branch: &Branch) -> io::Result<AsyncFd<File>> {
    let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let path = branch.directory.join("memory.oom_control");
    let control = File::open(&path).at(&path)?;
    let descriptors = format!("{} {}", counter.as_raw_fd(), control.as_raw_fd());
    branch.write("cgroup.event_control", &descriptors)?;
    crate::host::register(counter, Interest::READABLE)
}

async fn relay_v1_shortages(counter: AsyncFd<File>, id: u64, notify: Notify) -> io::Result<()> {
    loop {
        counter.async_io(Interest::READABLE, |mut counter| counter.read(&mut [0u8; 8])).await?;
        notify(id, Alert::Shortage);
        for pause in V1_RECHECKS {
            tokio::time::sleep(pause).await;
            notify(id, Alert::MayHaveChanged);
        }
        notify(id, Alert::ShortageOver);
    }
}
