//! Signals that should end a wait: our own, and those of a thread that waits in a system call.

use libc::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
use tokio::signal::unix::{SignalKind, signal};

/// Unless they have a handler, these stop a process or do nothing, and its call goes on afterwards.
const HARMLESS: [i32; 8] = [SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH];

/// Catches SIGTERM and SIGINT from now on, and completes at the first.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

/// Whether the thread has a pending signal that should interrupt its call. Also true if that cannot
/// be told, since a wait that ignored a kill would never end.
pub fn is_signalled(thread: u32) -> bool {
    let status = super::read_text(format!("/proc/{thread}/status")).unwrap_or_default();
    signals_that_interrupt(&status) != Some(0)
}

fn signals_that_interrupt(status: &str) -> Option<u128> {
    let mask = |key: &str| {
        let digits = status.lines().find_map(|line| line.strip_prefix(key))?;
        u128::from_str_radix(digits.trim(), 16).ok()
    };
    let harmless: u128 = HARMLESS.iter().map(|signal| 1 << (signal - 1)).sum();
    let pending = (mask("SigPnd:")? | mask("ShdPnd:")?) & !mask("SigBlk:")?;
    Some(pending & (mask("SigCgt:")? | !harmless))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_signal_that_kills_or_has_a_handler_interrupts() {
        let interrupts = |pending: i32, blocked: bool, caught: bool| {
            let mask = |is_set: bool| u64::from(is_set) << (pending - 1);
            let (pending, blocked, caught) = (mask(true), mask(blocked), mask(caught));
            let status = format!(
                "SigPnd:\t0\nShdPnd:\t{pending:x}\nSigBlk:\t{blocked:x}\nSigCgt:\t{caught:x}"
            );
            signals_that_interrupt(&status).unwrap() != 0
        };
        assert!(interrupts(libc::SIGKILL, false, false) && interrupts(libc::SIGTSTP, false, true));
        assert!(!interrupts(libc::SIGSTOP, false, false) && !interrupts(libc::SIGINT, true, true));
        assert!(!is_signalled(std::process::id()) && is_signalled(0));
    }
}
