//! Lets the agent win the race for a returned job token.
//!
//! A client reads its token again just after returning it, and who is first depends on where the
//! kernel has put the two. On the client's own core and at real-time priority, the agent is.

use std::fs;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{agent, attempt, command_lines, sh};

pub struct HeadStart {
    enforcer: Pid,
    usual_cores: CpuSet,
}

impl HeadStart {
    pub fn new() -> HeadStart {
        let agent = agent::process("daemon").unwrap().as_raw_nonzero();
        let threads = fs::read_dir(format!("/proc/{agent}/task")).unwrap().flatten();
        let enforcers = threads.filter(|thread| {
            fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "enforcer\n")
        });
        // The threads that it starts have the same name.
        let id: i32 =
            enforcers.filter_map(|it| it.file_name().to_str()?.parse().ok()).min().unwrap();
        sh(&format!("chrt --fifo --reset-on-fork --pid 1 {id}"));
        let enforcer = Pid::from_raw(id).unwrap();
        HeadStart { enforcer, usual_cores: sched_getaffinity(Some(enforcer)).unwrap() }
    }

    /// For the make or ninja that builds in `directory`. The agent may move that at any time.
    pub fn over_client_in(&self, directory: &str) {
        let is_client = |line: &str| line.ends_with(&format!("-C {directory}"));
        let (client, _) = command_lines().find(|(_, line)| is_client(line)).unwrap();
        let (allowed, mut core) = (sched_getaffinity(Some(client)).unwrap(), CpuSet::new());
        core.set((0..).find(|number| allowed.is_set(*number)).unwrap());
        for thread in [client, self.enforcer] {
            sched_setaffinity(Some(thread), &core).unwrap();
        }
    }
}

impl Drop for HeadStart {
    fn drop(&mut self) {
        let _ = sched_setaffinity(Some(self.enforcer), &self.usual_cores);
        attempt(&format!("chrt --other --pid 0 {}", self.enforcer.as_raw_nonzero()));
    }
}
