//! The processes of a cgroup: moving, listing, freezing and killing them.
//!
//! With no unified hierarchy, stop signals stand in for the freezer. The v1 freezer is not used,
//! because a task in it ignores SIGKILL, and a build that waits could then not be cancelled.

use std::io;

use cgroups_rs::fs::freezer::FreezerController;
use rustix::process::Signal;

use super::{Cgroup, descendants, keyed};
use crate::host::Process;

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
                self.attach_pid(pid)
                    .or_else(|error| if other.holds(pid) { Err(error) } else { Ok(()) })?;
            }
        }
        Err(io::Error::other("its processes multiply faster than they can be moved"))
    }

    /// Lets its processes, which are frozen, run in `home`.
    pub fn release_into(&self, home: &Cgroup) -> io::Result<()> {
        // A stop signal would go with them.
        if !self.has_unified() {
            self.thaw()?;
        }
        home.take_all_from(self)
    }

    /// Whether it has been told to freeze.
    pub fn is_frozen(&self) -> bool {
        match self.unified() {
            Some(branch) => branch.number("cgroup.freeze") == Some(1),
            None => {
                let state = |pid: &u32| crate::host::stat_of(pid).map(|stat| stat.state);
                self.members().first().and_then(state) == Some('T')
            }
        }
    }

    /// Those of the cgroups beneath it too.
    pub fn members(&self) -> Vec<u32> {
        let directories = self.directory().map(descendants).unwrap_or_default();
        let lists = directories
            .iter()
            .filter_map(|directory| crate::host::read_text(directory.join("cgroup.procs")).ok());
        lists
            .flat_map(|list| list.lines().filter_map(|pid| pid.parse().ok()).collect::<Vec<u32>>())
            .collect()
    }

    pub fn is_populated(&self) -> bool {
        match self.unified() {
            Some(branch) => branch
                .read("cgroup.events")
                .is_ok_and(|events| keyed(&events, "populated") == Some(1)),
            None => !self.members().is_empty(),
        }
    }

    pub fn freeze(&self) -> io::Result<()> {
        self.set_frozen(FreezerController::freeze, Signal::STOP)
    }

    pub fn thaw(&self) -> io::Result<()> {
        self.set_frozen(FreezerController::thaw, Signal::CONT)
    }

    pub fn kill(&self) {
        if self.unified().is_some_and(|branch| branch.write("cgroup.kill", "1").is_ok()) {
            return;
        }
        let mut signalled: Vec<u32> = Vec::new();
        for _ in 0..ROUNDS {
            let fresh: Vec<u32> =
                self.members().into_iter().filter(|pid| !signalled.contains(pid)).collect();
            if fresh.is_empty() {
                return;
            }
            self.signal(&fresh, Signal::KILL);
            signalled.extend(fresh);
        }
    }

    pub(super) fn attach_pid(&self, pid: u32) -> io::Result<()> {
        self.branches.iter().try_for_each(|branch| branch.write("cgroup.procs", &pid.to_string()))
    }

    fn set_frozen(
        &self,
        change: fn(&FreezerController) -> cgroups_rs::fs::error::Result<()>,
        stand_in: Signal,
    ) -> io::Result<()> {
        let Some(branch) = self.unified() else {
            self.signal(&self.members(), stand_in);
            return Ok(());
        };
        change(&branch.controller(FreezerController::new)).map_err(io::Error::other)
    }

    fn signal(&self, pids: &[u32], signal: Signal) {
        let still_members = pids
            .iter()
            .filter_map(|pid| Process::open(*pid).ok())
            .filter(|process| self.holds(process.pid()));
        still_members.for_each(|process| process.signal(signal));
    }
}
