//! A small real build, to see whether its limit holds. Settings can look right and not be the daemon's.
//!
//! The builder only waits, and its cgroup is read from outside. To pass the limit would be a kill,
//! which some hosts answer with a panic.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use governor::config::Config;
use governor::feature::{MEM, Needs};
use governor::history::Role;
use governor::text::label;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::cgroup::Cgroup;
use crate::cli::locate;
use crate::daemon::{Nix, has_argument};
use crate::host::{self, Process};

const NAME: &str = "buildgovernor-doctor";
const LIMIT_MIB: u64 = 64;
const PATIENCE: Duration = Duration::from_secs(60);
const PATIENCE_TO_END: Duration = Duration::from_secs(10);

pub(super) enum Outcome {
    Limited,
    Unlimited,
    /// These two are for an agent that only observes.
    Observed,
    Unseen,
    Failed(String),
    /// Why nothing was learnt.
    Unknown(&'static str),
}

pub(super) async fn run(nix: &Nix, config: &Config) -> Result<Outcome> {
    if !nix.words("sandbox-paths").iter().any(|path| path.starts_with("/bin/sh")) {
        return Ok(Outcome::Unknown("its sandbox has no /bin/sh"));
    }
    if nix.job_slots() == Some(0) {
        return Ok(Outcome::Unknown("it builds nothing on this host"));
    }
    let declared = Needs::parse(&[format!("{MEM}:{LIMIT_MIB}M")], &[])?;
    let limit = config.apply_rules(NAME, Role::Main, &declared).base.amount(MEM);
    let token = host::random_token()?;
    let expression = format!(
        r#"derivation {{
          name = "{NAME}"; system = builtins.currentSystem; builder = "/bin/sh";
          args = [ "-c" "echo {token}; read never </dev/ptmx" "{token}" ];
          requiredSystemFeatures = [ "mem:{LIMIT_MIB}M" ]; preferLocalBuild = true; allowSubstitutes = false;
        }}"#
    );
    let mut command = Command::from(nix.command());
    command.args(["build", "--no-link", "--print-build-logs", "--impure", "--expr", &expression]);
    if Path::new(crate::daemon::NIX.socket).exists() {
        command.args(["--store", "daemon"]);
    }
    // The daemon ends a build whose client has gone.
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut client = command.spawn().context("cannot run nix")?;
    let mut lines = BufReader::new(client.stderr.take().context("nix has no log")?).lines();
    let follow = async {
        let mut error: Option<String> = None;
        while let Ok(Some(line)) = lines.next_line().await {
            if line.trim_end().ends_with(&token) {
                return if config.observe_only {
                    sighting().await
                } else {
                    limit_of(&token, limit)
                };
            } else if line.contains("buildgovernor: waiting for") {
                return Outcome::Unknown("a small build was caught, and has to wait");
            }
            error = error.or(line.contains("error:").then(|| label(&line)));
        }
        Outcome::Failed(error.unwrap_or_default())
    };
    let outcome = timeout(PATIENCE, follow).await;
    drop(client);
    // Otherwise the next `status` would show it. Another doctor's may last longer.
    let _ = timeout(PATIENCE_TO_END, until_released()).await;
    Ok(outcome.unwrap_or(Outcome::Unknown("a small build did not start within a minute")))
}

async fn until_released() -> Result<()> {
    let agent = locate::connect().await?;
    while agent.status().await?.grants.iter().any(|grant| grant.name == NAME) {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

async fn sighting() -> Outcome {
    match async { locate::connect().await?.status().await }.await {
        Ok(status) if status.grants.iter().any(|grant| grant.name == NAME) => Outcome::Observed,
        Ok(_) => Outcome::Unseen,
        Err(_) => Outcome::Unknown("the agent does not answer"),
    }
}

fn limit_of(token: &str, expected: Option<u64>) -> Outcome {
    let builder = Process::all().find(|process| has_argument(process, token));
    match builder.and_then(|builder| Cgroup::of_process(builder.pid()).ok()) {
        Some(cgroup) if cgroup.memory_limit() == expected => Outcome::Limited,
        Some(_) => Outcome::Unlimited,
        None => Outcome::Unknown("a small build's process cannot be seen from here"),
    }
}
