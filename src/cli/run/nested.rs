//! `run` inside a build. It needs no connection, so it works in a sandbox too.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use governor::Holdings;
use governor::feature::{Needs, is_valid_name, split_list};
use governor::text::unknown_group;
use tokio::task::spawn_blocking;

use super::grant_directory::{read_grant, retry_while_remounting};
use super::{fork, start_when};
use crate::cli::arguments::Run;
use crate::cli::{block_on, no_capacity};
use crate::gate::GROUPS;

/// Whether the enclosing grant has every word of the needs.
pub fn is_declared(arguments: &Run, directory: &Path) -> bool {
    let mut words = arguments.needs.iter().flat_map(|list| split_list(list));
    arguments.needs.is_empty()
        || read_grant(directory)
            .is_ok_and(|grant| words.all(|word| grant.needs.iter().any(|it| it == word)))
}

pub fn run_in_grant(arguments: &Run, directory: &Path) -> Result<ExitCode> {
    let grant = read_grant(directory)?;
    let entries = fs::read_dir(directory.join(GROUPS)).into_iter().flatten().flatten();
    let groups: Vec<String> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    let mut wanted = Needs::parse(&arguments.needs, &groups)?;
    if let Some(group) = &arguments.group {
        wanted = wanted.always_inside(group).with_context(|| unknown_group(group))?;
    }
    let (needs, groups) = (Needs::parse(&grant.needs, &groups)?, grant.groups.iter().collect());
    let holdings = Holdings { id: grant.id, needs: &needs, held: &grant.held, groups };
    if !grant.observed {
        holdings.cover(&wanted).map_err(|why| anyhow!("can never run here: {why}"))?;
    }
    run_when(arguments, async { Ok(directory.to_owned()) })
}

pub fn run_in_group(arguments: &Run, directory: &Path, group: &str) -> Result<ExitCode> {
    anyhow::ensure!(is_valid_name(group), "`{group}` cannot name a group");
    let (top, path) = (directory.to_owned(), directory.join(GROUPS).join(group));
    let flags = if arguments.no_wait { libc::O_NONBLOCK } else { 0 };
    let open = move || File::options().read(true).custom_flags(flags).open(&path);
    // The build is inside the group for as long as this is open.
    let mut _inside: Option<File> = None;
    run_when(arguments, async {
        let opened = spawn_blocking(move || retry_while_remounting(&top, open)).await?;
        _inside = Some(opened.map_err(|error| match error.kind() {
            ErrorKind::ResourceBusy => {
                no_capacity(format!("no capacity now for the group `{group}`"))
            }
            ErrorKind::NotFound => anyhow!(unknown_group(group)),
            _ => anyhow!(error).context(format!("cannot enter the group `{group}`")),
        })?);
        Ok(directory.to_owned())
    })
}

fn run_when(arguments: &Run, admission: impl Future<Output = Result<PathBuf>>) -> Result<ExitCode> {
    let mut child = fork(arguments)?;
    let ending = block_on(async move {
        start_when(admission, &mut child, arguments.timeout).await?;
        Ok(child.wait().await?)
    })?;
    Ok(ending.imitate())
}
