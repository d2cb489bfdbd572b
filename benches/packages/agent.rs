//! A private agent, which lasts until it is stopped.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::catalogue::Package;
use crate::sources;

const GOVERNOR: &str = env!("CARGO_BIN_EXE_buildgovernor");

pub struct Agent {
    process: Child,
    socket: String,
}

impl Agent {
    pub fn start(name: &str, settings: &str) -> Self {
        let config = sources::directory().join(format!("{name}.toml"));
        std::fs::write(&config, settings).unwrap();
        let mut command = Command::new(GOVERNOR);
        command.args(["daemon", "--config"]).arg(config);
        command.args(["--", "sh", "-c", "echo $BUILDGOVERNOR_SOCKET; cat"]);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { process, socket: lines.next().unwrap().unwrap() }
    }

    /// With every core offered to the build, as `setup` leaves a host.
    pub fn command(&self, package: &Package) -> Command {
        let launcher = [GOVERNOR, "run", "--name", package.name, "--"].map(str::to_owned);
        let jobs = format!("-j{}", crate::cores());
        let mut command = package.command(&launcher, &jobs, &jobs);
        command.env("BUILDGOVERNOR_SOCKET", &self.socket);
        command
    }

    pub fn seconds_left(&self) -> Option<u64> {
        let mut command = Command::new(GOVERNOR);
        command.args(["status", "--json"]).env("BUILDGOVERNOR_SOCKET", &self.socket);
        let status: governor::Status =
            serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
        status.seconds_left
    }

    pub fn cpu_seconds(&self) -> f64 {
        let threads = procfs::process::Process::new(self.process.id() as i32).unwrap().tasks();
        let times = threads.unwrap().flatten().flat_map(|thread| thread.schedstat());
        times.map(|it| it.sum_exec_runtime as f64 / 1e9).sum()
    }

    pub fn stop(mut self) {
        assert!(self.process.wait().unwrap().success());
    }
}
