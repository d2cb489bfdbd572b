//! A grant's gate directory, from inside. Only a process of the build may see it.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use governor::{DIRECTORY_VARIABLE, GrantFile};

use crate::cli::complain;
use crate::gate::{DOORBELL, GRANT_FILE, JOBSERVER, SANDBOX_PATH};
use crate::host::AtPath;
use crate::jobserver::export_jobserver;

/// A make that finds these runs as many jobs as the agent says.
const BUILD_CONTROL_VARIABLES: [&str; 2] = ["BUILDSOCKET", "BUILDTOKEN"];
/// With the pause below, a command waits 30 s for the next gate.
const REMOUNT_TRIES: u32 = 600;
const REMOUNT_PAUSE: Duration = Duration::from_millis(50);

/// The directory of the build that this process is part of.
pub fn enclosing() -> Option<PathBuf> {
    let named = std::env::var_os(DIRECTORY_VARIABLE).map(PathBuf::from);
    let is_there = |directory: &PathBuf| {
        directory.join(GRANT_FILE).metadata().map_or_else(|error| is_gate_dead(&error), |_| true)
    };
    named.into_iter().chain([SANDBOX_PATH.into()]).find(is_there)
}

pub fn read_grant(directory: &Path) -> Result<GrantFile> {
    let path = directory.join(GRANT_FILE);
    let bytes = retry_while_remounting(directory, || std::fs::read(&path)).at(&path)?;
    serde_json::from_slice(&bytes).context("cannot read the grant")
}

/// Tells the command of its grant. Returns the descriptors that it must inherit.
pub fn export(command: &mut Command, directory: &Path, with_jobs: bool) -> Result<Vec<OwnedFd>> {
    let is_missing = |error: &io::Error| error.kind() == ErrorKind::NotFound;
    let mut environment = match read_grant(directory) {
        Err(error) if error.downcast_ref().is_some_and(is_missing) => {
            complain(
                "this mount namespace does not have the gate, so the command gets no directory or jobserver",
            );
            return Ok(Vec::new());
        }
        grant => grant?.environment,
    };
    environment.retain(|name, _| with_jobs || !BUILD_CONTROL_VARIABLES.contains(&name.as_str()));
    command.envs(environment).env(DIRECTORY_VARIABLE, directory);
    if !with_jobs {
        return Ok(Vec::new());
    }
    retry_while_remounting(directory, || export_jobserver(command, &directory.join(JOBSERVER)))
        .context("cannot open the jobserver")
}

/// Tries again while the gate is dead, or is new and has yet to be told of this grant.
pub fn retry_while_remounting<T>(
    directory: &Path,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let has_gate = || directory.ancestors().nth(2).is_some_and(|gate| gate.join(DOORBELL).exists());
    let (mut was_dead, mut is_second_look) = (false, false);
    for _ in 0..REMOUNT_TRIES {
        let is_missing = || !directory.join(GRANT_FILE).exists() && (was_dead || has_gate());
        match attempt() {
            Err(error) if is_gate_dead(&error) => was_dead = true,
            Err(error) if error.kind() == ErrorKind::NotFound && is_missing() => {}
            // The grant may have appeared only after that attempt.
            Err(error) if error.kind() == ErrorKind::NotFound && !is_second_look => {
                is_second_look = true;
                continue;
            }
            outcome => return outcome,
        }
        is_second_look = false;
        std::thread::sleep(REMOUNT_PAUSE);
    }
    attempt()
}

fn is_gate_dead(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotConnected | ErrorKind::ConnectionAborted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_missing_only_if_it_was_so_while_its_grant_was_there() {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(GRANT_FILE), "").unwrap();
        let after = |failures: usize| {
            let mut errors = std::iter::repeat_n(ErrorKind::NotFound, failures);
            retry_while_remounting(directory.path(), || {
                errors.next().map_or(Ok(()), |it| Err(it.into()))
            })
        };
        assert!(after(1).is_ok() && after(2).is_err());
    }
}
