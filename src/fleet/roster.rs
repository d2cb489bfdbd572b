//! The builders that are being followed, and asking them for room.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use governor::text::{join, label};
use governor::{Request, Verdict};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Builder;
use super::link::{self, ANSWER_TIMEOUT};
use super::menu::Offers;
use crate::dbus::{Client, Refusal};
use crate::host::lock;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(15);
const REASONS_SHOWN: usize = 4;

pub(super) struct Member {
    pub builder: Builder,
    /// Its lines for Nix, Hydra and Guix, until `builder` changes. Spelling them out is costly.
    pub lines: Option<[String; 3]>,
    /// Whether the first attempt has had an outcome.
    is_settled: bool,
    pub client: Option<Client>,
    /// Our builds there, on their way or running.
    pub sent: u32,
    /// When a build was last sent to wait in its line.
    pub last_queued: Option<Duration>,
}

pub(super) type SharedMember = Arc<Mutex<Member>>;

#[derive(Default)]
pub struct Roster {
    /// Each with the task that follows it.
    members: Vec<(SharedMember, JoinSet<()>)>,
    pub(super) changes: watch::Sender<()>,
}

#[derive(Serialize, Deserialize)]
pub enum NoRoom {
    Now(String),
    /// With what the agents said, if any had to be asked.
    Ever(Option<String>),
}

/// The builder that has room, and the reservation's token if one was made.
type Found<Builder> = Result<(Builder, Option<String>), NoRoom>;

impl Roster {
    /// Returns once each of `builders` has answered or failed.
    pub async fn connect(builders: Vec<Builder>, remote_program: &str) -> Self {
        let mut roster = Self::default();
        roster.follow(builders, remote_program, &Offers::new());
        let _ = roster.changes.subscribe().wait_for(|()| roster.is_settled()).await;
        roster
    }

    /// Connections to machines that have not changed are kept.
    pub(super) fn follow(&mut self, builders: Vec<Builder>, program: &str, remembered: &Offers) {
        let mut earlier = std::mem::take(&mut self.members);
        for mut builder in builders {
            let is_same = |old: &SharedMember| lock(old).builder.machine == builder.machine;
            if let Some(index) = earlier.iter().position(|(old, _)| is_same(old)) {
                self.members.push(earlier.remove(index));
                continue;
            }
            if let Some(totals) = remembered.get(&builder.machine.uri) {
                let _ = builder.learn_totals(totals.clone());
            }
            let is_settled = builder.address.is_none();
            let member = Member {
                builder,
                is_settled,
                lines: None,
                client: None,
                sent: 0,
                last_queued: None,
            };
            let (member, mut task) = (Arc::new(Mutex::new(member)), JoinSet::new());
            task.spawn(stay_connected(member.clone(), program.to_owned(), self.changes.clone()));
            self.members.push((member, task));
        }
        self.changes.send_replace(());
    }

    pub(super) fn members(&self) -> Vec<SharedMember> {
        self.members.iter().map(|(member, _)| member.clone()).collect()
    }

    pub fn builders(&self) -> Vec<Builder> {
        self.members.iter().map(|(member, _)| lock(member).builder.clone()).collect()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.members.iter().all(|(member, _)| lock(member).is_settled)
    }

    /// Reserves too, if the request has a lifetime.
    pub async fn pick(&self, system: &str, request: &Request) -> Found<String> {
        let mut members = self.members();
        members.retain(|member| {
            let Builder { machine, menu, totals, address, .. } = &lock(member).builder;
            address.is_some()
                && machine.has_system(system, &super::own_system())
                && machine.mandatory.iter().all(|word| request.needs.contains(word))
                && (totals.is_none() || menu.knows(&request.needs))
        });
        find_room(&members, request).await.map(|(member, token)| (uri_of(&member), token))
    }
}

pub(super) fn uri_of(member: &SharedMember) -> String {
    lock(member).builder.machine.uri.clone()
}

/// Asks those that seem to have room, the best first, until an agent agrees.
pub(super) async fn find_room(members: &[SharedMember], request: &Request) -> Found<SharedMember> {
    let (mut reasons, mut refusals, mut candidates) = (Vec::new(), Vec::new(), Vec::new());
    let remark = |uri: &str, why: &str| format!("{}: {}", label(uri), label(why));
    for member in members {
        let Member { builder, sent, .. } = &*lock(member);
        match builder.fit(&request.needs, *sent) {
            Verdict::Now => candidates.push(member),
            Verdict::Later(why) => reasons.push(remark(&builder.machine.uri, &why)),
            Verdict::Never(_) => {}
        }
    }
    candidates.sort_by_cached_key(|member| lock(member).builder.rank());
    for member in candidates {
        let silent = (Verdict::Later("it does not answer".to_owned()), None);
        match ask(member, request).await.unwrap_or(silent) {
            (Verdict::Now, token) => return Ok((member.clone(), token)),
            (Verdict::Later(why), _) => reasons.push(remark(&uri_of(member), &why)),
            (Verdict::Never(why), _) => refusals.push(remark(&uri_of(member), &why)),
        }
    }
    Err(summary(&reasons).map_or_else(|| NoRoom::Ever(summary(&refusals)), NoRoom::Now))
}

fn summary(remarks: &[String]) -> Option<String> {
    let shown = join(remarks.iter().take(REASONS_SHOWN), "; ");
    match remarks.len().saturating_sub(REASONS_SHOWN) {
        _ if remarks.is_empty() => None,
        0 => Some(shown),
        more => Some(format!("{shown}; and {more} more")),
    }
}

/// With the token, if a reservation was wanted and made. Nothing, if it does not answer.
async fn ask(member: &SharedMember, request: &Request) -> Option<(Verdict, Option<String>)> {
    let client = lock(member).client.clone()?;
    let answer = timeout(ANSWER_TIMEOUT, async {
        let verdict = client.fits(request).await?;
        let reserves = verdict == Verdict::Now && !request.lifetime.is_zero();
        Ok((verdict, if reserves { Some(label(&client.reserve(request).await?)) } else { None }))
    });
    // `stay_connected` sets the client again at the next answer.
    let answer = answer.await.inspect_err(|_| lock(member).client = None).ok()?;
    Some(answer.unwrap_or_else(|refusal: Refusal| (Verdict::Later(refusal.to_string()), None)))
}

async fn stay_connected(member: SharedMember, program: String, changes: watch::Sender<()>) {
    let Builder { address, machine, .. } = lock(&member).builder.clone();
    let Some(address) = address else { return };
    let announce = |member: &mut Member| {
        (member.lines, member.is_settled) = (None, true);
        changes.send_replace(());
    };
    let mut pause = FIRST_RETRY;
    loop {
        let update = |client: &Client, view| {
            let member = &mut lock(&member);
            let before = member.builder.view.clone();
            member.builder.update(view)?;
            member.client = Some(client.clone());
            if before.is_err() {
                info!("{} offers {}", machine.uri, member.builder.menu.offer);
            }
            if before != member.builder.view {
                announce(member);
            }
            pause = FIRST_RETRY;
            Ok(())
        };
        let Err(error) = link::follow(&address, &program, update).await;
        let problem = label(&format!("{error:#}"));
        {
            let member = &mut lock(&member);
            if member.builder.view.as_ref().err() != Some(&problem) {
                warn!("{} counts as full: {problem}", machine.uri);
            }
            (member.builder.view, member.client) = (Err(problem), None);
            announce(member);
        }
        sleep(pause).await;
        pause = LAST_RETRY.min(pause * 2);
    }
}
