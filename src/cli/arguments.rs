//! The command line. The man pages and completions are made from this.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueHint};

use super::fleet::arguments::{BazelTest, BuilderList, Export, Fleet, Relay};

/// Admit, confine and report builds by what they need
///
/// It governs stock Nix and Guix daemons, and any command under `run`.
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
    /// Show whether all is well, what waits, and for how long
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Show every build even if the screen is too small, and what dispatchers are told
        #[arg(long, conflicts_with = "json")]
        all: bool,
    },
    /// Explain why a build waits, or why it was killed
    Why {
        /// A grant's id, a part of its name, or a pattern with * and ?
        name: String,
    },
    /// Watch the builds and what they use, live
    ///
    /// The arrow keys scroll, and q quits.
    Top,
    /// Show what finished builds used, and suggest rules
    History(History),
    /// Draw finished builds against capacity, as one HTML file
    Report(Report),
    /// Change the offer, or one running build's cpu or mem
    ///
    /// Lowering the offer kills nothing and takes back no guarantee. Builds that use the jobserver
    /// follow as their jobs end.
    Set(Set),
    /// Freeze builds; with no name, start no new ones either
    ///
    /// A paused build keeps what it holds.
    Pause(Builds),
    /// Let paused builds go on
    #[command(alias = "unpause")]
    Resume(Builds),
    /// Kill a running build, or take a waiting one out of the line
    Cancel {
        /// A grant's id, its whole name, or a pattern with * and ?
        name: String,
    },
    /// Start no more builds, or hand out one device no more
    ///
    /// What runs goes on.
    Drain(Drain),
    /// Undo a drain
    Undrain(Unit),
    /// Write wrappers that make distccd take a grant per compile
    DistccWrappers {
        /// Where to write them, and the file for DISTCC_CMDLIST
        #[arg(value_hint = ValueHint::DirPath)]
        directory: PathBuf,
        /// The full path of each compiler that clients may use
        #[arg(required = true, value_hint = ValueHint::FilePath)]
        compilers: Vec<PathBuf>,
    },
    /// Describe this host to Nix, Hydra, Guix, distcc or Bazel
    #[command(subcommand)]
    Export(Export),
    /// Show remote builders, choose among them, or follow them
    Fleet(Fleet),
    /// Nix's `build-hook`: send each build where it fits now
    ///
    /// A build that fits nowhere waits without a job slot.
    BuildHook(crate::fleet::hook::Options),
    /// Bazel's `--run_under`: run a test under a grant
    ///
    /// The needs are those of --need, of the test's variable BUILDGOVERNOR_NEEDS, and of its tags
    /// and exec_properties in --targets. Bazel's spelling is understood in each, and is never a cap.
    BazelTest(BazelTest),
    /// Join standard input and output to the agent's socket
    ///
    /// `fleet` runs this over ssh.
    Relay(Relay),
    /// Install the service, and connect Nix and Guix to it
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
    /// Check the configuration, agent, daemons and builders
    ///
    /// Exits with 1 if something is wrong or is not enforced.
    Doctor(Doctor),
    /// Write the man pages and other files for a package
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
    /// Answers the doorbell if the gate dies; the gate starts it
    #[command(hide = true)]
    StandIn { socket: PathBuf },
    /// Looks after the line while the agent is away; the gate starts it
    #[command(hide = true)]
    Caretaker { directory: PathBuf },
}

impl Command {
    /// Describing every subcommand to clap would be a good part of what `run` costs.
    pub fn parse(words: Vec<OsString>) -> Result<Self, clap::Error> {
        let parse_run = |own: &[OsString]| {
            let matches = Run::augment_args(clap::Command::new("run")).try_get_matches_from(own);
            Run::from_arg_matches(&matches.ok()?).ok()
        };
        let run = words.get(1..).filter(|own| own.first().is_some_and(|word| word == "run"));
        match run.and_then(parse_run) {
            Some(run) => Ok(Self::Run(run)),
            None => {
                let matches =
                    super::help::by_task(Arguments::command()).try_get_matches_from(words)?;
                Ok(Arguments::from_arg_matches(&matches)?.command)
            }
        }
    }
}

