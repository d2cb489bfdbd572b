//! What the runner and the guest's server say over virtio-serial: a line of JSON per message.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

pub const PORT_NAME: &str = "vm-tests";

/// Asks for a bash script to be run. The id tells its replies from those of an abandoned one.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub id: u64,
    pub script: String,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub id: u64,
    pub event: Event,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Line(String),
    Exited(i32),
}

pub fn send(mut port: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    port.write_all(&line)
}
