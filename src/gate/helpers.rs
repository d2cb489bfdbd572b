//! Starting the gate, its stand-in and the caretaker, and finding them again by their command
//! lines.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::host::Process;

const PROGRAM: &str = "buildgovernor";

#[derive(Clone, Copy)]
pub enum Helper<'a> {
    Gate { mount_point: &'a Path },
    StandIn { socket: &'a Path },
    Caretaker { directory: &'a Path },
}

impl Helper<'_> {
    /// This very program, even if its file has been replaced.
    pub fn command(self) -> Command {
        let (mut command, (subcommand, path)) = (Command::new("/proc/self/exe"), self.arguments());
        command.arg0(PROGRAM).arg(subcommand).arg(path).env_clear().current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    }

    pub fn kill_all(self) {
        self.running().iter().for_each(|it| it.signal(Signal::KILL));
    }

    /// Leaves out the processes of other users, and those in containers, where the same path means
    /// another directory.
    pub fn running(self) -> Vec<Process> {
        let (subcommand, path) = self.arguments();
        let words = [PROGRAM.as_bytes(), subcommand.as_bytes(), path.as_os_str().as_bytes(), b""];
        let command_line: Vec<u8> = words.join(&0);
        let (user, mounts) =
            (rustix::process::getuid(), std::fs::read_link("/proc/self/ns/mnt").ok());
        Process::all()
            .filter(|it| it.status().is_ok_and(|status| status.ruid == user.as_raw()))
            .filter(|it| it.proc_path("ns/mnt").read_link().ok() == mounts)
            .filter(|it| it.read("cmdline").is_ok_and(|line| line == command_line))
            .collect()
    }

    fn arguments(&self) -> (&'static str, &Path) {
        match self {
            Self::Gate { mount_point } => ("gate", mount_point),
            Self::StandIn { socket } => ("stand-in", socket),
            Self::Caretaker { directory } => ("caretaker", directory),
        }
    }
}