#[derive(Debug, Args)]
pub struct ConfigFile {
    /// The configuration [default: /etc/buildgovernor/config.toml, if it exists]
    #[arg(long = "config", value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub path: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Doctor {
    #[command(flatten)]
    pub config: ConfigFile,
    #[command(flatten)]
    pub builders: BuilderList,
    /// That of `fleet serve`
    #[arg(long, default_value = crate::fleet::DIRECTORY, value_hint = ValueHint::DirPath)]
    pub directory: PathBuf,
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
    /// Let this user acquire too, as with `acquire_users` in the configuration
    #[arg(long = "acquire-user", value_name = "USER")]
    pub acquire_users: Vec<String>,
    /// The command that a private agent serves
    #[arg(last = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Debug, Default, Args)]
pub struct Run {
    /// What the command needs, such as mem:4,cpu:2; may be repeated
    #[arg(long = "need", value_name = "LIST")]
    pub needs: Vec<String>,
    /// Set by `bazel-test`.
    #[arg(skip)]
    pub hints: Vec<String>,
    /// The name that rules match, `status` shows and history sizes it by [default: the command's,
    /// which is not sized from history]
    #[arg(long)]
    pub name: Option<String>,
    /// Run inside this group: one of --need, or else one of the build that this is part of
    #[arg(long)]
    pub group: Option<String>,
    /// Let make, ninja and cargo run as many jobs as the grant has slots, unless MAKEFLAGS has -j1
    #[arg(long)]
    pub jobserver: bool,
    /// Exit with 75 if the command cannot start at once
    #[arg(long, conflicts_with = "timeout")]
    pub no_wait: bool,
    /// Exit with 75 after waiting this long, such as 90s or 5m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// If it is killed for want of memory, start it again with twice as much, up to the offer
    #[arg(long)]
    pub retry: bool,
    /// Claim this reservation, as `fleet pick --reserve` printed it
    #[arg(long, value_name = "TOKEN")]
    pub reservation: Option<String>,
    /// Say nothing unless it fails
    #[arg(long)]
    pub quiet: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub struct History {
    /// List each build whose name has this in it, or matches it as a pattern with * and ?
    pub name: Option<String>,
    /// Only builds that ended within this time, such as 12h or 7d
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub since: Option<Duration>,
    /// Print only the suggested rules, ready for the configuration
    #[arg(long, conflicts_with = "json")]
    pub rules: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Print all that another host needs to size builds as this one does
    #[arg(long, exclusive = true)]
    pub export: bool,
    /// Add the builds of an export that this host does not have; - is standard input
    #[arg(long, exclusive = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub import: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Report {
    /// Where to write it [default: standard output, or buildgovernor-report.html if that is a terminal]
    #[arg(long, short, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub output: Option<PathBuf>,
    /// How far back it goes
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_duration)]
    pub since: Duration,
}

#[derive(Debug, Args)]
pub struct Set {
    /// The new amounts, such as cpu:16
    #[arg(value_name = "LIST", required_unless_present = "reset")]
    pub amounts: Vec<String>,
    /// Change this build and not the offer: its id, its whole name, or a pattern with * and ?
    #[arg(long, value_name = "NAME")]
    pub grant: Option<String>,
    /// Go back by itself after this long, such as 1h
    #[arg(long = "for", value_name = "TIME", value_parser = parse_duration)]
    pub lifetime: Option<Duration>,
    /// Go back now to the configuration, or to what the build asked for
    #[arg(long, conflicts_with_all = ["amounts", "lifetime"])]
    reset: bool,
}

#[derive(Debug, Args)]
pub struct Builds {
    /// A grant's id, its whole name, or a pattern with * and ? [default: all of yours; for root, the host]
    pub name: Option<String>,
}

#[derive(Debug, Args)]
pub struct Drain {
    #[command(flatten)]
    pub only: Unit,
    /// Return when nothing is running
    #[arg(long, conflicts_with = "unit")]
    pub wait: bool,
}

#[derive(Debug, Args)]
pub struct Unit {
    /// Only this device unit, as `status` names it, such as gpu/0
    #[arg(long)]
    pub unit: Option<String>,
}

#[derive(Debug, Args)]
pub struct Setup {
    /// Say what would be done, and change nothing
    #[arg(long, conflicts_with = "undo")]
    pub dry_run: bool,
    /// Govern distccd too
    #[arg(long, conflicts_with = "undo")]
    pub distcc: bool,
    /// Keep `fleet serve` running too, for a host that sends builds to others
    #[arg(long, conflicts_with = "undo")]
    pub fleet: bool,
    /// Restore what was there before
    #[arg(long)]
    pub undo: bool,
}

/// A plain number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok());
    time.ok_or_else(|| "write a time such as 30, 90s, 5m or 1h".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_durations() {
        governor::fuzz::text(&["1.5", "1h 30m", "90s"], |text| {
            let duration = parse_duration(text);
            duration.iter().for_each(|it| {
                drop((governor::text::roughly(*it), governor::text::whole_seconds(*it).to_string()))
            });
            governor::fuzz::accepted(duration)
        });
    }
}
