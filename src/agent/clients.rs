//! What clients ask of the agent, and who may ask it.

use std::os::fd::{AsFd, OwnedFd};

use governor::feature::Needs;
use governor::scheduler::{Id, Request};
use governor::text::label;
use nix::unistd::Group;

use super::daemon_limits::DaemonLimits;
use super::learning::Petition;
use super::{Agent, Source};
use crate::history::{Key, package_of};
use crate::host::{self, Process};

/// Of all clients together. Each costs a few descriptors, and sandboxes must still get theirs.
const MAX_REQUESTS: usize = 50_000;

/// As the kernel or the bus reports it.
#[derive(Clone, Debug)]
pub struct Caller {
    pub uid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Denial {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("can never run here: {0}")]
    Never(String),
    #[error("{0}")]
    Busy(String),
    #[error("there is no grant {0}")]
    NoSuchGrant(Id),
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, Default)]
pub struct Acquisition {
    pub needs: Vec<String>,
    /// Amounts to wait for, which never refuse or cap it.
    pub hints: Vec<String>,
    pub name: Option<String>,
    pub pidfd: Option<OwnedFd>,
    /// A group to be inside from start to end.
    pub group: Option<String>,
    pub reservation: Option<String>,
    pub must_not_wait: bool,
    /// Whether its name is no guide to its size.
    pub must_not_learn: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Now,
    Later(String),
    Never(String),
}

impl Caller {
    /// Root, or whoever runs an agent that is not root's.
    pub fn is_operator(&self) -> bool {
        self.uid == 0 || self.uid == rustix::process::geteuid().as_raw()
    }

    pub(super) fn may_steer(&self, owner: Option<u32>) -> Result<(), Denial> {
        if self.is_operator() || owner == Some(self.uid) {
            return Ok(());
        }
        Err(Denial::Forbidden("only root may steer what is not its own".to_owned()))
    }
}

impl From<std::io::Error> for Denial {
    fn from(error: std::io::Error) -> Self {
        Denial::Failed(error.to_string())
    }
}

impl Agent {
    pub fn fits(&mut self, words: &[String]) -> Result<Verdict, Denial> {
        let petition = Petition { needs: self.parse(words)?, ..Petition::default() };
        let request =
            self.request_for(&petition, self.settings.config.apply_rules("", &petition.needs));
        Ok(self.judge(&request))
    }

    pub fn acquire(&mut self, caller: &Caller, wish: Acquisition) -> Result<(Id, OwnedFd), Denial> {
        self.may_acquire(caller)?;
        let name = label(wish.name.as_deref().unwrap_or("unnamed"));
        let declared = self.add_hints(self.parse(&wish.needs)?, &wish.hints);
        let mut needs = self.settings.config.apply_rules(&name, &declared);
        if let Some(group) = &wish.group {
            let undeclared = || {
                Denial::Invalid(format!(
                    "there is no group `{0}` in its needs; ask for one, as in {0}.gpu:1",
                    label(group)
                ))
            };
            needs = needs.always_inside(group).ok_or_else(undeclared)?;
        }
        let process = wish.pidfd.map(|pidfd| own_process(caller, &pidfd)).transpose()?;
        if let Some(parent) =
            process.as_ref().and_then(|process| self.site.tree.build_of(process.pid()))
        {
            return self.draw_on(parent, &needs);
        }
        self.check_room_for_request(caller)?;
        if process.as_ref().is_some_and(|process| self.is_tracked(process.pid())) {
            return Err(Denial::Invalid("that process is waiting for a grant already".to_owned()));
        }
        let package = (wish.name.is_some() && !wish.must_not_learn).then(|| package_of(&name));
        let petition = Petition {
            name: name.clone(),
            needs: declared,
            user: caller.uid,
            key: package
                .as_ref()
                .map(|package| Key::new(Source::Client.name(), caller.uid, package)),
            only_counts: process.is_none(),
        };
        let mut request = self.request_for(&petition, needs);
        let limits = process.as_ref().map(|it| DaemonLimits::of_command(it, &self.site.tree));
        let daemon_limits = limits.transpose()?.unwrap_or_default();
        daemon_limits.add_to(&mut request, &self.site.tree);
        super::hints::raise_estimate(&mut request, &wish.hints);
        let reservation = match &wish.reservation {
            Some(token) => self.reservation_with_token(token),
            None => self.reservation_named(&name, &request, Some(caller)),
        };
        let is_covered =
            reservation.is_some_and(|reservation| self.scheduler.covers(reservation, &request));
        self.insist(&request, wish.must_not_wait && !is_covered)?;

        let mut record = self.new_record(name, Source::Client, caller.uid);
        let id = record.id;
        (record.request, record.package) = (Some(request), package);
        record.daemon_limits = daemon_limits;
        record.process = process.as_ref().map(Process::identity).transpose()?;
        self.track(record, process);
        let lease = self.issue_lease(id).inspect_err(|_| self.end(id))?;
        self.submit(id, reservation);
        reservation.into_iter().for_each(|claimed| self.end(claimed));
        Ok((id, lease))
    }

