//! Between the build hook and `fleet serve`: one question and one answer, each a line of JSON.
//!
//! Nix starts a hook for each remote build and waits for it, so the hook cannot afford connections
//! of its own. It keeps this one open while its build is away, and that keeps the reservation.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use governor::{Request, Verdict};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::directory::SOCKET;
use super::hook::Attempt;
use super::link::ANSWER_TIMEOUT;
use super::patience::Patience;
use super::roster::{Member, NoRoom, SharedMember, find_room, uri_of};
use crate::host::{self, lock};

const MAX_LINE_BYTES: u64 = 1 << 20;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(25);
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);
/// Short, so that a dispatcher that dies holds nothing for long. Copying inputs can take longer.
const RESERVATION: Duration = Duration::from_secs(30);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
const MAX_RENEWALS: u32 = 180;
/// How long a build that was sent to wait in a line may take to show there.
const QUEUEING_INTERVAL: Duration = Duration::from_secs(30);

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
) -> Option<()> {
    let (uris, attempt): (Vec<String>, Attempt) = receive(&mut hook).await?;
    members.retain(|it| uris.contains(&uri_of(it)) && lock(it).builder.address.is_some());
    let (request, (hash, _)) = (attempt.request(RESERVATION), attempt.hash_and_name());
    let tolerance = lock(&patience).tolerance(hash, host::now());
    let found = timeout(SEARCH_TIMEOUT, find_room(&members, &request)).await;
    let (member, token) = match found.unwrap_or(Err(NoRoom::Now("no builder answers".to_owned()))) {
        Ok(room) => room,
        Err(why) => match shortest_line(&members, &request, tolerance).await {
            Some(member) => (member, None),
            None => {
                let followed = members.iter().map(uri_of).collect();
                return send(&mut hook, Answer::Wait { why, followed }).await;
            }
        },
    };
    lock(&patience).forget(hash);
    let answer = Answer::Go { uri: uri_of(&member), sent: count_sent(&member) };
    if send(&mut hook, answer).await.is_some() {
        tokio::select! {
            _ = hook.read_u8() => {}
            never = keep_reserved(&member, token.as_deref()) => match never {},
        }
    }
    lock(&member).sent -= 1;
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

/// Adds one, and returns how many there were. After our restart only the agent knows of some.
fn count_sent(member: &SharedMember) -> u32 {
    let Member { builder, sent, .. } = &mut *lock(member);
    let known = builder.view.as_ref().map_or(0, |view| view.running.saturating_add(view.waiting));
    *sent += 1;
    known.max(*sent - 1)
}

/// The builder with the shortest line that an overdue build may join.
async fn shortest_line(
    members: &[SharedMember],
    request: &Request,
    tolerance: u32,
) -> Option<SharedMember> {
    let now = host::now();
    let line_length = |member: &SharedMember| {
        let member = lock(member);
        let is_open = member.last_queued.is_none_or(|then| now >= then + QUEUEING_INTERVAL)
            && member.builder.may_queue(&request.needs, tolerance);
        member.builder.view.as_ref().ok().filter(|_| is_open).map(|view| view.waiting)
    };
    let mut open = Vec::from_iter(members.iter().filter_map(|it| Some((line_length(it)?, it))));
    open.sort_by_key(|(length, _)| *length);
    for (_, member) in open {
        let Some(client) = lock(member).client.clone() else { continue };
        // Only its agent knows its rules.
        let verdict = timeout(ANSWER_TIMEOUT, client.fits(request)).await;
        if matches!(verdict, Ok(Ok(Verdict::Now | Verdict::Later(_)))) {
            lock(member).last_queued = Some(now);
            return Some(member.clone());
        }
    }
    None
}

/// Until the sandbox has claimed it.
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
