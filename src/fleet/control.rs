//! Between the build hook and `fleet serve`: one question and one answer, each a line of JSON.
//!
//! Nix starts a hook for each remote build and waits for it, so the hook cannot afford connections
//! of its own. It keeps this one open while its build is away, and that keeps the reservation.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use governor::dispatch::{Patience, Size};
use governor::text::label;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::directory::SOCKET;
use super::hook::Attempt;
use super::link::ANSWER_TIMEOUT;
use super::roster::{Member, SharedMember, uri_of};
use super::search::{Found, NoRoom, find_room, shortest_line, sift};
use super::sharing::Sharing;
use crate::host::{self, lock};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// Shorter than `HOOK_TIMEOUT`, so that the hook is still waiting for the answer.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(25);
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);
/// Short, so that a dispatcher that dies holds nothing for long. Copying inputs can take longer.
const RESERVATION: Duration = Duration::from_secs(30);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// Half an hour in all.
const MAX_RENEWALS: u32 = 180;

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// `sent` counts the builds that are there already.
    Go { uri: String, sent: u32 },
    /// With the URIs of those that were asked.
    Wait { why: NoRoom, followed: Vec<String> },
}

/// `uris` are the machines that Nix would consider. Keep the connection while the build is away.
pub(super) async fn ask(at: &Path, uris: &[&str], build: &Attempt) -> Option<(Answer, UnixStream)> {
    let exchange = async {
        let mut stream = UnixStream::connect(at.join(SOCKET)).await.ok()?;
        send(&mut stream, (uris, build)).await?;
        Some((receive(&mut stream).await?, stream))
    };
    timeout(HOOK_TIMEOUT, exchange).await.ok()?
}

/// Answers one hook, and keeps its reservation until it disconnects.
pub(super) async fn answer(
    mut hook: UnixStream,
    mut members: Vec<SharedMember>,
    patience: Arc<Mutex<Patience>>,
    sharing: Option<Arc<Sharing>>,
) -> Option<()> {
    let (uris, attempt): (Vec<String>, Attempt) = receive(&mut hook).await?;
    members.retain(|it| uris.contains(&uri_of(it)) && lock(it).builder.address.is_some());
    let (request, (hash, name)) = (attempt.request(RESERVATION), attempt.hash_and_name());
    let tolerance = lock(&patience).tolerance(hash, host::now());
    let size = sharing.map(|it| it.size_of(name, &attempt.features)).unwrap_or_default();
    let sifted = sift(&members, &request, size, tolerance);
    let found = timeout(SEARCH_TIMEOUT, find_room(&sifted, &request)).await;
    let Found { member, token, why } =
        match found.unwrap_or(Err(NoRoom::Now("no builder answers".to_owned()))) {
            Ok(room) => room,
            Err(why) => match shortest_line(&sifted, &request).await {
                Some(line) => line,
                None => {
                    let followed = members.iter().map(uri_of).collect();
                    return send(&mut hook, Answer::Wait { why, followed }).await;
                }
            },
        };
    lock(&patience).forget(hash);
    info!("{} goes to {}: {why}", label(name), uri_of(&member));
    let answer = Answer::Go { uri: uri_of(&member), sent: count_sent(&member, size) };
    if send(&mut hook, answer).await.is_some() {
        tokio::select! {
            _ = hook.read_u8() => {}
            never = keep_reserved(&member, token.as_deref()) => match never {},
        }
    }
    {
        let Member { builder, sent, .. } = &mut *lock(&member);
        sent.remove(size, builder.rate(), host::now());
    }
    renew(&member, token.as_deref()?, Duration::ZERO).await.map(drop)
}

async fn send(stream: &mut UnixStream, message: impl Serialize) -> Option<()> {
    let line = serde_json::to_string(&message).ok()? + "\n";
    stream.write_all(line.as_bytes()).await.ok()
}

async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> Option<T> {
    let line = BufReader::new(stream.take(MAX_LINE_BYTES)).lines().next_line().await.ok()??;
    serde_json::from_str(&line).ok()
}

/// Counts one more build as sent, and returns how many were there before. The agent's count is used
/// too, since ours is lost when `fleet serve` restarts.
fn count_sent(member: &SharedMember, size: Size) -> u32 {
    let Member { builder, sent, .. } = &mut *lock(member);
    let known = builder.view.as_ref().map_or(0, |view| view.running.saturating_add(view.waiting));
    sent.add(size, builder.rate(), host::now());
    known.max(sent.builds - 1)
}

/// Renews the reservation until the sandbox has claimed it.
async fn keep_reserved(member: &SharedMember, token: Option<&str>) -> std::convert::Infallible {
    for token in token.into_iter().cycle().take(MAX_RENEWALS as usize) {
        sleep(RENEWAL_INTERVAL).await;
        if renew(member, token, RESERVATION).await == Some(false) {
            break;
        }
    }
    std::future::pending().await
}

/// Nothing, if the builder does not answer.
async fn renew(member: &SharedMember, token: &str, lifetime: Duration) -> Option<bool> {
    let client = lock(member).client.clone()?;
    let renewal = client.call(|agent| agent.renew(token, lifetime.as_millis() as u32));
    timeout(ANSWER_TIMEOUT, renewal).await.ok()?.ok()
}
