//! The command line. The man pages and completions are made from this.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueHint};

/// Admit, confine and report builds by what they need
///
/// A host offers features such as kvm:4,mem:32,gpu:2, and a build asks for some, such as mem:4. The
/// agent starts it when it fits, holds it in a cgroup with matching limits, and shows it only its
/// own devices. It governs stock Nix and Guix daemons, and any command under `run`.
#[derive(Debug, Parser)]
#[command(name = "buildgovernor", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run the agent
    ///
    /// With a command, the agent is a private one that lasts as long as the command, which finds
    /// it through BUILDGOVERNOR_SOCKET. Exits with 78 if the configuration is refused.
    Daemon(Daemon),
    /// Wait for a grant, and run a command in it
    ///
    /// Passes on the command's status, signals and terminal. Its own statuses are 75 for no
    /// capacity in time, 125 for its own failure, 126 if the command cannot be run and 127 if it
    /// is not found. Where no agent is installed, it governs this one command itself.
    Run(Run),
    /// Show what is offered, what is left, and who holds or waits for it
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Explain why a build waits, or why it was killed
    Why {
        /// A grant's id, a part of its name, or a pattern with * and ?
        name: String,
    },
    /// Hand out a device unit no more; its holder keeps it
    Drain(Unit),
    /// Hand out a drained device unit again
    Undrain(Unit),
    /// Install and start the service, and connect the Nix and Guix daemons
    ///
    /// For distributions with systemd, other than NixOS. Returns when builds are governed, and is
    /// safe to repeat.
    Setup(Setup),
    /// Check a configuration file, without looking at the host
    ///
    /// Exits with 78 if the file is refused.
    CheckConfig {
        /// [default: /etc/buildgovernor/config.toml]
        #[arg(value_hint = ValueHint::FilePath)]
        file: Option<PathBuf>,
    },
    /// Check the configuration, the agent and the build daemons against this host
    ///
    /// Exits with 1 if something is wrong or is not enforced.
    Doctor {
        #[command(flatten)]
        config: ConfigFile,
    },
    /// Write the man pages, completions, unit and D-Bus files, for a package
    Generate {
        /// The package's prefix, whose bin holds this program
        #[arg(value_hint = ValueHint::DirPath)]
        prefix: PathBuf,
    },
    /// The FUSE server, which the agent starts
    #[command(hide = true)]
    Gate {
        mount_point: PathBuf,
        #[arg(long)]
        private: bool,
    },
}

#[derive(Debug, Args)]
pub struct ConfigFile {
    /// The configuration [default: /etc/buildgovernor/config.toml, if it exists]
    #[arg(long = "config", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub path: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Daemon {
    #[command(flatten)]
    pub config: ConfigFile,
    /// Write the process id here once the agent is ready
    #[arg(long, value_name = "FILE", conflicts_with = "command")]
    pub pid_file: Option<PathBuf>,
    /// Believe this user's sandboxes too, as with `daemon_users` in the configuration
    #[arg(long = "daemon-user", value_name = "USER")]
    pub daemon_users: Vec<String>,
    /// The command that a private agent serves
    #[arg(last = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub struct Run {
    /// What the command needs, such as mem:4,cpu:2; may be repeated
    #[arg(long = "need", value_name = "LIST")]
    pub needs: Vec<String>,
    /// The name that rules match and `status` shows [default: the command's]
    #[arg(long)]
    pub name: Option<String>,
    /// Run inside this group: one of --need, or else one of the build that this is part of
    #[arg(long)]
    pub group: Option<String>,
    /// Exit with 75 if the command cannot start at once
    #[arg(long, conflicts_with = "timeout")]
    pub no_wait: bool,
    /// Exit with 75 after waiting this long, such as 90s or 5m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub struct Unit {
    /// The unit, as `status` names it, such as gpu/0
    #[arg(long)]
    pub unit: String,
}

#[derive(Debug, Args)]
pub struct Setup {
    /// Say what would be done, and change nothing
    #[arg(long, conflicts_with = "undo")]
    pub dry_run: bool,
    /// Restore what was there before
    #[arg(long)]
    pub undo: bool,
}

/// A plain number is seconds.
fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds =
        text.parse::<f64>().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .map_or_else(|| humantime::parse_duration(text), Ok)
        .map_err(|_| "write a time such as 30, 90s, 5m or 1h".to_owned())
}
