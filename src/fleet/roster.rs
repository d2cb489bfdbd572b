//! The builders that are being followed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::bail;
use governor::Request;
use governor::dispatch::{Backlog, Size};
use governor::text::label;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{info, warn};

use super::Builder;
use super::link::{self, Report};
use super::menu::Offers;
use super::search::{NoRoom, find_room, sift};
use super::sharing::Sharing;
use crate::dbus::Client;
use crate::host::lock;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(15);

pub(super) struct Member {
    pub builder: Builder,
    /// Its lines for Nix, Hydra and Guix, until `builder` changes. Spelling them out is costly.
    pub lines: Option<[String; 3]>,
    /// Whether the first attempt has had an outcome.
    is_settled: bool,
    pub client: Option<Client>,
    /// Our builds there, on their way or running.
    pub sent: Backlog,
}

pub(super) type SharedMember = Arc<Mutex<Member>>;

#[derive(Default)]
pub struct Roster {
    /// Each with the task that follows it.
    members: Vec<(SharedMember, JoinSet<()>)>,
    pub(super) changes: watch::Sender<()>,
    pub(super) sharing: Option<Arc<Sharing>>,
}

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
            let member =
                Member { builder, is_settled, lines: None, client: None, sent: Backlog::default() };
            let (member, mut task) = (Arc::new(Mutex::new(member)), JoinSet::new());
            let (changes, sharing) = (self.changes.clone(), self.sharing.clone());
            task.spawn(stay_connected(member.clone(), program.to_owned(), changes, sharing));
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

    /// A URI, and a reservation's token if the request has a lifetime.
    pub async fn pick(
        &self,
        system: &str,
        request: &Request,
    ) -> Result<(String, Option<String>), NoRoom> {
        let mut members = self.members();
        members.retain(|member| {
            let Builder { machine, menu, totals, address, .. } = &lock(member).builder;
            address.is_some()
                && machine.has_system(system, &super::own_system())
                && machine.mandatory.iter().all(|word| request.needs.contains(word))
                && (totals.is_none() || menu.knows(&request.needs))
        });
        let found = find_room(&sift(&members, request, Size::default(), 0), request).await?;
        Ok((uri_of(&found.member), found.token))
    }
}

pub(super) fn uri_of(member: &SharedMember) -> String {
    lock(member).builder.machine.uri.clone()
}

async fn stay_connected(
    member: SharedMember,
    program: String,
    changes: watch::Sender<()>,
    sharing: Option<Arc<Sharing>>,
) {
    let Builder { address, machine, .. } = lock(&member).builder.clone();
    let Some(address) = address else { return };
    let announce = |member: &mut Member| {
        (member.lines, member.is_settled) = (None, true);
        changes.send_replace(());
    };
    let mut pause = FIRST_RETRY;
    loop {
        let update = |client: &Client, Report { view, of_nix, denial }| {
            let member = &mut lock(&member);
            let (before, totals) = (member.builder.view.clone(), member.builder.totals.clone());
            member.builder.update(view, of_nix)?;
            // The features are kept even so. Nix then asks about builds for this machine, and their
            // logs get the reason.
            if let Some(why) = denial {
                member.builder.view = before;
                bail!("its ssh user may not reserve: {why}");
            }
            member.client = Some(client.clone());
            if before.is_err() {
                info!("{} offers {}", machine.uri, member.builder.menu.offer);
            }
            if before != member.builder.view || totals != member.builder.totals {
                announce(member);
            }
            pause = FIRST_RETRY;
            Ok(())
        };
        let sharing = sharing.as_deref().map(|sharing| (sharing, machine.uri.as_str()));
        let Err(error) = link::follow(&address, &program, update, sharing).await;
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
