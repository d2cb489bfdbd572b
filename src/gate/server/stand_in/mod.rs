//! The stand-in: a process that sleeps on the gate's mount, and answers its doorbell if the gate dies.
//!
//! A sandbox that finds a dead mount fails, and Nix and Guix then end all of that client's builds.
//! It has its own copy of the mount by then, which no new gate can replace in time. So the stand-in
//! keeps the old mount alive, and passes each ring on to the next gate.
//!
//! This file is the gate's end. The stand-in's standard output is the FUSE device. Its standard
//! input brings a byte for each change of `when_stopped`, and closes when the gate dies.

mod duty;
mod wire;

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Child;
use tracing::warn;

use super::state::{Shared, State};
use crate::config::WhenStopped;
use crate::gate::link::own_program;
pub use duty::stand_in;

/// One that keeps failing is started no more often than this.
const SHORTEST_TURN: Duration = Duration::from_secs(1);

pub(super) struct StandIn {
    device: File,
    /// Where every gate listens.
    socket: PathBuf,
    process: Child,
}

impl StandIn {
    pub fn start(device: File, socket: PathBuf) -> io::Result<Self> {
        Ok(Self { process: spawn(&device, &socket)?, device, socket })
    }

    /// Keeps one alive and informed.
    pub async fn keep(&mut self, shared: &Shared) -> Infallible {
        loop {
            let turn = tokio::time::sleep(SHORTEST_TURN);
            self.inform_until_it_ends(shared).await;
            turn.await;
            match spawn(&self.device, &self.socket) {
                Ok(process) => self.process = process,
                Err(error) => warn!("cannot start another stand-in for the gate: {error}"),
            }
        }
    }

    pub async fn dismiss(&mut self) {
        let _ = self.process.kill().await;
    }

    async fn inform_until_it_ends(&mut self, shared: &Shared) {
        let Some(mut input) = self.process.stdin.take() else { return };
        let mut told = WhenStopped::default();
        loop {
            let news = move |state: &mut State| Some(state.when_stopped).filter(|it| *it != told);
            tokio::select! {
                _ = self.process.wait() => return,
                setting = shared.wait_for(news) => told = setting,
            }
            let _ = input.write_u8(u8::from(told == WhenStopped::Closed)).await;
        }
    }
}

fn spawn(device: &File, socket: &Path) -> io::Result<Child> {
    let mut command = tokio::process::Command::from(own_program("stand-in"));
    command.arg(socket).stdin(Stdio::piped()).stdout(device.try_clone()?).spawn()
}
