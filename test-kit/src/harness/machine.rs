//! A booted guest that runs scripts.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::cache::{self, Cache};
use super::protocol::{self, Event, Reply, Request};
use super::qemu::{self, Lifetime};
use super::{Guest, share};

const BOOT_ATTEMPTS: u32 = 3;
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(30);
const CONSOLE_TAIL_LINES: usize = 80;

pub struct Machine {
    pub guest: Guest,
    port: BufReader<UnixStream>,
    last_id: u64,
}

impl Machine {
    /// Adopts a kept guest where that is wanted and possible, and otherwise boots one.
    pub fn obtain(
        cache: &Cache,
        guest: Guest,
        program: &Path,
        lifetime: Lifetime,
    ) -> Result<Machine> {
        let image = cache::image(guest)?;
        share::fill(cache, guest, program)?;
        if lifetime == Lifetime::Kept {
            if let Ok(machine) = Machine::adopt(cache, guest, &image) {
                return Ok(machine);
            }
        }
        let mut attempt = 1;
        loop {
            qemu::stop(cache);
            let port = qemu::start(cache, guest, &image, lifetime)?;
            fs::write(cache.running("image"), image.display().to_string())?;
            let error = match Machine::provision(guest, port, BOOT_TIMEOUT) {
                Ok(machine) => return Ok(machine),
                Err(error) => anyhow!("{guest} did not boot: {error}\n{}", console_tail(cache)),
            };
            if attempt == BOOT_ATTEMPTS {
                return Err(error);
            }
            eprintln!("{error}\nbooting it again");
            attempt += 1;
        }
    }

    fn adopt(cache: &Cache, guest: Guest, image: &Path) -> Result<Machine> {
        let running = fs::read_to_string(cache.running("image"))?;
        ensure!(Path::new(&running) == image, "another guest was kept");
        Machine::provision(guest, qemu::connect(cache)?, ADOPTION_TIMEOUT)
    }

    fn provision(guest: Guest, port: UnixStream, timeout: Duration) -> Result<Machine> {
        let mut machine = Machine {
            guest,
            port: BufReader::new(port),
            // A kept guest may still be replying to an earlier run.
            last_id: u64::from(std::process::id()) << 32,
        };
        let mut output = String::new();
        let code = machine.run("/share/provision", timeout, |line| {
            output.extend([line, "\n"]);
        })?;
        ensure!(code == 0, "provisioning failed:\n{output}");
        Ok(machine)
    }

    /// Returns the script's exit status. An error means that the guest died or time ran out.
    pub fn run(
        &mut self,
        script: &str,
        timeout: Duration,
        mut on_line: impl FnMut(&str),
    ) -> Result<i32> {
        self.last_id += 1;
        let request = Request { id: self.last_id, script: script.to_owned() };
        protocol::send(self.port.get_ref(), &request)
            .map_err(|error| anyhow!("the guest died: {error}"))?;
        let deadline = Instant::now() + timeout;
        while let Some(line) = self.read_line(deadline)? {
            match serde_json::from_str::<Reply>(&line) {
                Ok(Reply { id, event }) if id == request.id => match event {
                    Event::Line(text) => on_line(&text),
                    Event::Exited(code) => return Ok(code),
                },
                _ => {}
            }
        }
        bail!("timed out after {} s", timeout.as_secs())
    }

    fn read_line(&mut self, deadline: Instant) -> Result<Option<String>> {
        let time_left = deadline.saturating_duration_since(Instant::now());
        if time_left.is_zero() {
            return Ok(None);
        }
        self.port.get_ref().set_read_timeout(Some(time_left))?;
        let mut line = String::new();
        match self.port.read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Ok(0) | Err(_) => bail!("the guest died"),
            Ok(_) => Ok(Some(line)),
        }
    }
}

pub fn console_tail(cache: &Cache) -> String {
    let console = fs::read(cache.running("console.log")).unwrap_or_default();
    let console = String::from_utf8_lossy(&console);
    let lines: Vec<_> = console.lines().collect();
    let tail = &lines[lines.len().saturating_sub(CONSOLE_TAIL_LINES)..];
    // Escape sequences from the guest's boot would clear the reader's terminal.
    format!("--- console\n{}", tail.join("\n").replace('\x1b', "^["))
}
