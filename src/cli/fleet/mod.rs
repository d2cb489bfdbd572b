//! The commands that feed other schedulers.

pub mod arguments;
mod export;

use std::ffi::OsString;
use std::fs::File;
use std::io::BufReader;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use governor::Request;
use governor::feature::{Needs, spell_rounded, split_list};
use governor::text::{join, label};
use serde_json::json;
use tracing::Level;

pub use export::export;

use super::arguments::Run;
use super::inspect::table::table;
use super::{complain, daemon, locate, logging, no_capacity, run};
use crate::daemon::NIX;
use crate::enforcer::site::nix_settings::BUILD_HOOK;
use crate::fleet::machines::Reader;
use crate::fleet::{self, Builder, NoRoom, Roster, bazel};
use crate::host::AtPath;
use arguments::{BazelTest, BuilderList, Fleet, FleetAction, Relay};

const JSON_FORMAT: u32 = 1;
const NEEDS_VARIABLE: &str = "BUILDGOVERNOR_NEEDS";

pub async fn fleet(arguments: Fleet) -> Result<()> {
    let Fleet { builders: BuilderList { machines, remote_program }, json, action } = arguments;
    daemon::raise_descriptor_limit();
    let builders = || read_machines(&machines);
    match action {
        Some(FleetAction::Serve { directory, no_shared_history }) => {
            logging::start(Level::INFO);
            fleet::serve(&machines, &directory, &remote_program, !no_shared_history).await?;
        }
        Some(FleetAction::Pick { needs, system, name, reserve }) => {
            Needs::parse(&needs, &[])?;
            let request = Request {
                needs: needs.iter().flat_map(|list| split_list(list)).map(str::to_owned).collect(),
                lifetime: reserve.unwrap_or_default(),
                name,
                is_derivation: true,
                ..Request::default()
            };
            let system = system.unwrap_or_else(fleet::own_system);
            match Roster::connect(builders()?, &remote_program).await.pick(&system, &request).await
            {
                Ok((uri, token)) => print_line!("{}", join([uri].into_iter().chain(token), " ")),
                Err(NoRoom::Now(why)) => {
                    return Err(no_capacity(format!("no builder has room now ({why})")));
                }
                Err(NoRoom::Ever(Some(why))) => bail!("no builder can ever take it ({why})"),
                Err(NoRoom::Ever(None)) => bail!(
                    "no builder for {} offers [{}]; `buildgovernor fleet` shows what each has",
                    label(&system),
                    label(&request.needs.join(","))
                ),
            }
        }
        None => show(&Roster::connect(builders()?, &remote_program).await.builders(), json),
    }
    Ok(())
}

fn read_machines(file: &Path) -> Result<Vec<Builder>> {
    let mut reader = Reader::new(Builder::new);
    let builders = reader.file(file)?;
    reader.warnings.iter().for_each(|warning| complain(format_args!("warning: {warning}")));
    Ok(builders)
}

fn show(builders: &[Builder], json: bool) {
    let entry = |builder: &Builder| {
        json!({
            "uri": builder.machine.uri,
            "max_jobs": builder.view_for(&NIX).map_or(0, |_| builder.jobs()),
            "host": builder.view.as_ref().ok(),
            "problem": builder.view.as_ref().err(),
        })
    };
    let heading = ["BUILDER", "RUNNING", "WAITING", "LOAD", "SPEED", "LEFT", "STATE"];
    let entries = Vec::from_iter(builders.iter().map(entry));
    match builders {
        _ if json => print_line!("{:#}", json!({"version": JSON_FORMAT, "builders": entries})),
        [] => print_line!("the machines file lists no builder"),
        _ => print_line!("{}", table(heading, builders.iter().map(row))),
    }
}

fn row(builder: &Builder) -> [String; 7] {
    let uri = label(&builder.machine.uri);
    let view = match &builder.view {
        Ok(view) => view,
        Err(problem) => return [&uri, "-", "-", "-", "-", "-", problem].map(str::to_owned),
    };
    let left = view.capacity.iter().map(|(name, all)| {
        let [left, all] = [view.remaining.get(name), all].map(|amount| spell_rounded(name, amount));
        format!("{name}:{left}/{all}")
    });
    [
        uri,
        view.running.to_string(),
        view.waiting.to_string(),
        format!("{:.2}", view.load),
        builder.speed().to_string(),
        join(left, ","),
        builder.state(),
    ]
}

/// The command line, with the subcommand put in if the program was called by that name.
pub fn command_line() -> Vec<OsString> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    if words.first().is_some_and(|program| Path::new(program).ends_with(BUILD_HOOK)) {
        words.insert(1, BUILD_HOOK.into());
    }
    words
}

pub fn bazel_test(arguments: BazelTest) -> Result<ExitCode> {
    let BazelTest { needs: mut lists, targets, command } = arguments;
    let target = std::env::var("TEST_TARGET").ok();
    lists.extend(std::env::var(NEEDS_VARIABLE).ok());
    let (needs, mut hints) = bazel::needs_and_hints(&lists)?;
    if let Some((path, target)) = targets.zip(target.as_deref()) {
        let found = bazel::hints_of_target(BufReader::new(File::open(&path).at(&path)?), target);
        match found.with_context(|| path.display().to_string())? {
            Some(found) => hints.extend(found),
            None => complain(format_args!(
                "{} is not in {}, so its tags are not counted; run the query again",
                label(target),
                path.display()
            )),
        }
    }
    run::run(Run { needs, hints, name: target, command, ..Run::default() })
}

pub fn relay(Relay { silence, otherwise }: Relay) -> Result<()> {
    let is_asked_for = std::env::var("SSH_ORIGINAL_COMMAND").is_ok_and(|it| it.ends_with(" relay"));
    if let Some((program, arguments)) = otherwise.split_first().filter(|_| !is_asked_for) {
        let error = Command::new(program).args(arguments).exec();
        bail!("cannot run {}: {error}", program.to_string_lossy());
    }
    crate::dbus::relay(&locate::installed_socket()?, silence).context("its agent does not answer")
}
