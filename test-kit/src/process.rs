//! Shell commands, echoed with their output so that a failure reads as a transcript.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open};

use super::wait::PATIENCE;
use super::{assert_contains, wait_until};

const ECHOED_LINES: usize = 60;
const ECHOED_COLUMNS: usize = 300;
/// How long to wait for the end of an output that a process's descendant may still hold open.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);

/// Runs a script that must succeed, and returns its standard output, trimmed.
#[track_caller]
pub fn sh(script: &str) -> String {
    attempt(script).succeeded().stdout.trim().to_owned()
}

#[track_caller]
pub fn attempt(script: &str) -> Outcome {
    println!("$ {script}");
    Process::start("", script).wait()
}

/// Prefixes a command so that it runs as `member` (of the group `buildgovernor`) or `stranger`.
pub fn as_user(user: &str, command: &str) -> String {
    format!("setpriv --reuid {user} --regid {user} --init-groups env HOME=/home/{user} {command}")
}

/// Every live process, with its arguments joined by spaces.
pub fn command_lines() -> impl Iterator<Item = (Pid, String)> {
    fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let line = fs::read_to_string(entry.path().join("cmdline")).ok()?;
        Some((pid, line.trim_end_matches('\0').replace('\0', " ")))
    })
}

#[derive(Debug)]
pub struct Outcome {
    /// As a shell reports it: 128 plus the number of a fatal signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Outcome {
        self.exited(0)
    }

    #[track_caller]
    pub fn exited(self, code: i32) -> Outcome {
        assert_eq!(self.code, code, "unexpected exit status");
        self
    }

    #[track_caller]
    pub fn failed(self) -> Outcome {
        assert_ne!(self.code, 0, "it should have failed");
        self
    }

    /// Asserts that either output has this text.
    #[track_caller]
    pub fn said(self, text: &str) -> Outcome {
        assert_contains(&format!("{}{}", self.stdout, self.stderr), text);
        self
    }
}

/// A command in the background. Dropping it kills its process group.
pub struct Process {
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    /// `command` replaces the shell, so signals reach it. `label` marks its lines of output.
    pub fn spawn(label: &str, command: &str) -> Process {
        println!("$ {command} &");
        Process::start(label, &format!("exec {command}"))
    }

    pub(super) fn start(label: &str, script: &str) -> Process {
        let mut child = Command::new("sh")
            .args(["-ec", script])
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Process {
            stdout: Capture::start(label, child.stdout.take().unwrap()),
            stderr: Capture::start(label, child.stderr.take().unwrap()),
            child,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        println!("$ kill -{} {}", signal.as_raw(), self.child.id());
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        self.stderr.text()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        wait_until(&format!("the log says {text:?}"), || {
            self.log().contains(text) || self.has_exited()
        });
        if self.has_exited() {
            self.stderr.drain();
        }
        assert_contains(&self.log(), text);
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        if !self.has_exited() {
            let pidfd = pidfd_open(self.pid(), PidfdFlags::empty()).unwrap();
            let patience = Timespec::try_from(PATIENCE).unwrap();
            let exit = || poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&patience));
            assert_eq!(retry_on_intr(exit), Ok(1), "gave up waiting until the command exits");
        }
        let status = self.child.wait().unwrap();
        self.stdout.drain();
        self.stderr.drain();
        Outcome {
            code: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.has_exited() {
            let _ = kill_process_group(self.pid(), Signal::KILL);
        }
    }
}

struct Capture {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(label: &str, pipe: impl Read + Send + 'static) -> Capture {
        let text = Arc::new(Mutex::new(String::new()));
        let (label, shared) = (label.to_owned(), Arc::clone(&text));
        let reader = thread::spawn(move || {
            let lines = BufReader::new(pipe).split(b'\n').map_while(Result::ok);
            for (index, line) in lines.enumerate() {
                let line = String::from_utf8_lossy(&line);
                if index < ECHOED_LINES || line.starts_with("buildgovernor") {
                    println!("  {label}| {line:.ECHOED_COLUMNS$}");
                }
                shared.lock().unwrap().extend([&line, "\n"]);
            }
        });
        Capture { text, reader }
    }

    fn text(&self) -> String {
        self.text.lock().unwrap().clone()
    }

    fn drain(&self) {
        let started = Instant::now();
        while !self.reader.is_finished() && started.elapsed() < DRAIN_LIMIT {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
