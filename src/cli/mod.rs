//! The commands.

/// As `println!`, which panics when the reader has gone.
macro_rules! print_line {
    ($($argument:tt)*) => {{
        let _ = std::io::Write::write_all(&mut std::io::stdout(), format!("{}\n", format_args!($($argument)*)).as_bytes());
    }};
}

mod arguments;
mod daemon;
mod fleet;
mod help;
mod inspect;
mod locate;
mod logging;
mod run;
mod setup;
mod steer;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use governor::config::ConfigError;

use crate::fleet::hook;
use arguments::Command;
use inspect::{doctor, history, report, status, top, why};
use setup::{distcc_wrappers, generate};

const NO_CAPACITY: u8 = 75;
const BAD_CONFIGURATION: u8 = 78;
const RUN_FAILED: u8 = 125;

/// Ends the program with this status, after the reason has been printed.
#[derive(Debug, thiserror::Error)]
#[error("exit status {0}")]
struct Exit(u8);

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    // The statuses below 125 belong to the command that `run` runs.
    let is_run = std::env::args_os().nth(1).is_some_and(|it| it == "run" || it == "bazel-test");
    let command = match Command::parse(fleet::command_line()) {
        Ok(command) => command,
        Err(usage) if is_run && usage.use_stderr() => {
            let _ = usage.print();
            return ExitCode::from(RUN_FAILED);
        }
        Err(usage) => usage.exit(),
    };
    dispatch(command).unwrap_or_else(|error| {
        if let Some(Exit(code)) = error.downcast_ref() {
            return ExitCode::from(*code);
        }
        complain(format_args!("{error:#}"));
        ExitCode::from(match error.is::<ConfigError>() {
            _ if is_run => RUN_FAILED,
            true => BAD_CONFIGURATION,
            false => 1,
        })
    })
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Daemon(arguments) => return daemon::start(arguments),
        Command::Run(arguments) => return run::run(arguments),
        Command::BazelTest(arguments) => return fleet::bazel_test(arguments),
        Command::BuildHook(options) => return block_on(hook::serve(options, locate::socket())),
        Command::Status { json, all } => block_on(status::status(json, all)),
        Command::Why { name } => block_on(why::why(&name)),
        Command::Top => block_on(top::top()),
        Command::History(arguments) => block_on(history::history(&arguments)),
        Command::Report(arguments) => block_on(report::report(&arguments)),
        Command::Doctor(arguments) => block_on(doctor::examine(&arguments)),
        Command::CheckConfig { file } => doctor::check_config(file.as_deref()),
        Command::Set(arguments) => block_on(steer::set(arguments)),
        Command::Pause(builds) => block_on(steer::pause(builds.name.as_deref())),
        Command::Resume(builds) => block_on(steer::resume(builds.name.as_deref())),
        Command::Cancel { name } => block_on(steer::cancel(&name)),
        Command::Drain(arguments) => block_on(steer::drain(arguments)),
        Command::Undrain(only) => block_on(steer::undrain(only.unit.as_deref())),
        Command::Export(what) => block_on(fleet::export(what)),
        Command::Fleet(arguments) => block_on(fleet::fleet(arguments)),
        Command::Relay(arguments) => fleet::relay(arguments),
        Command::Setup(arguments) => block_on(setup::setup(&arguments)),
        Command::Generate { prefix } => generate::write_all(&prefix),
        Command::DistccWrappers { directory, compilers } => {
            distcc_wrappers::write(&directory, &compilers)
        }
        Command::Gate { mount_point, private } => {
            logging::start(tracing::Level::WARN);
            block_on(async { Ok(crate::gate::serve(&mount_point, private).await?) })
        }
        Command::Caretaker { directory } => daemon::take_care(directory),
        Command::StandIn { socket } => Ok(crate::gate::stand_in(&socket)?),
    }
    .map(|()| ExitCode::SUCCESS)
}

/// One thread serves every command. A blocking call that is still under way does not delay exit.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// In one write, so that the lines of concurrent builds do not mix.
fn complain(line: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("buildgovernor: {line}\n").as_bytes());
}

fn no_capacity(why: impl std::fmt::Display) -> anyhow::Error {
    complain(why);
    Exit(NO_CAPACITY).into()
}
