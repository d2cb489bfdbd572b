//! Past a stated limit a client is refused at once, and nobody else is.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use test_kit::Via::Run;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::Transport::{self, Socket, System};
use test_kit::bus::{Bus, GOVERNOR, ROOT};
use test_kit::{as_user, assert_contains, attempt, cases, sh, wait_until};

cases![size, rate(System, Socket), connections, requests];

fn size() {
    agent::offer(USUAL_OFFER);
    let fits = |needs: Vec<String>| {
        Bus::connect(Socket).call(ROOT, GOVERNOR, "Fits", &(needs,)).unwrap_err().to_string()
    };
    assert_contains(&fits(vec!["a".repeat(70_000)]), "64 KiB");
    assert_contains(&fits(vec!["mem:1".to_owned(); 257]), "256");

    let header_of_100_mib = b"l\x01\0\x01\0\0\x40\x06\x01\0\0\0\0\0\0\0";
    let greeting = b"\0AUTH EXTERNAL 30\r\nBEGIN\r\n";
    for bytes in
        [[&greeting[..], header_of_100_mib].concat(), [&b"\0AUTH "[..], &[b'A'; 8000]].concat()]
    {
        let mut stream = UnixStream::connect("/run/buildgovernor/socket").unwrap();
        // Shorter than the agent's patience with a handshake.
        stream.set_read_timeout(Some(std::time::Duration::from_secs(15))).unwrap();
        stream.write_all(&bytes).unwrap();
        let end = stream.read_to_end(&mut Vec::new());
        assert!(
            end.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::ConnectionReset),
            "{end:?}"
        );
    }
}

fn rate(transport: Transport) {
    agent::offer(USUAL_OFFER);
    let [stranger, member, root] =
        ["stranger", "member", "root"].map(|user| Bus::connect_as(user, transport));
    let history = |bus: &Bus| bus.call(ROOT, GOVERNOR, "History", &(0u64, 1000u32));
    let refusal = (0..2000).find_map(|_| history(&stranger).err()).expect("it is refused");
    assert_contains(&refusal.to_string(), "Error.TooFast");
    history(&member).unwrap();
    (0..100).for_each(|_| drop(history(&root).unwrap()));
    // The commands slow down by themselves.
    sh(&as_user("stranger", "buildgovernor status"));
}

fn connections() {
    agent::offer(USUAL_OFFER);
    let held: Vec<Bus> = (0..64).map(|_| Bus::connect_as("stranger", Socket)).collect();
    let status = as_user("stranger", "buildgovernor status");
    attempt(&status).failed().said("too many connections");
    sh(&as_user("member", "buildgovernor run -- true"));
    drop(held);
    wait_until("it may connect again", || attempt(&status).code == 0);
}

fn requests() {
    agent::configure(USUAL_OFFER, "max_requests = 2");
    let (running, waiting) =
        (Run.running("running", "mem:512M"), Run.waiting("waiting", "mem:512M"));
    attempt("buildgovernor run -- true").exited(75).said("raise `max_requests`");
    Bus::connect_as("member", System).acquire(&["cpu:1"], &[]).unwrap();
    running.finish();
    waiting.finish();
}
