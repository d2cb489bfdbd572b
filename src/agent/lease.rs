//! Leases: the write end of a FIFO in /run, whose last close we notice. Having a name is what lets
//! the next agent listen to the same one.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use governor::scheduler::Id;
use rustix::fs::{CWD, Mode, mkfifoat};
use tokio::io::Interest;

use super::Agent;
use crate::host::AtPath;

impl Agent {
    pub(super) fn issue_lease(&mut self, id: Id) -> io::Result<OwnedFd> {
        let path = self.store.lease_path(id);
        mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).at(&path)?;
        let reader = self.open_lease(id)?;
        let writer = File::options().write(true).open(&path).at(&path)?;
        self.await_close(id, reader)?;
        Ok(writer.into())
    }

    /// False if it was closed while no agent was listening.
    pub(super) fn resume_lease(&mut self, id: Id) -> bool {
        let is_open = |mut reader: &File| !matches!(reader.read(&mut [0u8; 1]), Ok(0));
        self.open_lease(id)
            .ok()
            .filter(|reader| is_open(reader))
            .is_some_and(|reader| self.await_close(id, reader).is_ok())
    }

    pub(super) fn lease_closed(&mut self, id: Id) {
        if self.builds.get(&id).is_some_and(|build| !build.has_confined_processes()) {
            self.end(id);
        }
    }

    fn open_lease(&self, id: Id) -> io::Result<File> {
        let path = self.store.lease_path(id);
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path).at(&path)
    }

    fn await_close(&mut self, id: Id, reader: File) -> io::Result<()> {
        let (reader, handle) =
            (crate::host::register(reader, Interest::READABLE)?, self.handle.clone());
        let Some(build) = self.builds.get_mut(&id) else { return Ok(()) };
        build.tasks.spawn(async move {
            // What a client writes is left unread, so that it can only ever block itself.
            while let Ok(mut change) = reader.readable().await {
                if change.ready().is_read_closed() {
                    break;
                }
                change.clear_ready();
            }
            handle.post(move |agent| agent.lease_closed(id));
        });
        Ok(())
    }
}
