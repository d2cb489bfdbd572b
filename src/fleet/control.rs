//! Between the build hook and `fleet serve`: one question and one answer, each a line of JSON.
//!
//! Nix starts a hook for each remote build and waits for it, so the hook cannot afford connections
//! of its own. It keeps this one open while its build is away, and that keeps the reservation.

use std::io::{self, BufRead, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream as HookStream;
use tokio::time::{sleep, timeout};

use super::directory::SOCKET;
use super::link::ANSWER_TIMEOUT;
use super::patience::Patience;
use super::roster::{NoRoom, SharedMember, find_room};
use crate::agent::{Booking, Verdict};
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

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Question {
    /// The machines that Nix would consider.
    pub uris: Vec<String>,
    pub name: String,
    pub hash: String,
    pub features: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    /// `sent` counts the builds that are there already.
    Go { uri: String, sent: u32 },
    /// `reason` is absent if no followed builder can ever take it, and `refusal` may then say why.
    Wait { reason: Option<String>, refusal: Option<String>, unfollowed: Vec<String> },
}

/// With the connection, which is to be kept while the build is away.
pub(super) fn ask(directory: &Path, question: &Question) -> io::Result<(Answer, UnixStream)> {
    let mut stream = UnixStream::connect(directory.join(SOCKET))?;
    stream.set_read_timeout(Some(HOOK_TIMEOUT))?;
    stream.set_write_timeout(Some(HOOK_TIMEOUT))?;
    stream.write_all(format!("{}\n", serde_json::to_string(question)?).as_bytes())?;
    let mut line = String::new();
    io::BufReader::new((&stream).take(MAX_LINE_BYTES)).read_line(&mut line)?;
    Ok((serde_json::from_str(&line)?, stream))
}

/// Answers one hook, and keeps its reservation until it disconnects.
pub(super) async fn answer(
    mut hook: HookStream,
    mut members: Vec<SharedMember>,
    patience: Arc<Mutex<Patience>>,
) -> Option<()> {
    let mut line = String::new();
    BufReader::new((&mut hook).take(MAX_LINE_BYTES)).read_line(&mut line).await.ok()?;
    let Question { uris, name, hash, features } = serde_json::from_str(&line).ok()?;
    members.retain(|member| {
        let builder = &member.lock().builder;
        builder.address.is_some() && uris.contains(&builder.machine.uri)
    });
    let booking = Booking {
        needs: features,
        lifetime: RESERVATION,
        name: Some(name),
        key: Some(hash.clone()),
        is_derivation: true,
    };
    let tolerance = lock(&patience).tolerance(&hash, host::now());
    let found = timeout(SEARCH_TIMEOUT, find_room(&members, &booking)).await;
    let found = match found.unwrap_or(Err(NoRoom::Now("no builder answers".to_owned()))) {
        Err(why) => {
            shortest_line(&members, &booking, tolerance).await.map(|it| (it, None)).ok_or(why)
        }
        room => room,
    };
    let (member, token) = match found {
        Ok(room) => room,
        Err(no_room) => {
            let followed: Vec<String> = members.iter().map(SharedMember::uri).collect();
            let unfollowed = uris.into_iter().filter(|it| !followed.contains(it)).collect();
            let (reason, refusal) = match no_room {
                NoRoom::Now(reason) => (Some(reason), None),
                NoRoom::Ever(refusal) => (None, refusal),
            };
            return reply(&mut hook, &Answer::Wait { reason, refusal, unfollowed }).await;
        }
    };
    lock(&patience).forget(&hash);
    let answer = Answer::Go { uri: member.uri(), sent: count_sent(&member) };
    if reply(&mut hook, &answer).await.is_some() {
        tokio::select! {
            _ = hook.read_u8() => {}
            never = keep_reserved(&member, token.as_deref()) => match never {},
        }
    }
    member.lock().sent -= 1;
    renew(&member, token.as_deref()?, Duration::ZERO).await.map(drop)
}

async fn reply(hook: &mut HookStream, answer: &Answer) -> Option<()> {
    hook.write_all(format!("{}\n", serde_json::to_string(answer).ok()?).as_bytes()).await.ok()
}

/// Adds one, and returns how many there were. After our restart only the agent knows of some.
fn count_sent(member: &SharedMember) -> u32 {
    let mut member = member.lock();
    let known =
        member.builder.view.as_ref().map_or(0, |view| view.running.saturating_add(view.waiting));
    member.sent += 1;
    known.max(member.sent - 1)
}

/// The builder with the shortest line that an overdue build may join.
async fn shortest_line(
    members: &[SharedMember],
    booking: &Booking,
    tolerance: u32,
) -> Option<SharedMember> {
    let now = host::now();
    let line_length = |member: &SharedMember| {
        let member = member.lock();
        let is_open = member.last_queued.is_none_or(|then| now >= then + QUEUEING_INTERVAL)
            && member.builder.may_queue(&booking.needs, tolerance);
        member.builder.view.as_ref().ok().filter(|_| is_open).map(|view| view.waiting)
    };
    let open = members.iter().filter_map(|member| Some((line_length(member)?, member)));
    let mut open: Vec<(u32, &SharedMember)> = open.collect();
    open.sort_by_key(|(length, _)| *length);
    for (_, member) in open {
        let Some(client) = member.lock().client.clone() else { continue };
        // Only its agent knows its rules.
        let verdict = timeout(ANSWER_TIMEOUT, client.fits(booking)).await;
        if matches!(verdict, Ok(Ok(Verdict::Now | Verdict::Later(_)))) {
            member.lock().last_queued = Some(now);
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
    let client = member.lock().client.clone()?;
    let renewal = client.call(|agent| agent.renew(token, lifetime.as_millis() as u32));
    timeout(ANSWER_TIMEOUT, renewal).await.ok()?.ok()
}
