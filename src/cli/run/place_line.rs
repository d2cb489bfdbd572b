//! The line on a terminal that shows a waiting command's place, and is gone when it starts.

use std::io::{IsTerminal, Write, stderr};
use std::time::Instant;

use governor::text::{ordinal, whole_seconds};

const ERASE: &str = "\r\x1b[K";

pub struct PlaceLine {
    since: Instant,
    is_drawn: bool,
}

impl PlaceLine {
    /// Nothing, unless standard error is a terminal that is ours to draw on.
    pub fn new() -> Option<Self> {
        let is_foreground =
            || rustix::termios::tcgetpgrp(stderr()).ok() == Some(rustix::process::getpgrp());
        let can_erase = std::env::var_os("TERM").is_some_and(|name| name != "dumb");
        (can_erase && stderr().is_terminal() && is_foreground())
            .then(|| Self { since: Instant::now(), is_drawn: false })
    }

    pub fn draw(&mut self, place: u32) {
        let (place, waited) = (ordinal(place as usize), whole_seconds(self.since.elapsed()));
        let line = format!("{ERASE}buildgovernor: {place} in line, {waited} so far");
        let _ = stderr().write_all(line.as_bytes());
        self.is_drawn = true;
    }

    pub fn erase(&mut self) {
        if std::mem::take(&mut self.is_drawn) {
            let _ = stderr().write_all(ERASE.as_bytes());
        }
    }
}

impl Drop for PlaceLine {
    fn drop(&mut self) {
        self.erase();
    }
}
