//! `fleet serve`: follows the machines file and its builders, for the files and the build hook.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};
use tracing::{error, warn};

use super::directory::{Directory, HISTORY, SOCKET};
use super::formats::Room;
use super::machines::Reader;
use super::sharing::Sharing;
use super::{Builder, Roster, control};
use crate::host::{AtPath, PathWatch, sockets, stop_signal};

/// At the start, the files wait this long for builders that have not yet answered or failed.
const START_TIMEOUT: Duration = Duration::from_secs(5);
/// The files are rewritten no more often than this.
const LEAST_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub async fn serve(
    machines: &Path,
    directory: &Path,
    remote_program: &str,
    shares_history: bool,
) -> Result<()> {
    let mut stop = std::pin::pin!(stop_signal()?);
    let mut hang_up = signal(SignalKind::hangup())?;
    let (socket, history) = (directory.join(SOCKET), directory.join(HISTORY));
    let mut directory = Directory::open(directory)?;
    let (mut roster, (mut watch, builders)) = (Roster::default(), load(machines)?);
    let builders = builders?;
    let sharing = shares_history.then(|| Sharing::open(history, directory.cursors.clone()));
    roster.sharing = sharing.transpose()?.map(Arc::new);
    roster.follow(builders, remote_program, &directory.offers);
    // Whoever may connect can reserve in our name.
    let listener = sockets::listen(&socket, 0o600)?;

    let (patience, mut changes) = (Arc::default(), roster.changes.subscribe());
    let mut not_before = Instant::now() + START_TIMEOUT;
    let (mut is_stale, mut is_starting) = (true, true);
    loop {
        if is_starting && roster.is_settled() {
            not_before = Instant::now();
        }
        let mut must_reload = false;
        tokio::select! {
            () = &mut stop => break,
            _ = hang_up.recv() => must_reload = true,
            watched = watch.changed() => {
                watched.context("cannot watch the machines file")?;
                must_reload = true;
            }
            _ = changes.changed() => is_stale = true,
            () = sleep_until(not_before), if is_stale => {
                is_stale = !directory.update(&roster.members(), Room::Present);
                if std::mem::take(&mut is_starting) {
                    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
                }
                not_before = Instant::now() + if is_stale { RETRY_INTERVAL } else { LEAST_INTERVAL };
            }
            hook = sockets::next_client("the fleet", || listener.accept()) => {
                tokio::spawn(control::answer(hook, roster.members(), Arc::clone(&patience), roster.sharing.clone()));
            }
        }
        if must_reload {
            let builders;
            (watch, builders) = load(machines)?;
            match builders {
                Ok(builders) => roster.follow(builders, remote_program, &directory.offers),
                Err(refusal) => error!("{refusal:#}; the last good list stays in force"),
            }
        }
    }
    // Nobody keeps the files current from here on, so a builder that is full now must not stay so
    // in them.
    directory.update(&roster.members(), Room::Total);
    Ok(fs::remove_file(&socket).at(&socket)?)
}

/// Reads the list again until every file that it includes was watched before it was read, so that
/// no change is missed. The inner error means that the list was refused.
fn load(path: &Path) -> Result<(PathWatch, Result<Vec<Builder>>)> {
    let mut watched = vec![std::path::absolute(path)?];
    loop {
        let watch = PathWatch::new(watched.clone()).context("cannot watch the machines file")?;
        let mut reader = Reader::new(Builder::new);
        let builders = reader.file(path);
        if reader.files == watched {
            reader.warnings.iter().for_each(|warning| warn!("{warning}"));
            return Ok((watch, builders));
        }
        watched = reader.files;
    }
}
