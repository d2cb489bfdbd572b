//! Whether a build that this host could do is left to it now, or postponed.
//!
//! Nix asks about all its ready builds before it starts any, so the agent's answer alone would let
//! every one through. A build that fits therefore gets a short reservation, and one that is let
//! through to wait is counted here until the agent can know of it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use governor::Verdict;
use governor::dispatch::Patience;

use super::wire::Attempt;
use crate::dbus::Client;
use crate::host;

/// Nix reads no build's log while it waits for us.
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a sandbox is given to reach the agent. A build that is let through may yet find no job
/// slot, so its reservation is never renewed: it could keep the room from builds that are waiting
/// already.
const ARRIVAL: Duration = Duration::from_secs(3);

/// The agent's verdict, and the length of its line if the build would wait.
type Outlook = (Verdict, u32);

#[derive(Default)]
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
        let max_waiting = max_waiting.unwrap_or(max_jobs.div_ceil(2));
        Self { agent, max_jobs, max_waiting, ..Self::default() }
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
        // An agent that hangs is not asked again.
        self.agent.take_if(|_| asked.is_err());
        self.decide(&attempt.derivation, asked.ok()??, remote, now)
    }

    fn decide(
        &mut self,
        build: &str,
        (verdict, line): Outlook,
        remote: Option<String>,
        now: Duration,
    ) -> Option<String> {
        if let Verdict::Never(_) = verdict {
            return remote;
        }
        if let Verdict::Later(why) = &verdict {
            let unseen = self.on_their_way.values().filter(|(_, waits)| *waits).count();
            let line = line.saturating_add(unseen as u32);
            let tolerance = self.patience.tolerance(build, now);
            match remote {
                // While another machine may yet take it, it does not bind itself to this one.
                Some(remote) if line >= tolerance => return Some(format!("{remote}; here: {why}")),
                None if line >= self.max_waiting.saturating_add(tolerance) => {
                    return Some(format!("it would be {why}, and would idle in a job slot"));
                }
                _ => {}
            }
        }
        self.on_their_way.insert(build.to_owned(), (now, verdict != Verdict::Now));
        None
    }

    async fn ask_agent(&self, attempt: &Attempt) -> Option<Outlook> {
        let agent = Client::connect(self.agent.as_ref()?).await.ok()?;
        let request = attempt.request(ARRIVAL);
        let verdict = agent.fits(&request).await.ok()?;
        match verdict {
            Verdict::Later(_) => return Some((verdict, agent.host().await.ok()?.waiting)),
            // Nix cannot start more than it has slots for.
            Verdict::Now if self.on_their_way.len() < self.max_jobs as usize => {
                let _ = agent.reserve(&request).await;
            }
            _ => {}
        }
        Some((verdict, 0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn waits(line: u32) -> Outlook {
        (Verdict::Later("waiting".to_owned()), line)
    }

    #[test]
    fn a_build_waits_for_any_machine_before_it_waits_for_this_one() {
        let mut local = Local::new(None, 8, None);
        let mut postponed = |outlook, seconds| {
            let busy = Some("full".to_owned());
            local.decide("a", outlook, busy, Duration::from_secs(seconds))
        };
        assert_eq!(postponed((Verdict::Never(String::new()), 0), 0).unwrap(), "full");
        assert_eq!(postponed(waits(0), 0).unwrap(), "full; here: waiting");
        assert_eq!(postponed(waits(0), 60), None);
        assert_eq!(postponed((Verdict::Now, 0), 61), None);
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
            prop_assert_eq!(local.decide("fits", (Verdict::Now, 0), None, Duration::ZERO), None);
        }
    }
}
