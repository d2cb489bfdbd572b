//! The command lines of `export`, `fleet` and `bazel-test`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueHint};

use crate::cli::arguments::parse_duration;
use crate::fleet::{DIRECTORY, MACHINES};

#[derive(Debug, Subcommand)]
pub enum Export {
    /// Print this host's line for a Nix or Hydra machines file, or expand a file that has counts
    NixMachines {
        /// How the dispatcher reaches this host, such as ssh-ng://nix@builder
        #[arg(required_unless_present = "from")]
        uri: Option<String>,
        /// Expand this machines file, in which mem:32 stands for every amount up to that
        #[arg(long, value_name = "FILE", conflicts_with_all = ["uri", "Login"], value_hint = ValueHint::FilePath)]
        from: Option<PathBuf>,
        /// The groups of the builders in --from
        #[arg(
            long,
            value_name = "LIST",
            default_value = "test",
            value_delimiter = ',',
            requires = "from"
        )]
        groups: Vec<String>,
        /// Replace this file, and leave it as it was on any error
        #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
        output: Option<PathBuf>,
        #[command(flatten)]
        login: Login,
    },
    /// Print this host's features and limits as settings for `hydra-builder`
    HydraBuilder,
    /// Print a machines.scm for `guix offload` that lists this host
    GuixMachines {
        /// How the dispatcher reaches this host, as USER@HOST:PORT [default: its host name]
        address: Option<String>,
        #[command(flatten)]
        login: Login,
    },
    /// Print this host's entry for a distcc host list
    DistccHosts {
        /// How clients reach this host [default: its host name]
        host: Option<String>,
    },
    /// Print Bazel flags that count this host's resources, and run each test under a grant
    Bazelrc {
        /// Passed to `bazel-test`
        #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
        targets: Option<PathBuf>,
    },
    /// Print a BUILD file with a platform that has a constraint for each feature of this host
    BazelPlatform,
}

#[derive(Debug, Default, Args)]
pub struct Login {
    /// What it builds for; may be repeated [default: as its Nix says, or its own]
    #[arg(long = "system", value_name = "SYSTEM", value_delimiter = ',')]
    pub systems: Vec<String>,
    /// The private key, as a path on the dispatcher
    #[arg(long, value_name = "FILE")]
    pub key: Option<String>,
    /// Its public host key [default: /etc/ssh/ssh_host_ed25519_key.pub, if it exists]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub host_key: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct BuilderList {
    /// The builders, in the grammar of Nix's machines file
    #[arg(long, global = true, value_name = "FILE", default_value = MACHINES, value_hint = ValueHint::FilePath)]
    pub machines: PathBuf,
    /// How a builder's login shell finds this program
    #[arg(long, global = true, value_name = "PROGRAM", default_value = "buildgovernor")]
    pub remote_program: String,
}

#[derive(Debug, Args)]
pub struct Relay {
    /// End after this long with no input; a dispatcher sends some every 5 s
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse_duration)]
    pub silence: Duration,
    /// For sshd's ForceCommand: run this, unless the client asked for the relay
    #[arg(last = true, value_hint = ValueHint::CommandWithArguments)]
    pub otherwise: Vec<OsString>,
}

#[derive(Debug, Args)]
pub struct Fleet {
    #[command(flatten)]
    pub builders: BuilderList,
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,
    #[command(subcommand)]
    pub action: Option<FleetAction>,
}

#[derive(Debug, Subcommand)]
pub enum FleetAction {
    /// Print the URI of the builder that suits a request best, by fit, speed and load
    ///
    /// Exits with 75 if none has room now, and with 1 if none ever will.
    Pick {
        /// What the job needs, such as mem:4,gpu:1; may be repeated
        #[arg(long = "need", value_name = "LIST")]
        needs: Vec<String>,
        /// What it is built for [default: this host's system]
        #[arg(long)]
        system: Option<String>,
        /// The job's name, which the builder's rules match, and by which it claims a reservation
        #[arg(long)]
        name: Option<String>,
        /// Also hold the room for this long, and print the token after the URI
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        reserve: Option<Duration>,
    },
    /// Keep files for Nix, Hydra, Guix and distcc current, and answer `build-hook`
    Serve {
        /// Where the files and the hook's socket go
        #[arg(long, default_value = DIRECTORY, value_hint = ValueHint::DirPath)]
        directory: PathBuf,
        /// Let each builder learn alone, and route no build by its history
        #[arg(long)]
        no_shared_history: bool,
    },
}

#[derive(Debug, Args)]
pub struct BazelTest {
    /// What every test needs; may be repeated
    #[arg(long = "need", value_name = "LIST")]
    pub needs: Vec<String>,
    /// The output of: bazel query 'tests(//...)' --output=streamed_jsonproto
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub targets: Option<PathBuf>,
    /// The test and its arguments, which Bazel adds
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}
