//! Leases: the write end of a FIFO in /run, whose last close we notice. Having a name is what lets
//! the next agent listen to the same one.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use governor::{Id, Input, News};
use rustix::fs::{CWD, Mode, mkfifoat};
use tokio::io::Interest;

use super::{Build, Enforcer};
use crate::host::{self, AtPath};

impl Enforcer {
    pub(super) fn issue_lease(&mut self, id: Id) -> io::Result<OwnedFd> {
        // A build that has ended already gets /dev/null as its lease.
        let Some(build) = self.builds.get_mut(&id) else {
            return Ok(File::open("/dev/null")?.into());
        };
        let path = self.site.store.lease_path(id);
        let mut issue = || {
            mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
            let (reader, writer) = (open(&path)?, File::options().write(true).open(&path)?);
            build.await_close(reader).map(|()| OwnedFd::from(writer))
        };
        issue().at(&path).inspect_err(|_| build.report(News::LeaseClosed))
    }
}

impl Build {
    /// Watches the lease that an earlier agent issued. It may have been closed while no agent was
    /// listening.
    pub(super) fn resume_lease(&mut self, path: &Path) {
        let is_open = |mut reader: &File| !matches!(reader.read(&mut [0u8; 1]), Ok(0));
        let reader = open(path).ok().filter(|reader| is_open(reader));
        if reader.is_none_or(|reader| self.await_close(reader).is_err()) {
            self.report(News::LeaseClosed);
        }
    }

    fn await_close(&mut self, reader: File) -> io::Result<()> {
        let reader = host::register(reader, Interest::READABLE)?;
        let (id, threads) = (self.id(), self.threads.clone());
        self.tasks.spawn(async move {
            // What a client writes is left unread, so that it can only ever block itself.
            while let Ok(mut change) = reader.readable().await {
                if change.ready().is_read_closed() {
                    break;
                }
                change.clear_ready();
            }
            threads.tell_after_sample(Input::Build(id, News::LeaseClosed));
        });
        Ok(())
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}
