//! Nix's `build-hook`. It chooses, and leaves the transfer to Nix's own.
//!
//! A postponed build costs Nix nothing, while one that waits in a sandbox keeps a job slot and a
//! build user. Whatever is missing, be it `fleet serve` or the local agent, Nix behaves as it would
//! without us.

mod local;
mod stock;
mod wire;

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, ValueHint};
use governor::text::{join, label};
use tokio::net::UnixStream;

pub(super) use wire::Attempt;

use super::control::{Answer, ask};
use super::machines::Reader;
use super::{DIRECTORY, Machine, NoRoom};
use local::Local;
use stock::{Reply, StockHook};
use wire::Settings;

/// The machine's max jobs is set this far above what it has been sent. The agent has done the
/// counting, so Nix's hook must find a free slot, but it looks at every one.
const SPARE_SLOTS: u32 = 8;
const MAX_SLOTS: u32 = 4096;
const NIX_INFO_LEVEL: u8 = 3;

#[derive(Debug, Args)]
pub struct Options {
    /// That of `fleet serve`. Where none runs, Nix chooses among its machines
    #[arg(long, default_value = DIRECTORY, value_hint = ValueHint::DirPath)]
    directory: PathBuf,
    /// Postpone a local build that would have to wait, once this many wait at the agent [default: half of Nix's max-jobs]
    #[arg(long, value_name = "COUNT")]
    max_waiting: Option<u32>,
    /// The hook that does the transfer [default: Nix's own]
    #[arg(long, value_name = "PROGRAM", value_hint = ValueHint::ExecutablePath)]
    next: Option<PathBuf>,
    /// Nix adds this
    verbosity: u8,
}

/// Whether a remote machine takes a build.
enum Remote {
    /// With the connection that keeps its reservation.
    Accepted(StockHook, Option<UnixStream>),
    Later(String),
    Never,
}

struct Hook {
    options: Options,
    settings: Settings,
    /// Absent if we cannot read them, and then Nix's hook chooses.
    machines: Option<Vec<Machine>>,
    /// The machines that `fleet serve` does not follow, and the hook of Nix's that knows them.
    stock: Option<(String, StockHook)>,
    explained: HashSet<String>,
}

