use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

/// Well under the 10 s after which the agent gives up on a connection anyway.
const PROMPTLY: Duration = Duration::from_secs(5);

pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

fn send(address: SocketAddr, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect_timeout(&address, PROMPTLY).unwrap();
    stream.set_read_timeout(Some(PROMPTLY)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn get(address: SocketAddr, path: &str) -> String {
    let mut reply = String::new();
    send(address, &format!("GET {path} HTTP/1.1\r\n\r\n")).read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn connections_that_stall_cannot_keep_a_scrape_waiting() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let (address, config) = (free_address(), tempfile::NamedTempFile::new().unwrap());
    writeln!(&config, "features = 'cpu:4 mem:8'\nmetrics_listen = {}", address.port()).unwrap();
    // It ends when its input is closed, so also if this test fails.
    let mut agent = Command::new(env!("CARGO_BIN_EXE_buildgovernor"))
        .args(["daemon", "--config"])
        .arg(config.path())
        .args(["--", "sh", "-c", "\"$0\" status >&2; echo; cat"])
        .arg(env!("CARGO_BIN_EXE_buildgovernor"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    agent.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", agent.id())).unwrap().count();
    let at_rest = descriptors();

    let (idle, dripping, never_reading) = ("", "GET /metr", "GET /metrics HTTP/1.1\r\n\r\n");
    let mut stalled: Vec<TcpStream> = Vec::new();
    for request in [idle, dripping, never_reading] {
        for _ in 0..7 {
            stalled.extend((0..100).map(|_| send(address, request)));
            let reply = get(address, "/metrics?a");
            assert!(reply.starts_with("HTTP/1.1 200 "), "{reply}");
            assert!(reply.contains("\nbuildgovernor_capacity{resource=\"cpu\"} 4\n"), "{reply}");
            assert!(descriptors() <= at_rest + 70);
        }
    }
    let oldest = stalled[0].read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(oldest, Ok(0) | Err(ErrorKind::ConnectionReset)), "{oldest:?}");
    assert!(get(address, "/other").starts_with("HTTP/1.1 404 "));
    assert!(agent.wait().unwrap().success());
}

#[test]
#[ignore = "needs promtool and curl; scripts/test-peers runs it"]
fn promtool_accepts_the_metrics() {
    let port = free_address().port();
    let config = format!(
        "features = 'cpu:4 mem:8'\nmetrics_listen = {port}\n[devices.card]\nunits = [['/absent']]"
    );
    let script = format!(
        "buildgovernor run --name 'a\"b' --need mem:1 -- \
            curl --silent --fail --noproxy '*' --output metrics http://127.0.0.1:{port}/metrics
        promtool check metrics <metrics; cat metrics"
    );
    let metrics = under_agent(&config, &script).stdout;
    for sample in [
        "buildgovernor_capacity{resource=\"cpu\"} 4",
        "buildgovernor_remaining_bytes{resource=\"mem\"} 7516192768",
        "buildgovernor_granted_bytes{resource=\"mem\"} 1073741824",
        "buildgovernor_kills_total{cause=\"memory\"} 0",
        "buildgovernor_wait_seconds_bucket{le=\"10\"} 1",
        "buildgovernor_wait_seconds_bucket{le=\"+Inf\"} 1",
        "buildgovernor_requests{source=\"client\",state=\"granted\"} 1",
        "buildgovernor_unit_state{resource=\"card\",state=\"missing\",unit=\"0\"} 1",
    ] {
        assert!(metrics.lines().any(|line| line == sample), "{sample}");
    }
}
