//! The files that are open in the gate, and the requests that wait.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fuser::{Errno, FileHandle, FopenFlags, ReplyOpen, Request, RequestId};
use tokio::sync::oneshot;

use super::{groups, proxy};
use crate::host::{is_signalled, lock};

/// The kernel reports only the first interruption of a request, so later signals are looked for.
const SIGNAL_POLL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) enum OpenFile {
    Text(Arc<str>),
    Group { _opener: Arc<groups::Opener> },
    Proxy(Arc<proxy::Handle>),
}

#[derive(Default)]
pub(super) struct OpenFiles {
    files: Mutex<HashMap<u64, OpenFile>>,
    opened: AtomicU64,
    /// The requests that wait. The kernel cannot kill a caller whose request we have read, until we
    /// answer it.
    interruptible: Mutex<HashMap<RequestId, oneshot::Sender<()>>>,
}

/// Ends a wait when its caller gets a signal. The kernel also reports a freeze or a stop as an
/// interruption, and a program expects no error from those.
pub(super) struct Interruption {
    interrupted: oneshot::Receiver<()>,
    thread: u32,
    files: Arc<OpenFiles>,
    request: RequestId,
}

impl Interruption {
    pub async fn or<T, E: Into<Errno>>(
        mut self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Errno> {
        let signalled = async {
            let _ = (&mut self.interrupted).await;
            while !is_signalled(self.thread) {
                tokio::time::sleep(SIGNAL_POLL).await;
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome.map_err(Into::into),
            () = signalled => Err(Errno::EINTR),
        }
    }
}

impl Drop for Interruption {
    fn drop(&mut self) {
        self.files.interrupt(self.request);
    }
}

impl OpenFiles {
    pub fn finish_open(&self, file: Result<OpenFile, Errno>, reply: ReplyOpen) {
        let file = match file {
            Ok(file) => file,
            Err(errno) => return reply.error(errno),
        };
        let mut flags = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH;
        flags.set(FopenFlags::FOPEN_STREAM, matches!(file, OpenFile::Proxy(_)));
        let handle = self.opened.fetch_add(1, Ordering::Relaxed);
        lock(&self.files).insert(handle, file);
        reply.opened(FileHandle(handle), flags);
    }

    pub fn get(&self, handle: FileHandle) -> Option<OpenFile> {
        lock(&self.files).get(&handle.0).cloned()
    }

    pub fn close(&self, handle: FileHandle) -> Option<OpenFile> {
        lock(&self.files).remove(&handle.0)
    }

    pub fn interruption(self: &Arc<Self>, request: &Request) -> Interruption {
        let (interrupt, interrupted) = oneshot::channel::<()>();
        let (thread, request) = (request.pid(), request.request_id());
        lock(&self.interruptible).insert(request, interrupt);
        Interruption { interrupted, thread, files: self.clone(), request }
    }

    pub fn interrupt(&self, request: RequestId) {
        lock(&self.interruptible).remove(&request);
    }
}
