//! The command as our child: our signals are passed to it, and we exit as it does.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::ForkResult;
use rustix::process::{Resource, Rlimit, WaitId, WaitIdOptions, WaitIdStatus, setrlimit, waitid};
use tokio::io::Interest;

use crate::cli::{RUN_FAILED, complain};
use crate::host::Process;

const FORWARDED: [Signal; 8] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGWINCH,
];

/// A process that becomes the command once it is told to. Until then it only exists,
/// so that it can be confined before the command's first instruction.
pub struct Child {
    pub process: Process,
    go: Option<std::fs::File>,
    signals: SignalFd,
    /// The signals that were blocked before.
    mask: SigSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    Killed(i32),
}

impl Child {
    /// Only while this process has one thread. `prepare` runs in the child, with the path given to
    /// `start`, and returns descriptors for the command to inherit.
    #[allow(unsafe_code)]
    pub fn fork(
        command: &[OsString],
        prepare: impl FnOnce(&mut Command, &Path) -> anyhow::Result<Vec<OwnedFd>>,
    ) -> io::Result<Self> {
        let forwarded = SigSet::from_iter(FORWARDED);
        let mask = forwarded.thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK)?;
        let signals =
            SignalFd::with_flags(&forwarded, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let (wait, go) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        // If SIGCHLD were ignored, the kernel would throw the child's status away.
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
        // SAFETY: each caller comes here before it starts a runtime, so no other thread can hold a
        // lock that the child would need.
        match unsafe { nix::unistd::fork() }? {
            ForkResult::Parent { child } => {
                let process = Process::open(child.as_raw().unsigned_abs())?;
                Ok(Self { process, go: Some(go.into()), signals, mask })
            }
            ForkResult::Child => {
                drop(go);
                std::process::exit(become_command(command, prepare, wait.into(), &mask).into())
            }
        }
    }

    /// A child that is dead already is no error: `wait` tells how it died.
    pub fn start(&mut self, path: &Path) {
        if let Some(mut go) = self.go.take() {
            let _ = go.write_all(path.as_os_str().as_bytes());
        }
    }

    /// Leaves the child to be collected when this is dropped, so that the agent can read its status.
    pub async fn wait(&self) -> io::Result<Ending> {
        tokio::select! {
            exited = self.process.exited() => exited?,
            Err(error) = self.forward_signals() => return Err(error),
        }
        let status = self.status(WaitIdOptions::NOWAIT)?;
        let killed = status.and_then(|it| it.terminating_signal()).map(Ending::Killed);
        let code = status.and_then(|it| it.exit_status()).map_or(RUN_FAILED, |code| code as u8);
        Ok(killed.unwrap_or(Ending::Exited(code)))
    }

    fn status(&self, options: WaitIdOptions) -> rustix::io::Result<Option<WaitIdStatus>> {
        waitid(WaitId::PidFd(self.process.as_fd()), WaitIdOptions::EXITED | options)
    }

    /// For a caller that is about to become another program.
    pub fn restore_signals(self) {
        let _ = self.mask.thread_set_mask();
    }

    async fn forward_signals(&self) -> io::Result<std::convert::Infallible> {
        let ready =
            crate::host::register(self.signals.as_fd().try_clone_to_owned()?, Interest::READABLE)?;
        let read = |_: &_| self.signals.read_signal()?.ok_or(ErrorKind::WouldBlock.into());
        loop {
            let signal = ready.async_io(Interest::READABLE, read).await?;
            let number = signal.ssi_signo as i32;
            // A terminal signals the whole group itself, but tells only the leader of a hang-up.
            if signal.ssi_code != libc::SI_KERNEL || number == libc::SIGHUP {
                rustix::process::Signal::from_named_raw(number)
                    .inspect(|signal| self.process.signal(*signal));
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.status(WaitIdOptions::NOHANG);
    }
}

/// Waits for `Child::start`, and executes the command. Returns only on failure, with the status
/// that a shell would give.
fn become_command(
    command: &[OsString],
    prepare: impl FnOnce(&mut Command, &Path) -> anyhow::Result<Vec<OwnedFd>>,
    mut wait: std::fs::File,
    mask: &SigSet,
) -> u8 {
    // So that killing us outright kills the command, as it would if we were not in between.
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let _ = mask.thread_set_mask();
    let mut message: Vec<u8> = Vec::new();
    let (Ok(1..), Some((program, arguments))) =
        (wait.read_to_end(&mut message), command.split_first())
    else {
        return RUN_FAILED;
    };
    let mut command = Command::new(program);
    let inherited = prepare(command.args(arguments), Path::new(OsStr::from_bytes(&message)));
    if let Err(error) = &inherited {
        complain(format_args!("{error:#}"));
        return RUN_FAILED;
    }
    let error = command.exec();
    complain(format_args!("cannot run {}: {error}", program.to_string_lossy()));
    if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
}

impl Ending {
    /// Ends this process as the command ended. It dies of the same signal where it can, since a
    /// shell stops a loop only for that.
    #[allow(unsafe_code)]
    pub fn imitate(self) -> ExitCode {
        let number = match self {
            Ending::Exited(code) => return ExitCode::from(code),
            Ending::Killed(number) => number,
        };
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(number, libc::SIG_DFL) };
        if let Ok(signal) = Signal::try_from(number) {
            let _ = SigSet::from(signal).thread_unblock().and_then(|()| raise(signal));
        }
        ExitCode::from(128u8.saturating_add(number as u8))
    }
}
