//! The processes of a cgroup: moving, listing, freezing and killing them.
//!
//! With no unified hierarchy, stop signals stand in for the freezer. The v1 freezer is not used,
//! because a task in it ignores SIGKILL, and a build that waits could then not be cancelled.

use std::io;

use rustix::process::Signal;

use super::{Cgroup, descendants, keyed};
use crate::host::{self, Process, in_rounds};

/// Processes that fork while they are moved or killed one by one are caught by the next round.
const ROUNDS: usize = 64;

impl Cgroup {
    pub fn attach(&self, process: &Process) -> io::Result<()> {
        process.ensure_alive()?;
        self.attach_pid(process.pid())
    }

    /// For a process that has run outside it. Each is moved before its children are listed.
    pub fn attach_family(&self, eldest: &Process) -> io::Result<()> {
        if self.holds(eldest.pid()) {
            return Ok(());
        }
        self.attach(eldest)?;
        let mut unvisited: Vec<Process> = eldest.children();
        while let Some(process) = unvisited.pop() {
            if !self.holds(process.pid()) && self.attach(&process).is_ok() {
                unvisited.extend(process.children());
            }
        }
        Ok(())
    }

    pub fn take_all_from(&self, other: &Cgroup) -> io::Result<()> {
        for _ in 0..ROUNDS {
            let members = other.members();
            if members.is_empty() {
                return Ok(());
            }
            for pid in members {
                // One that has ended or left meanwhile is no failure.
                self.attach_pid(pid)
                    .or_else(|it| if other.holds(pid) { Err(it) } else { Ok(()) })?;
            }
        }
        Err(io::Error::other("its processes multiply faster than they can be moved"))
    }

    /// Gives each thread this affinity, within the CPU set. One that fails has most likely ended.
    pub fn move_to_cores(&self, cores: &[u32]) {
        let threads = || self.processes(self.members()).flat_map(|it| it.threads()).collect();
        in_rounds(ROUNDS, threads).flatten().for_each(|it| drop(host::set_cores(it, cores)));
    }

    /// Whether it has been told to freeze.
    pub fn is_frozen(&self) -> bool {
        if let Some(branch) = self.unified() {
            return branch.number("cgroup.freeze") == Some(1);
        }
        self.members().first().and_then(host::stat_of).is_some_and(|stat| stat.state == 'T')
    }

    /// Those of the cgroups beneath it too.
    pub fn members(&self) -> Vec<u32> {
        let directories = self.directory().map(descendants).unwrap_or_default();
        directories.iter().flat_map(|it| host::read_numbers(it.join("cgroup.procs"))).collect()
    }

    pub fn is_populated(&self) -> bool {
        let Some(branch) = self.unified() else { return !self.members().is_empty() };
        branch.read("cgroup.events").is_ok_and(|events| keyed(&events, "populated") == Some(1))
    }

    pub fn set_frozen(&self, is_frozen: bool) -> io::Result<()> {
        let Some(branch) = self.unified() else {
            self.signal(self.members(), if is_frozen { Signal::STOP } else { Signal::CONT });
            return Ok(());
        };
        branch.write("cgroup.freeze", if is_frozen { "1" } else { "0" })
    }

    pub fn kill(&self) {
        if self.unified().is_some_and(|branch| branch.write("cgroup.kill", "1").is_ok()) {
            return;
        }
        in_rounds(ROUNDS, || self.members()).for_each(|fresh| self.signal(fresh, Signal::KILL));
    }

    fn attach_pid(&self, pid: u32) -> io::Result<()> {
        self.branches.iter().try_for_each(|branch| branch.write("cgroup.procs", &pid.to_string()))
    }

    fn signal(&self, pids: Vec<u32>, signal: Signal) {
        self.processes(pids).for_each(|process| process.signal(signal));
    }

    /// Those that are still its own.
    fn processes(&self, pids: Vec<u32>) -> impl Iterator<Item = Process> {
        pids.into_iter().flat_map(Process::open).filter(|process| self.holds(process.pid()))
    }
}
