//! The gate process. One thread reads FUSE requests and never waits; whatever has to wait becomes
//! a task on the other.

mod doorbell;
mod entries;
mod file_system;
mod groups;
mod inodes;
mod open_files;
mod pace;
mod proxy;
mod state;
mod terminal;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::mount::{MountFlags, UnmountFlags};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tracing::warn;

use super::FILE_SYSTEM_TYPE;
use super::protocol::{self, Command, Greeting, Report};
use crate::host::AtPath;
use file_system::FileSystem;
use state::Shared;

/// Standard input is the listening socket. A `private` gate ends when its agent does.
pub async fn serve(mount_point: &Path, private: bool) -> io::Result<()> {
    // A terminal's signals are for the agent, and its name would otherwise be `exe`.
    rustix::process::setsid()?;
    nix::sys::signal::SigSet::empty().thread_set_mask()?;
    rustix::thread::set_name(c"buildgovernor")?;
    let listener =
        std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let mut terminated = signal(SignalKind::terminate())?;

    let shared = Arc::new(Shared::default());
    let finished = Arc::new(Notify::new());
    let mount_error =
        mount(mount_point, &shared, finished.clone()).err().map(|error| error.to_string());
    let greeting = protocol::line(&Greeting {
        version: protocol::VERSION,
        pid: std::process::id(),
        mount_error,
    })?;
    doorbell::agent_left(&shared);
    loop {
        let stream = tokio::select! {
            accepted = listener.accept() => accepted?.0,
            _ = terminated.recv() => break,
            () = finished.notified() => return Ok(()),
        };
        let (shared, finished, greeting) = (shared.clone(), finished.clone(), greeting.clone());
        tokio::spawn(async move {
            if let Err(error) = converse(stream, &greeting, &shared).await {
                warn!("the gate lost the agent: {error}");
            }
            if private {
                finished.notify_one();
            }
        });
    }
    detach(mount_point);
    shared.lock().doorbell.give_up_on_agent();
    doorbell::release_waiting_builds(&shared);
    Ok(())
}

fn detach(mount_point: &Path) {
    while rustix::mount::unmount(mount_point, UnmountFlags::DETACH).is_ok() {}
}

/// Without `nodev`, so that its nodes are real ones.
fn mount(mount_point: &Path, shared: &Arc<Shared>, finished: Arc<Notify>) -> io::Result<()> {
    let fuse = Path::new("/dev/fuse");
    let device: OwnedFd =
        std::fs::File::options().read(true).write(true).open(fuse).at(fuse)?.into();
    let options = std::ffi::CString::new(format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other",
        device.as_raw_fd()
    ))?;
    detach(mount_point);
    std::fs::create_dir_all(mount_point).at(mount_point)?;
    rustix::mount::mount(
        "buildgovernor",
        mount_point,
        FILE_SYSTEM_TYPE,
        MountFlags::NOSUID | MountFlags::NOEXEC,
        options.as_c_str(),
    )
    .at(mount_point)?;
    let session = fuser::Session::from_fd(
        FileSystem::new(shared.clone()),
        device,
        fuser::SessionACL::All,
        fuser::Config::default(),
    )?;
    std::thread::Builder::new().name("fuse".to_owned()).spawn(move || {
        if let Err(error) = session.run() {
            warn!("the gate's mount failed: {error}");
        }
        finished.notify_one();
    })?;
    Ok(())
}

async fn converse(mut stream: UnixStream, greeting: &[u8], shared: &Arc<Shared>) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    writer.write_all(greeting).await?;
    let mut lines = BufReader::new(reader).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line)? {
            Command::Sync => writer.write_all(b"\n").await?,
            Command::Listen => {
                let (reports, mut queued) = mpsc::unbounded_channel::<Report>();
                shared.lock().agent_joined(reports.clone());
                let relay = async {
                    while let Some(report) = queued.recv().await {
                        writer.write_all(&protocol::line(&report)?).await?;
                    }
                    io::Result::Ok(())
                };
                let outcome = tokio::select! {
                    relayed = relay => relayed,
                    closed = lines.next_line() => closed.map(drop),
                };
                if shared.lock().forget_agent(&reports) {
                    doorbell::agent_left(shared);
                }
                return outcome;
            }
            command => shared.obey(command),
        }
    }
    Ok(())
}
