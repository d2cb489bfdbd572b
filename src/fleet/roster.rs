//! The builders that are being followed, and asking them for room.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use governor::text::{join, label};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::builder::Fit;
use super::link::{self, ANSWER_TIMEOUT};
use super::menu::Totals;
use super::{Builder, Machine};
use crate::agent::{Booking, Verdict};
use crate::dbus::{Client, Refusal};
use crate::host::lock;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(15);
const REASONS_SHOWN: usize = 4;

pub(super) struct Member {
    pub builder: Builder,
    /// Rises whenever `builder` changes. It is 0 until the first attempt has had an outcome.
    pub version: u64,
    pub client: Option<Client>,
    /// Our builds there, on their way or running.
    pub sent: u32,
    /// When a build was last sent to wait in its line.
    pub last_queued: Option<Duration>,
}

#[derive(Clone)]
pub(super) struct SharedMember(Arc<Mutex<Member>>);

impl SharedMember {
    pub fn lock(&self) -> MutexGuard<'_, Member> {
        lock(&self.0)
    }

    pub fn uri(&self) -> String {
        self.lock().builder.machine.uri.clone()
    }

    pub fn is(&self, other: &SharedMember) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Default)]
pub struct Roster {
    /// Each with the task that follows it.
    members: Vec<(SharedMember, JoinSet<()>)>,
    remote_program: String,
    changes: watch::Sender<()>,
}

pub enum NoRoom {
    Now(String),
    /// With what the agents said, if any had to be asked.
    Ever(Option<String>),
}

/// The builder that has room, and the reservation's token if one was made.
type Found<Builder> = Result<(Builder, Option<String>), NoRoom>;

impl Roster {
    pub fn new(remote_program: &str) -> Self {
        Self { remote_program: remote_program.to_owned(), ..Self::default() }
    }

    /// Returns once each of `machines` has answered or failed.
    pub async fn connect(remote_program: &str, machines: Vec<Machine>) -> Result<Self> {
        let mut roster = Self::new(remote_program);
        roster.set_machines(machines, &BTreeMap::new())?;
        let _ = roster.changes().wait_for(|()| roster.is_settled()).await;
        Ok(roster)
    }

    /// Connections to machines that have not changed are kept.
    pub(super) fn set_machines(
        &mut self,
        machines: Vec<Machine>,
        remembered: &BTreeMap<String, Totals>,
    ) -> Result<()> {
        let builders: Vec<Builder> =
            machines.into_iter().map(Builder::new).collect::<Result<_>>()?;
        let mut earlier = std::mem::take(&mut self.members);
        for mut builder in builders {
            let same =
                earlier.iter().position(|(old, _)| old.lock().builder.machine == builder.machine);
            if let Some(index) = same {
                self.members.push(earlier.remove(index));
                continue;
            }
            if let Some(totals) = remembered.get(&builder.machine.uri) {
                let _ = builder.learn_totals(totals.clone());
            }
            let version = builder.address.is_none().into();
            let member = Member { builder, version, client: None, sent: 0, last_queued: None };
            let (member, mut task) = (SharedMember(Arc::new(Mutex::new(member))), JoinSet::new());
            task.spawn(follow(member.clone(), self.remote_program.clone(), self.changes.clone()));
            self.members.push((member, task));
        }
        self.changes.send_replace(());
        Ok(())
    }

    pub(super) fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(super) fn members(&self) -> Vec<SharedMember> {
        self.members.iter().map(|(member, _)| member.clone()).collect()
    }

    pub fn builders(&self) -> Vec<Builder> {
        self.members.iter().map(|(member, _)| member.lock().builder.clone()).collect()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.members.iter().all(|(member, _)| member.lock().version > 0)
    }

    /// Reserves too, if the booking has a lifetime.
    pub async fn pick(&self, system: &str, booking: &Booking) -> Found<String> {
        let mut members = self.members();
        members.retain(|member| {
            let Builder { machine, menu, totals, address, .. } = &member.lock().builder;
            address.is_some()
                && machine.has_system(system, &super::own_system())
                && machine.mandatory.iter().all(|word| booking.needs.contains(word))
                && (totals.is_none() || menu.knows(&booking.needs))
        });
        find_room(&members, booking).await.map(|(member, token)| (member.uri(), token))
    }
}

/// Asks those that seem to have room, the best first, until an agent agrees.
pub(super) async fn find_room(members: &[SharedMember], booking: &Booking) -> Found<SharedMember> {
    let (mut reasons, mut refusals) = (Vec::<String>::new(), Vec::<String>::new());
    let remark =
        |member: &SharedMember, why: &str| format!("{}: {}", label(&member.uri()), label(why));
    let mut candidates: Vec<&SharedMember> = Vec::new();
    for member in members {
        let fit = {
            let member = member.lock();
            member.builder.fit(&booking.needs, member.sent)
        };
        match fit {
            Fit::Now => candidates.push(member),
            Fit::Later(reason) => reasons.push(remark(member, &reason)),
            Fit::Never => {}
        }
    }
    candidates.sort_by(|left, right| match left.is(right) {
        true => std::cmp::Ordering::Equal,
        false => left.lock().builder.rank(&right.lock().builder),
    });
    for member in candidates {
        let Some(client) = member.lock().client.clone() else {
            reasons.push(remark(member, "it does not answer"));
            continue;
        };
        match timeout(ANSWER_TIMEOUT, ask(&client, booking)).await {
            Ok(Ok((Verdict::Now, token))) => return Ok((member.clone(), token)),
            Ok(Ok((Verdict::Later(reason), _))) => reasons.push(remark(member, &reason)),
            Ok(Ok((Verdict::Never(reason), _))) => refusals.push(remark(member, &reason)),
            Ok(Err(refusal)) => reasons.push(remark(member, &refusal.to_string())),
            Err(_) => {
                // `follow` sets the client again at the next answer.
                member.lock().client = None;
                reasons.push(remark(member, "it does not answer"));
            }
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

/// With the token, if a reservation was wanted and made.
async fn ask(client: &Client, booking: &Booking) -> Result<(Verdict, Option<String>), Refusal> {
    let verdict = client.fits(booking).await?;
    if verdict != Verdict::Now || booking.lifetime.is_zero() {
        return Ok((verdict, None));
    }
    Ok((verdict, Some(label(&client.reserve(booking).await?))))
}

async fn follow(member: SharedMember, remote_program: String, changes: watch::Sender<()>) {
    let Builder { address: Some(address), machine, .. } = member.lock().builder.clone() else {
        return;
    };
    let mut pause = FIRST_RETRY;
    loop {
        let update = |client: &Client, view| {
            let mut member = member.lock();
            let before = member.builder.view.clone();
            member.builder.update(view)?;
            member.client = Some(client.clone());
            if before.is_err() {
                info!("{} offers {}", machine.uri, member.builder.menu.offer);
            }
            if before != member.builder.view {
                member.version += 1;
                changes.send_replace(());
            }
            pause = FIRST_RETRY;
            Ok(())
        };
        let Err(error) = link::follow(&address, &remote_program, update).await;
        let problem = label(&format!("{error:#}"));
        {
            let mut member = member.lock();
            if member.builder.view.as_ref().err() != Some(&problem) {
                warn!("{} counts as full: {problem}", machine.uri);
            }
            (member.builder.view, member.client) = (Err(problem), None);
            member.version += 1;
        }
        changes.send_replace(());
        sleep(pause).await;
        pause = LAST_RETRY.min(pause * 2);
    }
}
