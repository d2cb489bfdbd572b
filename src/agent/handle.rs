//! How D-Bus and the metrics server reach the agent. They change things by sending a `Command` to
//! the loop, and read the governor directly, under a lock.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use governor::feature::Feature;
use governor::{Caller, Command, Denial, Governor, GrantView, Id, Issued, Reply, Request, Status};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use super::subscribers::Subscribers;
use crate::daemon::{self, Nix};
use crate::enforcer::Order;
use crate::history::History;
use crate::host::{self, Credentials, ask};
use crate::message::{Message, Threads};
use crate::sampler::Task;
use crate::state::{Ids, Paths, lack_of_room};

/// How long a reply waits for open handles to be counted or users to be looked up. After that it is
/// sent without them.
const DETAIL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Handle {
    pub ids: Ids,
    pub(super) shared: Arc<Mutex<Shared>>,
    pub(super) paths: Arc<Paths>,
    pub(super) threads: Threads,
}

/// The loop holds the lock on this only during a step.
pub(super) struct Shared {
    pub governor: Governor,
    pub subscribers: Subscribers,
    pub history: History,
}

impl Handle {
    pub(super) fn lock(&self) -> MutexGuard<'_, Shared> {
        host::lock(&self.shared)
    }

    pub fn look<T>(&self, question: impl FnOnce(&Governor) -> T) -> T {
        question(&self.lock().governor)
    }

    pub fn status(&self) -> Status {
        let mut status = self.look(|governor| governor.status(host::clocks()));
        status.unenforced.extend(lack_of_room(&self.paths));
        status
    }

    /// Adds the handles that each grant has open. Only those with devices have any to count.
    pub async fn count_handles(&self, grants: &mut [GrantView]) {
        let deadline = Instant::now() + DETAIL_PATIENCE;
        for grant in grants.iter_mut().filter(|grant| self.look(|it| it.has_devices(grant.id))) {
            let id = grant.id;
            let count = ask(|reply| self.threads.to_enforcer(Order::CountHandles(id, reply)));
            if let Ok(Ok(handles)) = timeout_at(deadline, count).await {
                grant.handles = handles;
            }
        }
    }

    /// The users besides root whose sandboxes are believed.
    pub async fn daemon_uids(&self) -> Option<Vec<u32>> {
        let names = self.look(|governor| governor.host().config.daemon_users.clone());
        let look_up = (!names.is_empty()).then(|| spawn_blocking(move || host::uids_of(&names)))?;
        timeout(DETAIL_PATIENCE, look_up).await.ok()?.ok()
    }

    pub fn ask_history<T>(&self, question: impl FnOnce(&History) -> T) -> T {
        question(&self.lock().history)
    }

    /// Nix's `system-features`, less those that we count. Only the system's agent serves a daemon.
    pub async fn nix_features(&self) -> Result<Vec<String>, Denial> {
        if *self.paths != Paths::system() || daemon::program("nix").is_none() {
            return Ok(Vec::new());
        }
        let nix = spawn_blocking(Nix::read).await.ok().flatten();
        let nix = nix.ok_or_else(|| Denial::Failed("Nix does not tell its settings".to_owned()))?;
        let host = self.look(|governor| governor.host().clone());
        let (offer, mut words) = (host.offer(), nix.words("system-features"));
        words.retain(|word| !offer.names(&Feature::split(word, &host.config.groups).0.name));
        Ok(words)
    }

    pub async fn identify(&self, credentials: &Credentials) -> Caller {
        let (uid, is_operator) = (credentials.uid, credentials.is_operator());
        let (credentials, host) = (credentials.clone(), self.look(|it| it.host().clone()));
        let look_up = move || credentials.is_acquirer(&host.config);
        let is_acquirer = is_operator || spawn_blocking(look_up).await.unwrap_or(false);
        if is_acquirer {
            self.look_up_user(uid).await;
        }
        Caller { uid, is_operator, is_acquirer }
    }

    async fn look_up_user(&self, uid: u32) {
        let host = self.look(|governor| governor.host().clone());
        if !host.config.allowances.is_empty() {
            let found = spawn_blocking(move || host::identify(uid, &host.config)).await;
            found.into_iter().flatten().for_each(|input| self.threads.tell(input));
        }
    }

    /// Returns once the command has taken effect, and that has been announced.
    pub async fn command(&self, credentials: &Credentials, command: Command) -> Reply {
        let caller = self.identify(credentials).await;
        let call = |reply| Task::AfterSample(Message::Call(caller, Box::new(command), reply));
        let issued =
            ask(|reply| self.threads.to_sampler(call(reply))).await.or(Err(Denial::Stopping))??;
        self.settle().await.map(|()| issued)
    }

    /// Returns the grant and its lease, once the grant is recorded.
    pub async fn acquire(
        &self,
        credentials: &Credentials,
        request: Request,
        pidfd: Option<OwnedFd>,
    ) -> Result<(Id, OwnedFd), Denial> {
        let (caller, id) = (self.identify(credentials).await, self.ids.next());
        self.look(|governor| governor.may_acquire(&caller))?;
        let task = |reply| Task::Acquire(caller, id, Box::new(request), pidfd, reply);
        let (issued, agent) = (ask(|reply| self.threads.to_sampler(task(reply))), self.clone());
        // This task goes on if the client disconnects. It then drops the lease, which ends the
        // grant.
        let lease = tokio::spawn(async move {
            if let Some(Issued::Grant(outer)) =
                issued.await.or(Err(Denial::Stopping))??.filter(|it| *it != Issued::Grant(id))
            {
                return Ok((outer, File::open("/dev/null")?.into()));
            }
            let lease = ask(|reply| agent.threads.to_enforcer(Order::IssueLease(id, reply)));
            agent.settle().await?;
            Ok((id, lease.await.or(Err(Denial::Stopping))??))
        });
        lease.await.or(Err(Denial::Stopping))?
    }

    /// Returns once the governor knows whether the build has ended.
    pub async fn check(&self, id: Id) -> Result<(), Denial> {
        ask(|done| self.threads.to_sampler(Task::Check(id, done))).await.or(Err(Denial::Stopping))
    }

    /// Returns once the enforcer has caught up, and the governor has heard what came of that.
    pub(super) async fn settle(&self) -> Result<(), Denial> {
        ask(|done| self.threads.to_enforcer(Order::Marker(done))).await.or(Err(Denial::Stopping))
    }
}
