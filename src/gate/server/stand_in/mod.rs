//! The stand-in: a process that sleeps on the gate's mount, and answers its doorbell if the gate dies.
//!
//! A sandbox that finds a dead mount fails, and Nix and Guix then end all of that client's builds.
//! It has its own copy of the mount by then, which no new gate can replace in time. So the stand-in
//! keeps the old mount alive, and passes each ring on to the next gate.
//!
//! This file is the gate's end. The stand-in's standard output is the FUSE device. Its standard
//! input brings a byte for each change of `when_stopped`, and closes when the gate dies.

mod process;
mod wire;

use std::convert::Infallible;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use governor::config::WhenStopped;
use tokio::io::AsyncWriteExt;
use tokio::process::Child;
use tracing::warn;

use super::state::{Shared, State};
use crate::gate::Helper;
pub use process::stand_in;

/// One that keeps failing is started no more often than this.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct StandIn {
    device: File,
    /// Where every gate listens.
    socket: PathBuf,
    process: Option<Child>,
}

impl StandIn {
    pub fn start(device: File, socket: PathBuf) -> Self {
        Self { process: spawn(&device, &socket), device, socket }
    }

    /// Keeps one alive and informed.
    pub async fn keep(&mut self, shared: &Shared) -> Infallible {
        loop {
            let turn = tokio::time::sleep(RESTART_INTERVAL);
            self.inform_until_it_ends(shared).await;
            turn.await;
            self.process = spawn(&self.device, &self.socket);
        }
    }

    pub async fn kill(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill().await;
        }
    }

    async fn inform_until_it_ends(&mut self, shared: &Shared) {
        let Some(process) = &mut self.process else { return };
        let Some(mut input) = process.stdin.take() else { return };
        let mut told = WhenStopped::default();
        loop {
            let news = move |state: &mut State| Some(state.when_stopped).filter(|it| *it != told);
            tokio::select! {
                _ = process.wait() => return,
                setting = shared.wait_for(news) => told = setting,
            }
            let _ = input.write_u8(u8::from(told == WhenStopped::Closed)).await;
        }
    }
}

fn spawn(device: &File, socket: &Path) -> Option<Child> {
    let mut command = tokio::process::Command::from(Helper::StandIn { socket }.command());
    let started =
        device.try_clone().and_then(|it| command.stdin(Stdio::piped()).stdout(it).spawn());
    started.inspect_err(|error| warn!("cannot start a stand-in for the gate: {error}")).ok()
}
