//! `run` inside a build. It needs no connection, so it works in a sandbox too.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use governor::feature::{Needs, is_valid_name, split_list};

use super::child::Child;
use super::grant_directory::{self, read_grant, through_a_remount};
use super::session::Admission;
use super::start_when;
use crate::agent::Holdings;
use crate::cli::arguments::Run;
use crate::cli::{NO_CAPACITY, block_on, complain};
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
        wanted = wanted.always_inside(group).with_context(|| undeclared(group))?;
    }
    let (needs, groups) = (Needs::parse(&grant.needs, &groups)?, grant.groups.iter().collect());
    let holdings = Holdings { id: grant.id, needs: &needs, held: &grant.held, groups };
    if !grant.observed {
        holdings.cover(&wanted).map_err(|why| anyhow!("can never run here: {why}"))?;
    }
    let mut child = Child::fork(&arguments.command, grant_directory::exporter(arguments))?;
    child.start(directory);
    let ending = block_on(async { Ok(child.wait().await?) })?;
    drop(child);
    Ok(ending.imitate())
}

pub fn run_in_group(arguments: &Run, directory: &Path, group: &str) -> Result<ExitCode> {
    anyhow::ensure!(is_valid_name(group), "`{group}` cannot name a group");
    let mut child = Child::fork(&arguments.command, grant_directory::exporter(arguments))?;
    let (top, path) = (directory.to_owned(), directory.join(GROUPS).join(group));
    let flags = if arguments.no_wait { libc::O_NONBLOCK } else { 0 };
    let open = move || {
        through_a_remount(&top, || File::options().read(true).custom_flags(flags).open(&path))
    };
    let mut inside: Option<File> = None;
    let enter = async {
        match tokio::task::spawn_blocking(open).await? {
            Ok(file) => inside = Some(file),
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                complain(format_args!("no capacity now for the group `{group}`"));
                return Ok(Admission::Exit(NO_CAPACITY));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => bail!(undeclared(group)),
            Err(error) => {
                return Err(anyhow!(error).context(format!("cannot enter the group `{group}`")));
            }
        }
        Ok(Admission::Granted(directory.to_owned()))
    };
    let ending = block_on(async {
        match start_when(enter, &mut child, arguments.timeout).await? {
            Some(ending) => Ok(ending),
            None => Ok(child.wait().await?),
        }
    })?;
    drop((inside, child));
    Ok(ending.imitate())
}

fn undeclared(group: &str) -> String {
    format!("there is no group `{group}` in this build's needs; ask for one, as in {group}.gpu:1")
}
