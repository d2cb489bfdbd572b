//! The guest's end of the serial port. It only runs scripts, so a kept guest never needs a new one.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::protocol::{self, Event, PORT_NAME, Reply, Request};

/// How long a kept guest lives without a runner.
const IDLE_LIMIT: Duration = Duration::from_secs(30 * 60);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub fn serve() -> ExitCode {
    let port = open_port();
    let writer = Mutex::new(&port);
    let mut reader = BufReader::new(&port);
    let mut last_request = Instant::now();
    thread::scope(|scope| {
        while last_request.elapsed() < IDLE_LIMIT {
            let mut line = String::new();
            let _ = reader.read_line(&mut line);
            let Ok(Request { id, script }) = serde_json::from_str(&line) else {
                // The port reads as ended while no runner is connected.
                thread::sleep(RETRY_INTERVAL);
                continue;
            };
            last_request = Instant::now();
            let writer = &writer;
            // A thread each, so that the runner can still ask for logs when a case hangs.
            scope.spawn(move || {
                let reply = |event| {
                    let _ = protocol::send(*writer.lock().unwrap(), &Reply { id, event });
                };
                let code = execute(&script, &reply).unwrap_or_else(|error| {
                    reply(Event::Line(format!("cannot run the script: {error}")));
                    -1
                });
                reply(Event::Exited(code));
            });
        }
        let _ = Command::new("systemctl").args(["poweroff", "-ff"]).status();
    });
    ExitCode::SUCCESS
}

fn open_port() -> File {
    let path = format!("/dev/virtio-ports/{PORT_NAME}");
    loop {
        match File::options().read(true).write(true).open(&path) {
            Ok(port) => return port,
            // udev has yet to make the link.
            Err(_) => thread::sleep(RETRY_INTERVAL),
        }
    }
}

fn execute(script: &str, reply: &(impl Fn(Event) + Sync)) -> io::Result<i32> {
    // A socket can be shut down while a stray background process still holds it; a pipe cannot.
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = Command::new("bash")
        .args(["-c", script])
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(theirs.try_clone()?))
        .stderr(OwnedFd::from(theirs.try_clone()?))
        .spawn()?;
    thread::scope(|scope| {
        scope.spawn(|| {
            for line in BufReader::new(ours).split(b'\n').map_while(Result::ok) {
                reply(Event::Line(String::from_utf8_lossy(&line).into_owned()));
            }
        });
        let status = child.wait();
        theirs.shutdown(Shutdown::Write)?;
        Ok(status?.code().unwrap_or(-1))
    })
}
