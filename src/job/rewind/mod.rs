//! Rewinding a job: its process executes its own command line again, and so returns its memory.
//!
//! A wrong rewind would give a wrong output in silence. `Call::can_repeat` says which forms of call
//! may be rewound at all, and `traces` checks that this one has left nothing that a second try would
//! not replace. Its descriptors stay open. Those that it opened itself are then only leaked.

#[cfg(target_arch = "x86_64")]
mod exec;
mod traces;

use std::io;
use std::time::Duration;

use governor::tool::Call;

use super::Hold;
use super::examine::{MOST_WORDS, cpu_time, exact_name, tool_of, words};
use crate::host::Process;
pub use traces::Start;

/// Elsewhere jobs are only paused.
pub(super) const IS_SUPPORTED: bool = cfg!(target_arch = "x86_64");

/// The job must be held and stopped, and stays so. `start` is what an earlier rewind left. Returns
/// the CPU time that the job has used. After an error, the job is as it was.
pub fn rewind(job: &Process, hold: &mut Hold, start: &mut Start) -> io::Result<Duration> {
    let (arguments, environment) = (words(job, "cmdline")?, words(job, "environ")?);
    let program = exact_name(job, tool_of(job.pid()).unwrap_or_default());
    require(arguments.len().max(environment.len()) < MOST_WORDS, "it has too many words")?;
    require(
        Call::can_repeat(&program, &arguments, &environment),
        "that form of call is not known to be safe",
    )?;
    require(hold.threads().eq([job.pid()]), "it has threads")?;
    require(!hold.has_caught_signal(), "it has a signal to answer")?;
    let next = start.check(job, &arguments)?;
    begin_again(job, hold)?;
    *start = next;
    Ok(cpu_time(job.pid()).unwrap_or_default())
}

#[cfg(target_arch = "x86_64")]
use exec::begin_again;

#[cfg(not(target_arch = "x86_64"))]
fn begin_again(_: &Process, _: &mut Hold) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn require(condition: bool, otherwise: &str) -> io::Result<()> {
    if condition { Ok(()) } else { Err(io::Error::other(otherwise)) }
}
