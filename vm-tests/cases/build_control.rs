//! The build-control protocol, on its Unix socket and on TCP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use test_kit::Via::Nix;
use test_kit::{Build, agent, cases, sh, wait_until};

cases![
    count_and_each_change_are_pushed,
    bad_peers_are_dropped_alone,
    sandbox_reaches_it,
    tcp_only_where_configured,
];

const OFFER: &str = "cpu:6 mem:512M";
const ADDRESS: &str = "127.0.0.1:7700";

fn connect(build: &mut Build) -> UnixStream {
    let stream = UnixStream::connect(build.sh("echo $BUILDSOCKET")).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream
}

/// In two writes, as real clients do.
fn join<S: Write>(mut stream: S, build: &mut Build) -> S {
    stream.write_all(build.sh("echo $BUILDTOKEN").as_bytes()).unwrap();
    stream.write_all(b"\r\n").unwrap();
    stream
}

/// What one read gives. It is empty once the connection is closed.
fn heard(stream: &mut impl Read) -> String {
    let mut bytes = [0; 64];
    let length = stream.read(&mut bytes).or_else(|error| {
        if error.kind() == std::io::ErrorKind::ConnectionReset { Ok(0) } else { Err(error) }
    });
    String::from_utf8(bytes[..length.unwrap()].to_vec()).unwrap()
}

fn count_and_each_change_are_pushed() {
    agent::offer(OFFER);
    let mut build = Build::with_jobserver("followed", "cpu:3");
    let mut first = join(connect(&mut build), &mut build);
    assert_eq!(heard(&mut first), "3\r\n");
    sh("buildgovernor set --grant followed cpu:5");
    assert_eq!(heard(&mut first), "5\r\n");
    let mut recursive = join(connect(&mut build), &mut build);
    assert_eq!([heard(&mut first), heard(&mut recursive)], ["3\r\n", "2\r\n"]);
    drop(recursive);
    assert_eq!(heard(&mut first), "5\r\n");
    assert!(!sh("buildgovernor status --json").contains(&build.sh("echo $BUILDTOKEN")));
    build.finish();
    assert_eq!(heard(&mut first), "");
}

fn bad_peers_are_dropped_alone() {
    agent::offer(OFFER);
    let mut build = Build::with_jobserver("followed", "cpu:3");
    let socket = build.sh("echo $BUILDSOCKET");
    let mut silent: Vec<UnixStream> =
        (0..400).map(|_| UnixStream::connect(&socket).unwrap()).collect();
    let mut good = join(connect(&mut build), &mut build);
    assert_eq!(heard(&mut good), "3\r\n");

    let (mut wrong, mut endless) = (connect(&mut build), connect(&mut build));
    wrong.write_all(b"00000000000000000000000000000000\r\n").unwrap();
    wait_until("the endless line is cut off", || endless.write_all(&[b'a'; 4096]).is_err());
    assert_eq!(heard(&mut wrong), "");
    silent.iter_mut().for_each(|stream| assert_eq!(heard(stream), ""));

    sh("buildgovernor set --grant followed cpu:1");
    assert_eq!(heard(&mut good), "1\r\n");
    build.finish();
}

fn sandbox_reaches_it() {
    agent::offer(OFFER);
    let mut build = Nix.running("followed", "cpu:4");
    let grant: serde_json::Value = serde_json::from_str(&build.sh("cat $gate/grant")).unwrap();
    let [socket, token] =
        ["BUILDSOCKET", "BUILDTOKEN"].map(|name| grant["environment"][name].as_str().unwrap());
    assert_eq!(build.sh(&format!("probe ask {socket} {token}")), "4");
    sh("systemctl restart buildgovernor.service");
    assert_eq!(build.sh(&format!("probe ask {socket} {token}")), "4");
    build.finish();
}

fn tcp_only_where_configured() {
    agent::configure(OFFER, &format!("build_control_listen = \"{ADDRESS}\""));
    let mut build = Build::with_jobserver("followed", "cpu:2");
    assert_eq!(heard(&mut join(TcpStream::connect(ADDRESS).unwrap(), &mut build)), "2\r\n");
    agent::offer(OFFER);
    assert!(TcpStream::connect(ADDRESS).is_err());
    build.finish();
}
