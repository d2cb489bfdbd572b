//! A project for make or ninja whose every job runs until the test ends it, so they can be counted.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread::sleep;
use std::time::Duration;

use super::head_start::HeadStart;
use super::{Build, SHARED_DIRECTORY, TOOLS, agent, sh, wait_until};

const JOBS: usize = 300;
/// How long no further job must start for the count to be taken as final.
const QUIET: Duration = Duration::from_millis(400);

impl Build {
    /// A command under `run --jobserver` that must be admitted.
    #[track_caller]
    pub fn with_jobserver(name: &str, needs: &str) -> Build {
        let run = format!("buildgovernor run --jobserver --name {name} --need '{needs}' --");
        let mut build = Build::under(name, &run);
        build.wait_until_running();
        build
    }
}

pub struct Project {
    pub directory: String,
    listener: UnixListener,
    running: VecDeque<UnixStream>,
}

impl Project {
    pub fn new(name: &str) -> Project {
        let directory = format!("{SHARED_DIRECTORY}/project-{}-{name}", std::process::id());
        fs::create_dir(&directory).unwrap();
        let job = format!("{TOOLS}/probe obey {directory}/socket");
        let targets = (0..JOBS).map(|number| format!("job{number}")).collect::<Vec<_>>().join(" ");
        let makefile = format!("SHELL := {TOOLS}/sh\nall: {targets}\n{targets}:\n\t@{job}\n");
        fs::write(format!("{directory}/Makefile"), makefile).unwrap();
        let edges: String =
            targets.split(' ').map(|target| format!("build {target}: job\n")).collect();
        fs::write(
            format!("{directory}/build.ninja"),
            format!("rule job\n  command = {job}\n{edges}"),
        )
        .unwrap();
        let listener = UnixListener::bind(format!("{directory}/socket")).unwrap();
        listener.set_nonblocking(true).unwrap();
        sh(&format!("chmod -R a+rwX {directory}"));
        Project { directory, listener, running: VecDeque::new() }
    }

    pub fn running(&mut self) -> usize {
        self.running.extend(std::iter::from_fn(|| Some(self.listener.accept().ok()?.0)));
        self.running.len()
    }

    pub fn end_one_job(&mut self) {
        self.running.pop_front();
    }

    /// Forgets jobs that have been killed.
    pub fn forget_jobs(&mut self) {
        self.running();
        self.running.clear();
    }

    /// Asserts that this many jobs run, and still do as jobs end and others start.
    #[track_caller]
    pub fn assert_runs(&mut self, count: usize) {
        for _ in 0..4 {
            wait_until(&format!("{count} jobs run"), || self.running() >= count);
            assert_eq!(self.running(), count);
            self.end_one_job();
        }
        wait_until(&format!("{count} jobs run"), || self.running() >= count);
        assert_eq!(self.runs_after(QUIET), count);
    }

    /// Ends jobs one by one until this many run in `build`. A client sees a change only when a job ends.
    #[track_caller]
    pub fn settle_at(&mut self, build: &str, count: usize) {
        let id = agent::status().grant(build).id;
        wait_until("a job runs", || self.running() > 0);
        let head_start = HeadStart::new();
        for _ in 0..JOBS / 2 {
            head_start.over_client_in(&self.directory);
            self.end_one_job();
            wait_until("a job runs", || self.running() > 0);
            // By the count alone, a job that is slow to start looks like a token that was taken back.
            if self.runs_after(QUIET / 4) == count
                && self.runs_after(QUIET) == count
                && agent::tokens_issued(id) + 1 == count as u64
            {
                break;
            }
        }
        drop(head_start);
        self.assert_runs(count);
    }

    fn runs_after(&mut self, pause: Duration) -> usize {
        sleep(pause);
        self.running()
    }
}
