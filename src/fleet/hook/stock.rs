//! Nix's own hook, which does the transfer. It inherits descriptors 4 and 5, the build's log.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, ExitCode, Stdio};

use super::Options;
use super::wire::{Attempt, Settings};
use crate::dbus::pass_on;

const SSH_OPTIONS: &str = "NIX_SSHOPTS";
/// Otherwise a connection that has gone half open keeps its build and its slot for hours.
const KEEP_ALIVE: &str = " -oServerAliveInterval=15 -oServerAliveCountMax=12";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Accept,
    Postpone,
    Decline,
}

pub struct StockHook {
    process: Child,
    output: BufReader<ChildStderr>,
}

impl Drop for StockHook {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl StockHook {
    /// It is to know only these `builders`.
    pub fn start(options: &Options, settings: &Settings, builders: &str) -> io::Result<Self> {
        let mut command = options.next.as_ref().map_or_else(nix_own_hook, Command::new);
        command.arg(options.verbosity.to_string()).stdin(Stdio::piped()).stderr(Stdio::piped());
        // ssh takes the first value of an option, so the user's own stand.
        let mut ssh_options = std::env::var_os(SSH_OPTIONS).unwrap_or_default();
        ssh_options.push(KEEP_ALIVE);
        let mut process = command.env(SSH_OPTIONS, ssh_options).spawn()?;
        let output = BufReader::new(process.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?);
        let hook = Self { process, output };
        hook.send(&settings.encode_with_builders(builders));
        Ok(hook)
    }

    /// If it has ended already, its output says why.
    fn send(&self, bytes: &[u8]) {
        let _ = self.process.stdin.as_ref().map(|mut input| input.write_all(bytes));
    }

    /// Its log is passed on. `decline-permanently` would keep Nix from ever asking us again.
    pub fn offer(&mut self, attempt: &Attempt) -> io::Result<Reply> {
        self.send(&attempt.encode());
        loop {
            let mut line: Vec<u8> = Vec::new();
            if self.output.read_until(b'\n', &mut line)? == 0 {
                return Err(io::Error::other("it ended without an answer"));
            }
            match line.trim_ascii_end().strip_prefix(b"# ") {
                Some(b"accept") => return Ok(Reply::Accept),
                Some(b"postpone") => return Ok(Reply::Postpone),
                Some(_) => return Ok(Reply::Decline),
                None => io::stderr().write_all(&line)?,
            }
        }
    }

    /// After it has accepted: joins it to Nix, and ends as it does.
    pub fn hand_over(mut self) -> io::Result<ExitCode> {
        let mut input = self.process.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        io::stderr().write_all(b"# accept\n")?;
        std::thread::Builder::new().spawn(move || pass_on(&mut io::stdin(), &mut input))?;
        pass_on(&mut self.output, &mut io::stderr())?;
        let code = self.process.wait()?.code().and_then(|code| u8::try_from(code).ok());
        Ok(ExitCode::from(code.unwrap_or(1)))
    }
}

/// Every version of `nix` is its hook when it is called by that name. The one that started us is
/// the one that agrees with our settings, and a daemon may have no other on its path.
fn nix_own_hook() -> Command {
    let parent = PathBuf::from(format!("/proc/{}/exe", std::os::unix::process::parent_id()));
    let is_nix = parent.read_link().is_ok_and(|program| {
        ["nix", "nix (deleted)"].map(OsStr::new).contains(&program.file_name().unwrap_or_default())
    });
    let mut command = Command::new(if is_nix { parent } else { "nix".into() });
    command.arg0("build-remote");
    command
}
