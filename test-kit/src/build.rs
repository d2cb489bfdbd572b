//! One build and the client that asked for it, whether that is Nix or `buildgovernor run`.

use std::ops::{Deref, DerefMut};

use rustix::process::{Signal, kill_process};

use super::nix::{self, Derivation};
use super::{Outcome, Process, Shell, agent, wait_until};

const WAITING: &str = "buildgovernor: waiting for";

#[derive(Clone, Copy, PartialEq)]
pub enum Via {
    Nix,
    Run,
}

impl Via {
    /// Asks for a build, and returns at once.
    pub fn submit(self, name: &str, needs: &str) -> Build {
        match self {
            Via::Nix => Build::of(&Derivation::new(name, needs), ""),
            Via::Run if needs.is_empty() => {
                Build::under(name, &format!("buildgovernor run --name {name} --"))
            }
            Via::Run => {
                let run = format!("buildgovernor run --name {name} --need '{needs}' --");
                Build::under(name, &run)
            }
        }
    }

    /// Asks for a build that must be admitted.
    #[track_caller]
    pub fn running(self, name: &str, needs: &str) -> Build {
        let mut build = self.submit(name, needs);
        build.wait_until_running();
        build
    }

    /// Asks for a build that must be held back, and told so.
    #[track_caller]
    pub fn waiting(self, name: &str, needs: &str) -> Build {
        let mut build = self.submit(name, needs);
        wait_until(&format!("{name} is told to wait"), || {
            build.client.log().contains(WAITING) || build.has_started() || build.client.has_exited()
        });
        assert!(!build.has_started(), "{name} began too soon");
        build.client.wait_for_log(WAITING);
        build.assert_waiting();
        build
    }
}

/// Dereferences to the shell inside it.
pub struct Build {
    shell: Shell,
    pub client: Process,
}

impl Build {
    /// Builds a derivation, with more options for `nix-build`.
    pub fn of(derivation: &Derivation, options: &str) -> Build {
        Build {
            shell: Shell::listen(derivation.name()),
            client: nix::build(&[derivation], options),
        }
    }

    pub fn of_user(user: &str, derivation: &Derivation) -> Build {
        Build { shell: Shell::listen(derivation.name()), client: nix::build_as(user, derivation) }
    }

    /// Runs the shell as the arguments of `wrapper`.
    pub fn under(name: &str, wrapper: &str) -> Build {
        Build {
            shell: Shell::listen(name),
            client: Process::spawn(name, &format!("{wrapper} {}", Shell::command(name))),
        }
    }

    #[track_caller]
    pub fn wait_until_running(&mut self) {
        wait_until(&format!("{} starts", self.name()), || {
            self.shell.has_started() || self.client.has_exited()
        });
        assert!(self.has_started(), "{} ended unstarted", self.name());
    }

    #[track_caller]
    pub fn assert_waiting(&mut self) {
        assert_eq!(agent::try_status().unwrap().grant(self.name()).state, "waiting");
        assert!(!self.has_started(), "{} began too soon", self.name());
    }

    /// Waits for it to be admitted, lets it end, and asserts that it passed.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        self.wait_until_running();
        self.release();
        self.outcome().succeeded()
    }

    /// Waits for it to end without being told to.
    #[track_caller]
    pub fn outcome(self) -> Outcome {
        self.client.wait()
    }

    /// Asserts that it fails before its first instruction.
    #[track_caller]
    pub fn refused(mut self) -> Outcome {
        wait_until(&format!("{} is refused", self.name()), || {
            self.client.has_exited() || self.shell.has_started()
        });
        assert!(!self.has_started(), "{} was admitted", self.name());
        self.outcome().failed()
    }

    /// Kills the builder, not its client.
    #[track_caller]
    pub fn kill(mut self) {
        kill_process(self.shell.pid(), Signal::KILL).unwrap();
        self.outcome().failed();
    }
}

impl Deref for Build {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

impl DerefMut for Build {
    fn deref_mut(&mut self) -> &mut Shell {
        &mut self.shell
    }
}
