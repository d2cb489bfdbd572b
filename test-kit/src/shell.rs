//! A shell inside a build, which the case drives over a Unix socket.
//!
//! The build's first act is to connect, and it lasts until it is told to exit. So a case knows
//! exactly which builds have begun, and none ends by itself.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::Pid;

use super::wait::PATIENCE;
use super::{Outcome, wait_until};

/// Busybox and the probe. Bound into every Nix sandbox.
pub const TOOLS: &str = "/opt/vm-tests/tools";
/// Writable by all, and bound into every Nix sandbox.
pub const SHARED_DIRECTORY: &str = "/srv/vm-tests";

const END_OF_REPLY: &str = "@exit ";
/// How long a command must stay unanswered to count as blocked.
const BLOCKED_FOR: Duration = Duration::from_secs(1);

/// Commands find the build's gate directory in `$gate`, and its log on descriptor 4.
pub struct Shell {
    name: String,
    listener: UnixListener,
    connection: Option<BufReader<UnixStream>>,
}

impl Shell {
    pub fn listen(name: &str) -> Shell {
        let path = Shell::socket(name);
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path).unwrap();
        listener.set_nonblocking(true).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
        Shell { name: name.to_owned(), listener, connection: None }
    }

    /// The pid makes every case's derivations new to the store.
    pub fn socket(name: &str) -> String {
        format!("{SHARED_DIRECTORY}/{}-{name}", std::process::id())
    }

    /// What the build of this name must run.
    pub fn command(name: &str) -> String {
        format!("{TOOLS}/probe obey {}", Shell::socket(name))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn has_started(&mut self) -> bool {
        if self.connection.is_none() {
            if let Ok((mut stream, _)) = self.listener.accept() {
                stream.set_read_timeout(Some(PATIENCE)).unwrap();
                let gate = "${BUILDGOVERNOR_DIR:-/dev/buildgovernor}";
                let _ = writeln!(stream, "export PATH={TOOLS}:$PATH gate={gate}; exec 4>&2");
                self.connection = Some(BufReader::new(stream));
            }
        }
        self.connection.is_some()
    }

    /// The shell's pid, as the guest sees it.
    #[track_caller]
    pub fn pid(&mut self) -> Pid {
        socket_peercred(self.connection().get_ref()).unwrap().pid
    }

    /// Runs a command that must succeed, and returns its output, trimmed.
    #[track_caller]
    pub fn sh(&mut self, command: &str) -> String {
        self.attempt(command).succeeded().stdout.trim().to_owned()
    }

    #[track_caller]
    pub fn attempt(&mut self, command: &str) -> Outcome {
        self.begin(command);
        self.end()
    }

    /// Starts a command that may block, or kill the build.
    #[track_caller]
    pub fn begin(&mut self, command: &str) {
        println!("{}$ {command}", self.name);
        let line = format!(
            "{{ {command}\n}} </dev/null >&3 2>&3; printf '\\n{END_OF_REPLY}%d\\n' $? >&3\n"
        );
        let sent = self.connection().get_mut().write_all(line.as_bytes());
        sent.expect("the build is alive");
    }

    /// Asserts that the command that was begun is not finishing.
    #[track_caller]
    pub fn assert_blocked(&mut self) {
        let mut reply = [PollFd::new(self.connection().get_ref(), PollFlags::IN)];
        if poll(&mut reply, Some(&Timespec::try_from(BLOCKED_FOR).unwrap())).unwrap() > 0 {
            panic!("the command should have waited: {:?}", self.end());
        }
    }

    /// Waits for the command that was begun. Both of its outputs are in `stdout`.
    #[track_caller]
    pub fn end(&mut self) -> Outcome {
        let mut stdout = String::new();
        loop {
            let mut line = String::new();
            match self.connection().read_line(&mut line) {
                Ok(0) => panic!("{} died", self.name),
                Ok(_) => {}
                Err(error) => panic!("{} did not answer: {error}", self.name),
            }
            if let Some(code) = line.strip_prefix(END_OF_REPLY) {
                return Outcome {
                    code: code.trim().parse().unwrap(),
                    stdout,
                    stderr: String::new(),
                };
            }
            if line != "\n" {
                print!("  {}| {line}", self.name);
            }
            stdout += &line;
        }
    }

    /// Holds the group open on descriptor 7.
    #[track_caller]
    pub fn enter_group(&mut self, group: &str) {
        self.begin_entering_group(group);
        self.end().succeeded();
    }

    #[track_caller]
    pub fn begin_entering_group(&mut self, group: &str) {
        // Without `command`, a failure to open it would end the shell.
        self.begin(&format!("command exec 7<$gate/groups/{group}"));
    }

    #[track_caller]
    pub fn leave_group(&mut self) {
        self.sh("exec 7<&-");
    }

    /// The kernel tells FUSE of a close only afterwards, so what a close takes away goes late.
    #[track_caller]
    pub fn wait_until_denied(&mut self, command: &str) {
        wait_until("it is denied", || self.attempt(command).code != 0);
    }

    /// Lets the build end well.
    #[track_caller]
    pub fn release(&mut self) {
        self.begin("exit 0");
    }

    #[track_caller]
    fn connection(&mut self) -> &mut BufReader<UnixStream> {
        wait_until(&format!("{} starts", self.name), || self.has_started());
        self.connection.as_mut().unwrap()
    }
}
