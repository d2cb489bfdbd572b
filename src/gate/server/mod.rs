//! The gate process. One thread reads FUSE requests and never waits; whatever has to wait becomes
//! a task on the other.

mod doorbell;
mod entries;
mod file_system;
mod groups;
mod inodes;
mod mount;
mod open_files;
mod proxy;
mod stand_in;
mod state;
mod terminal;
mod throttle;

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::{Session, SessionACL};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tracing::warn;

pub use mount::{detach, is_served};
pub use stand_in::stand_in;

use super::protocol::{self, Command, Greeting, Report};
use crate::host::{AtPath, sockets};
use file_system::FileSystem;
use stand_in::StandIn;
use state::Shared;

/// Standard input is the listening socket, and a byte on standard output says when to mount. A
/// `private` gate ends when its agent does, and has no stand-in.
pub async fn serve(mount_point: &Path, private: bool) -> io::Result<()> {
    // It leaves the session, since a terminal's signals are for the agent. Its name would be `exe`
    // unless it set one.
    rustix::process::setsid()?;
    nix::sys::signal::SigSet::empty().thread_set_mask()?;
    rustix::thread::set_name(c"buildgovernor")?;
    if File::from(io::stdout().as_fd().try_clone_to_owned()?).read(&mut [0])? == 0 {
        return Ok(());
    }
    let listener =
        std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let socket = listener.local_addr()?.as_pathname().filter(|_| !private).map(Path::to_owned);
    let listener = UnixListener::from_std(listener)?;
    let mut terminated = signal(SignalKind::terminate())?;

    let agent_directory = mount_point.parent().filter(|_| !private).map(Path::to_owned);
    let shared = Arc::new(Shared::new(agent_directory));
    let mounted = start_file_system(mount_point, socket, &shared);
    if let Err(error) = &mounted {
        shared.lock().mount_error = Some(error.to_string());
        // The last gate's mount would fail every build once its stand-in has left.
        detach(mount_point);
    }
    let mut stand_in = mounted.ok().flatten();
    doorbell::agent_left(&shared);
    tokio::select! {
        never = accept(&listener, &shared, private) => match never {},
        Some(never) = async { Some(stand_in.as_mut()?.keep(&shared).await) } => match never {},
        _ = terminated.recv() => {}
        () = shared.finished.notified() => return Ok(()),
    }
    detach(mount_point);
    if let Some(stand_in) = &mut stand_in {
        stand_in.kill().await;
    }
    shared.lock().doorbell.give_up_on_agent();
    doorbell::start_caretaker(&shared);
    Ok(())
}

/// With a `socket` for it to ring at, there is a stand-in before anyone can reach the mount.
fn start_file_system(
    mount_point: &Path,
    socket: Option<PathBuf>,
    shared: &Arc<Shared>,
) -> io::Result<Option<StandIn>> {
    let device = mount::open_device()?;
    let tree = mount::create(&device).at(mount_point)?;
    let (gate, descriptor) = (FileSystem::new(shared.clone()), device.try_clone()?.into());
    let session = Session::from_fd(gate, descriptor, SessionACL::All, fuser::Config::default())?;
    let stand_in = socket.map(|socket| StandIn::start(device, socket));
    mount::attach(&tree, mount_point).at(mount_point)?;
    let shared = shared.clone();
    std::thread::Builder::new().name("fuse".to_owned()).spawn(move || {
        if let Err(error) = session.run() {
            warn!("the gate's mount failed: {error}");
        }
        shared.finished.notify_one();
    })?;
    Ok(stand_in)
}

async fn accept(listener: &UnixListener, shared: &Arc<Shared>, private: bool) -> Infallible {
    loop {
        let stream = sockets::next_client("the gate", || listener.accept()).await;
        let shared = shared.clone();
        tokio::spawn(async move {
            if let Err(error) = serve_connection(stream, &shared).await {
                warn!("the gate lost the agent: {error}");
            }
            private.then(|| shared.finished.notify_one());
        });
    }
}

async fn serve_connection(mut stream: UnixStream, shared: &Arc<Shared>) -> io::Result<()> {
    let (pid, mount_error) = (std::process::id(), shared.lock().mount_error.clone());
    let holds_rings = shared.lock().doorbell.holds_rings();
    let greeting = Greeting { version: protocol::VERSION, pid, mount_error, holds_rings };
    let (reader, mut writer) = stream.split();
    writer.write_all(&protocol::line(&greeting)?).await?;
    let mut lines = BufReader::new(reader).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line)? {
            Command::Sync => writer.write_all(b"\n").await?,
            Command::Ring { pid } => {
                writer.write_all(&protocol::line(&doorbell::ring(shared, pid).await)?).await?
            }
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
            command => shared.apply(command),
        }
    }
    Ok(())
}
