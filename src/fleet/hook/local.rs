//! Whether a build that this host could do is left to it now, or postponed.
//!
//! Nix asks about all its ready builds before it starts any, so the agent's answer alone would let
//! every one through. A build that fits therefore gets a short reservation, and one that is let
//! through to wait is counted here until the agent can know of it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use super::wire::Attempt;
use crate::agent::{Booking, Verdict};
use crate::dbus::Client;
use crate::fleet::patience::Patience;
use crate::host;

/// Nix reads no build's log while it waits for us.
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);
/// For a sandbox to reach the agent. A build that is let through may yet find no job slot, so its
/// reservation is never renewed: it could keep the room from builds that are waiting already.
const ARRIVAL: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq)]
enum Outlook {
    Starts,
    /// With the length of the agent's line.
    Waits {
        why: String,
        line: u32,
    },
    Never,
}

pub struct Local {
    agent: Option<PathBuf>,
    max_jobs: u32,
    max_waiting: u32,
    patience: Patience,
    /// When each build was let through, and whether it was to wait.
    on_their_way: HashMap<String, (Duration, bool)>,
}

impl Local {
    /// Unless `max_waiting` says otherwise, half of the client's slots stay for builds that can run.
    pub fn new(agent: Option<PathBuf>, max_jobs: u32, max_waiting: Option<u32>) -> Self {
        Self {
            agent,
            max_jobs,
            max_waiting: max_waiting.unwrap_or(max_jobs.div_ceil(2)),
            patience: Patience::default(),
            on_their_way: HashMap::new(),
        }
    }

    /// `remote` is why the remote machines that could take it do not now.
    pub async fn reason_to_postpone(
        &mut self,
        attempt: &Attempt,
        remote: Option<String>,
    ) -> Option<String> {
        let now = host::now();
        self.on_their_way.retain(|_, (since, _)| now < *since + ARRIVAL);
        if self.on_their_way.contains_key(&attempt.derivation) {
            return None;
        }
        let asked = tokio::time::timeout(AGENT_TIMEOUT, self.ask_agent(attempt)).await;
        // One that hangs is not waited for again.
        self.agent.take_if(|_| asked.is_err());
        self.decide(&attempt.derivation, asked.ok()??, remote, now)
    }

    fn decide(
        &mut self,
        build: &str,
        outlook: Outlook,
        remote: Option<String>,
        now: Duration,
    ) -> Option<String> {
        let waits = match outlook {
            Outlook::Never => return remote,
            Outlook::Starts => false,
            Outlook::Waits { why, line } => {
                let unseen = self.on_their_way.values().filter(|(_, waits)| *waits).count();
                let line = line.saturating_add(unseen as u32);
                let tolerance = self.patience.tolerance(build, now);
                match remote {
                    // While another machine may yet take it, it does not bind itself to this one.
                    Some(remote) if line >= tolerance => {
                        return Some(format!("{remote}; here: {why}"));
                    }
                    None if line >= self.max_waiting.saturating_add(tolerance) => {
                        return Some(format!("it would be {why}, and would idle in a job slot"));
                    }
                    _ => true,
                }
            }
        };
        self.on_their_way.insert(build.to_owned(), (now, waits));
        None
    }

    async fn ask_agent(&self, attempt: &Attempt) -> Option<Outlook> {
        let agent = Client::connect(self.agent.as_ref()?).await.ok()?;
        let (hash, name) = attempt.hash_and_name();
        let booking = Booking {
            needs: attempt.features.clone(),
            lifetime: ARRIVAL,
            name: Some(name.to_owned()),
            key: Some(hash.to_owned()),
            is_derivation: true,
        };
        Some(match agent.fits(&booking).await.ok()? {
            Verdict::Now => {
                // Nix cannot start more than it has slots for.
                if self.on_their_way.len() < self.max_jobs as usize {
                    let _ = agent.reserve(&booking).await;
                }
                Outlook::Starts
            }
            Verdict::Later(why) => Outlook::Waits { why, line: agent.host().await.ok()?.waiting },
            Verdict::Never(_) => Outlook::Never,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn waits(line: u32) -> Outlook {
        Outlook::Waits { why: "waiting".to_owned(), line }
    }

    #[test]
    fn a_build_waits_for_any_machine_before_it_waits_for_this_one() {
        let mut local = Local::new(None, 8, None);
        let mut postponed = |outlook, seconds| {
            let busy = Some("full".to_owned());
            local.decide("a", outlook, busy, Duration::from_secs(seconds))
        };
        assert_eq!(postponed(Outlook::Never, 0).unwrap(), "full");
        assert_eq!(postponed(waits(0), 0).unwrap(), "full; here: waiting");
        assert_eq!(postponed(waits(0), 60), None);
        assert_eq!(postponed(Outlook::Starts, 61), None);
    }

    proptest! {
        #![proptest_config(governor::seeded(128))]

        #[test]
        fn one_round_of_questions_gives_waiters_half_the_slots(slots in 1..40u32, line in 0..30u32) {
            let mut local = Local::new(None, slots, None);
            let let_through = (0..50)
                .filter(|build| local.decide(&build.to_string(), waits(line), None, Duration::ZERO).is_none())
                .count();
            prop_assert_eq!(let_through as u32, slots.div_ceil(2).saturating_sub(line));
            prop_assert_eq!(local.decide("fits", Outlook::Starts, None, Duration::ZERO), None);
        }
    }
}
