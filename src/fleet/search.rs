//! Finding the builder for one build, by asking their agents in turn.

use governor::dispatch::{Candidate, Size, shortlist};
use governor::text::{at_most, join, label};
use governor::{Request, Verdict};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::link::ANSWER_TIMEOUT;
use super::roster::{Member, SharedMember, uri_of};
use crate::daemon::NIX;
use crate::dbus::Refusal;
use crate::host::{self, lock};

const REASONS_SHOWN: usize = 4;

#[derive(Serialize, Deserialize)]
pub enum NoRoom {
    Now(String),
    /// With what the agents said, if any had to be asked.
    Ever(Option<String>),
}

pub(super) struct Found {
    pub member: SharedMember,
    /// Of the reservation, if one was made.
    pub token: Option<String>,
    pub why: String,
}

/// The builders that could take a build some time.
#[derive(Default)]
pub(super) struct Sifted {
    /// The best first.
    suited: Vec<SharedMember>,
    lines: Vec<SharedMember>,
    is_by_history: bool,
    /// Those that history rules out, each with a remark, and remarks on those that are silent.
    unsuited: Vec<(SharedMember, String)>,
    silent: Vec<String>,
}

pub(super) fn sift(
    members: &[SharedMember],
    request: &Request,
    size: Size,
    tolerance: u32,
) -> Sifted {
    let mut sifted = Sifted { is_by_history: size.cpu_time.is_some(), ..Sifted::default() };
    let (mut heard, mut candidates) = (Vec::<&SharedMember>::new(), Vec::<Candidate>::new());
    for member in members {
        let Member { builder, sent, .. } = &*lock(member);
        match (builder.fit(&request.needs, sent.builds), builder.view_for(&NIX)) {
            (Verdict::Never(_), _) => {}
            (_, Err(why)) => sifted.silent.push(remark(&builder.machine.uri, &why)),
            (_, Ok(view)) => {
                candidates.push(Candidate::new(view, builder.speed(), builder.most_jobs(), *sent));
                heard.push(member);
            }
        }
    }
    let declares_amounts = request.needs.iter().any(|word| word.contains([':', '=']));
    let list = shortlist(&candidates, Size { declares_amounts, ..size }, tolerance, host::now());
    sifted.lines = list.lines.into_iter().map(|index| heard[index].clone()).collect();
    sifted.suited = list.suited.into_iter().map(|index| heard[index].clone()).collect();
    for (index, why) in list.unsuited {
        let why = remark(&uri_of(heard[index]), &why.to_string());
        sifted.unsuited.push((heard[index].clone(), why));
    }
    sifted
}

/// Asks those that seem to have room, until an agent agrees.
pub(super) async fn find_room(sifted: &Sifted, request: &Request) -> Result<Found, NoRoom> {
    let (mut reasons, mut refusals) = (Vec::<String>::new(), Vec::<String>::new());
    let unsuited = Vec::from_iter(sifted.unsuited.iter().map(|(_, why)| why.clone()));
    for (index, member) in
        sifted.suited.iter().chain(sifted.unsuited.iter().map(|it| &it.0)).enumerate()
    {
        // Unsuited builders are asked only if each suited one has refused for good, as a rule can
        // make its agent do.
        if index == sifted.suited.len() && !reasons.is_empty() {
            break;
        }
        let seeming = {
            let Member { builder, sent, .. } = &*lock(member);
            builder.fit(&request.needs, sent.builds)
        };
        let answer = if seeming == Verdict::Now {
            ask(member, request).await
        } else {
            Some((seeming, None))
        };
        match answer.unwrap_or((Verdict::Later("it does not answer".to_owned()), None)) {
            (Verdict::Now, token) => {
                let by = if sifted.is_by_history { "its history" } else { "speed and load" };
                let others =
                    summary(&[reasons, refusals, unsuited, sifted.silent.clone()].concat());
                let others = others.map(|others| format!(" ({others})")).unwrap_or_default();
                let why = format!("it is the best by {by} that has room{others}");
                return Ok(Found { member: member.clone(), token, why });
            }
            (Verdict::Later(why), _) => reasons.push(remark(&uri_of(member), &why)),
            (Verdict::Never(why), _) => refusals.push(remark(&uri_of(member), &why)),
        }
    }
    reasons.extend_from_slice(&sifted.silent);
    match summary(&[&reasons[..], &unsuited].concat()).filter(|_| !reasons.is_empty()) {
        Some(why) => Err(NoRoom::Now(why)),
        None => Err(NoRoom::Ever(summary(&refusals))),
    }
}

/// The builder with the shortest line that an overdue build may join.
pub(super) async fn shortest_line(sifted: &Sifted, request: &Request) -> Option<Found> {
    for member in sifted.lines.iter().filter(|it| lock(it).builder.may_queue(&request.needs)) {
        let Some(client) = lock(member).client.clone() else { continue };
        // Only its agent knows its rules.
        let verdict = timeout(ANSWER_TIMEOUT, client.fits(request)).await;
        if matches!(verdict, Ok(Ok(Verdict::Now | Verdict::Later(_)))) {
            lock(member).sent.last_queued = Some(host::now());
            let why = "none has had room for long, and its line is the shortest".to_owned();
            return Some(Found { member: member.clone(), token: None, why });
        }
    }
    None
}

fn remark(uri: &str, why: &str) -> String {
    format!("{}: {}", label(uri), label(why))
}

fn summary(remarks: &[String]) -> Option<String> {
    (!remarks.is_empty()).then(|| join(at_most(REASONS_SHOWN, remarks.iter().cloned()), "; "))
}

/// With the token, if a reservation was wanted and made. Nothing, if it does not answer.
async fn ask(member: &SharedMember, request: &Request) -> Option<(Verdict, Option<String>)> {
    let client = lock(member).client.clone()?;
    let answer = timeout(ANSWER_TIMEOUT, async {
        let verdict = client.fits(request).await?;
        let reserves = verdict == Verdict::Now && !request.lifetime.is_zero();
        Ok((verdict, if reserves { Some(label(&client.reserve(request).await?)) } else { None }))
    });
    // The roster sets the client again at the next answer.
    let answer = answer.await.inspect_err(|_| lock(member).client = None).ok()?;
    Some(answer.unwrap_or_else(|refusal: Refusal| (Verdict::Later(refusal.to_string()), None)))
}
