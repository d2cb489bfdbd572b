//! The commands.

/// As `println!`, which panics when the reader has gone.
macro_rules! print_line {
    ($($argument:tt)*) => {{
        let _ = std::io::Write::write_all(&mut std::io::stdout(), format!("{}\n", format_args!($($argument)*)).as_bytes());
    }};
}

mod arguments;
mod build_daemons;
mod daemon;
mod fleet;
mod inspect;
mod locate;
mod logging;
mod run;
mod setup;
mod steer;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use governor::config::ConfigError;

use arguments::Command;
use inspect::{doctor, history, report, status, top};
use setup::{distcc_wrappers, generate};

const NO_CAPACITY: u8 = 75;
const BAD_CONFIGURATION: u8 = 78;
const RUN_FAILED: u8 = 125;

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    // The statuses below 125 belong to the command that `run` runs.
    let is_run = std::env::args_os()
        .nth(1)
        .is_some_and(|command| command == "run" || command == "bazel-test");
    let command = match Command::parse(fleet::command_line()) {
        Ok(command) => command,
        Err(usage) if is_run && usage.use_stderr() => {
            let _ = usage.print();
            return ExitCode::from(RUN_FAILED);
        }
        Err(usage) => usage.exit(),
    };
    dispatch(command).unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        ExitCode::from(match error.is::<ConfigError>() {
            _ if is_run => RUN_FAILED,
            true => BAD_CONFIGURATION,
            false => 1,
        })
    })
}

fn dispatch(command: Command) -> Result<ExitCode> {
    let succeed = |()| ExitCode::SUCCESS;
    match command {
        Command::Daemon(arguments) => daemon::start(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Status { json } => block_on(status::status(json)).map(succeed),
        Command::Why { name } => block_on(status::why(&name)).map(succeed),
        Command::Top => block_on(top::top()).map(succeed),
        Command::History(arguments) => block_on(history::history(&arguments)).map(succeed),
        Command::Report(arguments) => block_on(report::report(&arguments)).map(succeed),
        Command::Set(arguments) => block_on(steer::set(arguments)).map(succeed),
        Command::Pause(builds) => block_on(steer::pause(builds.name.as_deref())).map(succeed),
        Command::Resume(builds) => block_on(steer::resume(builds.name.as_deref())).map(succeed),
        Command::Cancel { name } => block_on(steer::cancel(&name)).map(succeed),
        Command::Drain(only) => block_on(steer::drain(only.unit.as_deref(), true)).map(succeed),
        Command::Undrain(only) => block_on(steer::drain(only.unit.as_deref(), false)).map(succeed),
        Command::DistccWrappers { directory, compilers } => {
            distcc_wrappers::write(&directory, &compilers).map(succeed)
        }
        Command::Export(what) => block_on(fleet::export(what)).map(succeed),
        Command::Fleet(arguments) => block_on(fleet::fleet(arguments)),
        Command::BuildHook(arguments) => block_on(fleet::build_hook(arguments)),
        Command::BazelTest(arguments) => fleet::bazel_test(arguments),
        Command::Relay => fleet::relay().map(succeed),
        Command::Setup(arguments) => block_on(setup::setup(&arguments)).map(succeed),
        Command::CheckConfig { file } => check_config(file.as_deref()).map(succeed),
        Command::Doctor { config } => block_on(doctor::examine(config.path.as_deref())),
        Command::Generate { prefix } => generate::write_all(&prefix).map(succeed),
        Command::Gate { mount_point, private } => {
            logging::start(tracing::Level::WARN);
            block_on(async { Ok(crate::gate::serve(&mount_point, private).await?) }).map(succeed)
        }
        Command::Caretaker { directory } => daemon::take_care(directory).map(succeed),
        Command::StandIn { socket } => Ok(crate::gate::stand_in(&socket).map(succeed)?),
    }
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
    let _ = std::io::Write::write_all(
        &mut std::io::stderr(),
        format!("buildgovernor: {line}\n").as_bytes(),
    );
}

fn check_config(file: Option<&Path>) -> Result<()> {
    let config = crate::config_file::load(file)?;
    let path = crate::config_file::path(file);
    // Whatever the file leaves to the host is taken to be plenty.
    config
        .hopeless_rules(&config.offer(u64::MAX, u64::MAX))
        .iter()
        .for_each(|warning| complain(format_args!("warning: {warning}")));
    let offer = config.features.to_string();
    match (path.exists(), offer.is_empty()) {
        (false, _) => print_line!("{} does not exist, so the defaults apply", path.display()),
        (true, true) => {
            print_line!("{} is valid; it offers the host's cpu and mem", path.display())
        }
        (true, false) => print_line!("{} is valid; it offers {offer}", path.display()),
    }
    Ok(())
}