pub async fn serve(options: Options, agent: Option<PathBuf>) -> Result<ExitCode> {
    let settings = Settings::read(&mut io::stdin()).context("cannot read Nix's settings")?;
    let machines = Reader::new(Ok).setting(&settings.get("builders"));
    let machines =
        machines.inspect_err(|why| say(&format!("{why:#}; Nix chooses the builder"))).ok();
    let max_jobs = settings.get("max-jobs").parse().unwrap_or(1);
    let mut local = Local::new(agent, max_jobs, options.max_waiting);
    let mut hook = Hook { options, settings, machines, stock: None, explained: HashSet::new() };
    while let Some(attempt) = Attempt::read(&mut io::stdin())? {
        let mut wait: Option<String> = match hook.try_remote(&attempt).await {
            Remote::Accepted(stock, _reservation) => {
                drop(hook);
                return Ok(stock.hand_over()?);
            }
            Remote::Later(reason) => Some(reason),
            Remote::Never => None,
        };
        if attempt.has_local_slot && hook.can_build_here(&attempt) {
            wait = local.reason_to_postpone(&attempt, wait).await;
        }
        let name = label(attempt.hash_and_name().1);
        if let Some(reason) = wait.as_ref().filter(|_| hook.explained.insert(attempt.derivation)) {
            say(&format!("{name} is postponed: {reason}"));
        }
        io::stderr().write_all(if wait.is_some() { b"# postpone\n" } else { b"# decline\n" })?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Hook {
    async fn try_remote(&mut self, attempt: &Attempt) -> Remote {
        let (system, all) = (self.settings.get("system"), self.settings.get("builders"));
        let Some(machines) = &self.machines else { return self.leave_to_nix(attempt, all) };
        let takes = |machine: &&Machine| machine.takes(&attempt.system, &system, &attempt.features);
        let mut suitable: Vec<&Machine> = machines.iter().filter(takes).collect();
        if suitable.is_empty() {
            // Nix's hook explains what each machine lacks.
            let is_lost = !machines.is_empty() && !self.can_build_here(attempt);
            return if is_lost { self.leave_to_nix(attempt, all) } else { Remote::Never };
        }
        let (hash, name) = attempt.hash_and_name();
        let mut reasons: Vec<String> = Vec::new();
        let followed = loop {
            let uris: Vec<&str> = suitable.iter().map(|machine| machine.uri.as_str()).collect();
            let (uri, sent, reservation) = match ask(&self.options.directory, &uris, attempt).await
            {
                None => return self.leave_to_nix(attempt, all),
                Some((Answer::Go { uri, sent }, reservation)) => (uri, sent, reservation),
                Some((Answer::Wait { why, followed }, _)) => {
                    match why {
                        NoRoom::Now(reason) => reasons.push(reason),
                        NoRoom::Ever(Some(refusal)) if self.explained.insert(hash.to_owned()) => {
                            say(&format!("no builder can ever take {}: {refusal}", label(name)))
                        }
                        NoRoom::Ever(_) => {}
                    }
                    break followed;
                }
            };
            let Some(chosen) = suitable.iter().find(|machine| machine.uri == uri) else {
                return self.leave_to_nix(attempt, all);
            };
            let max_jobs = Some(sent.min(MAX_SLOTS) + SPARE_SLOTS);
            let line = Machine { max_jobs, speed: None, ..(*chosen).clone() }.to_string();
            if let Some((stock, Reply::Accept)) = self.offer(None, &line, attempt) {
                return Remote::Accepted(stock, Some(reservation));
            }
            reasons.push(format!("{}: Nix cannot use it", label(&uri)));
            suitable.retain(|machine| machine.uri != uri);
        };
        let rest = join(suitable.iter().filter(|machine| !followed.contains(&machine.uri)), "\n");
        match if rest.is_empty() { Remote::Never } else { self.leave_to_nix(attempt, rest) } {
            Remote::Never | Remote::Later(_) if !reasons.is_empty() => {
                Remote::Later(reasons.join("; "))
            }
            outcome => outcome,
        }
    }

    fn leave_to_nix(&mut self, attempt: &Attempt, builders: String) -> Remote {
        let kept = self.stock.take().filter(|(known, _)| *known == builders).map(|it| it.1);
        match self.offer(kept, &builders, attempt) {
            Some((stock, Reply::Accept)) => Remote::Accepted(stock, None),
            Some((stock, Reply::Postpone)) => {
                self.stock = Some((builders, stock));
                Remote::Later("every remote machine has its max jobs".to_owned())
            }
            Some((stock, Reply::Decline)) => {
                self.stock = self.machines.is_some().then_some((builders, stock));
                Remote::Never
            }
            None => Remote::Never,
        }
    }

    /// Asks the `running` hook, or else a new one that knows only `builders`.
    fn offer(
        &self,
        running: Option<StockHook>,
        builders: &str,
        attempt: &Attempt,
    ) -> Option<(StockHook, Reply)> {
        let start = || StockHook::start(&self.options, &self.settings, builders);
        let unusable =
            |why: &_| say(&format!("cannot run Nix's own hook; name it with --next: {why}"));
        let mut stock = running.map_or_else(start, Ok).inspect_err(unusable).ok()?;
        // We decide whether to build here, so Nix's hook is told that there is no slot.
        let reply = stock.offer(&Attempt { has_local_slot: false, ..attempt.clone() });
        let reply = reply.inspect_err(|why| say(&format!("Nix's own hook failed: {why}"))).ok()?;
        Some((stock, reply))
    }

    fn can_build_here(&self, attempt: &Attempt) -> bool {
        let lists = |setting: &str, word: &str| {
            self.settings.get(setting).split_whitespace().any(|listed| listed == word)
        };
        self.settings.get("max-jobs") != "0"
            && (attempt.system == "builtin"
                || lists("system", &attempt.system)
                || lists("extra-platforms", &attempt.system))
            && attempt.features.iter().all(|feature| lists("system-features", feature))
    }
}

/// A plain line would go to the daemon's log, and this goes to the client's.
fn say(line: &str) {
    let text = format!("buildgovernor: {line}");
    let message = serde_json::json!({"action": "msg", "level": NIX_INFO_LEVEL, "msg": text});
    let _ = io::stderr().write_all(format!("@nix {message}\n").as_bytes());
}
