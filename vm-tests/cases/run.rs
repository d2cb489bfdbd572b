//! `buildgovernor run` stands in for its command.

use rustix::process::Signal;

use test_kit::Via::Run;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::{Terminal, attempt, cases, sh};

cases![passes_on_signals, passes_on_the_terminal, says_what_was_left_behind];

const RUN: &str = "buildgovernor run --need mem:64M";

fn passes_on_signals() {
    agent::offer(USUAL_OFFER);
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::INT, "INT"), (Signal::HUP, "HUP")] {
        let mut build = Run.running("trapper", "mem:64M");
        build.begin(&format!("trap 'exit 42' {name}; echo ready >&4; while :; do sleep 0.1; done"));
        build.client.wait_for_log("ready");
        build.client.signal(signal);
        build.outcome().exited(42);
    }
}

fn passes_on_the_terminal() {
    agent::offer(USUAL_OFFER);
    let mut terminal = Terminal::plug_in();
    terminal.send("ping\n");
    // Reading /dev/tty takes both a controlling terminal and a place in its foreground.
    let echo = "sh -c 'read word </dev/tty; echo $word-pong >/dev/tty'";
    sh(&format!("setsid --wait --ctty {RUN} -- {echo} <>{}", terminal.node));
    terminal.expect("ping-pong\n");
}

fn says_what_was_left_behind() {
    agent::offer(USUAL_OFFER);
    let outcome = attempt(&format!("{RUN} --name parent -- sh -c 'sleep 600 >&- 2>&- & echo $!'"));
    let (pid, id) = (outcome.stdout.trim().to_owned(), agent::status().grant("parent").id);
    outcome.succeeded().said(&format!(
        "what it left behind (process {pid}) holds its grant; `buildgovernor cancel {id}` ends that"
    ));
    sh(&format!("buildgovernor cancel {id}"));
    assert_eq!(sh(&format!("{RUN} -- true 2>&1")), "");
}