    pub(super) fn may_acquire(&self, caller: &Caller) -> Result<(), Denial> {
        let name = &self.settings.config.acquire_group;
        let is_member = || {
            Group::from_name(name)
                .ok()
                .flatten()
                .is_some_and(|group| caller.groups.contains(&group.gid.as_raw()))
        };
        let is_listed = || {
            host::uids_of(
                self.settings.config.acquire_users.iter().chain(&self.settings.users.acquirers),
            )
            .contains(&caller.uid)
        };
        if caller.is_operator() || is_member() || is_listed() {
            return Ok(());
        }
        Err(Denial::Forbidden(format!(
            "only root and the group `{name}` may acquire; join that group, and log in again"
        )))
    }

    /// How many requests `caller` may have at once.
    pub fn requests_allowed(&self, caller: &Caller) -> usize {
        self.may_acquire(caller).map_or(0, |()| self.settings.config.max_requests)
    }

    pub(super) fn check_room_for_request(&self, caller: &Caller) -> Result<(), Denial> {
        let most = self.settings.config.max_requests;
        let of_clients =
            || self.builds.values().map(|build| &build.record).filter(|it| !it.source.is_sandbox());
        if self.builds.len() >= most
            && of_clients().filter(|it| it.uid == caller.uid).count() >= most
        {
            Err(Denial::Busy(format!(
                "this user has {most} requests already; let some end, or raise `max_requests`"
            )))
        } else if self.builds.len() >= MAX_REQUESTS {
            Err(Denial::Busy(format!("the host has {MAX_REQUESTS} requests already; let some end")))
        } else {
            Ok(())
        }
    }

    pub(super) fn parse(&self, words: &[String]) -> Result<Needs, Denial> {
        Needs::parse(words, &self.settings.config.groups)
            .map_err(|error| Denial::Invalid(error.to_string()))
    }

    /// What keeps a new request out, though the configuration offers it.
    pub(super) fn obstacle_to(&self, needs: &Needs) -> Option<String> {
        let obstacle = self.inventory.obstacle_to(needs).or_else(|| self.beyond_set_offer(needs));
        obstacle.filter(|_| !self.settings.config.observe_only)
    }

    pub(super) fn judge(&mut self, request: &Request) -> Verdict {
        if let Some(obstacle) = self.obstacle_to(&request.needs) {
            return Verdict::Never(obstacle);
        }
        self.observe();
        match self.scheduler.forecast(request.clone()) {
            Ok(None) => Verdict::Now,
            // A dispatcher asks for all of its users, and prints the answer in their logs.
            Ok(Some(wait)) => Verdict::Later(self.describe_wait(&wait, None, None)),
            Err(misfit) => Verdict::Never(misfit.to_string()),
        }
    }

    pub(super) fn insist(&mut self, request: &Request, must_not_wait: bool) -> Result<(), Denial> {
        match self.judge(request) {
            Verdict::Never(why) => Err(Denial::Never(why)),
            Verdict::Later(why) if must_not_wait => {
                Err(Denial::Busy(format!("no capacity now: it would be {why}")))
            }
            _ => Ok(()),
        }
    }
}

fn own_process(caller: &Caller, pidfd: &OwnedFd) -> Result<Process, Denial> {
    let process = Process::from_pidfd(pidfd.as_fd())
        .map_err(|error| Denial::Invalid(format!("the option `pidfd` is wrong: {error}")))?;
    let status = process.status()?;
    if caller.uid != 0 && [status.ruid, status.euid, status.suid] != [caller.uid; 3] {
        return Err(Denial::Forbidden(
            "the option `pidfd` names another user's process".to_owned(),
        ));
    }
    if [1, std::process::id()].contains(&process.pid()) {
        return Err(Denial::Invalid(
            "the option `pidfd` names init or the agent itself".to_owned(),
        ));
    }
    Ok(process)
}
