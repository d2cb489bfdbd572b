//! `buildgovernor run` stands in for its command.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::{Guest::Current, cases};
use crate::kit::Via::Run;
use crate::kit::agent::{self, USUAL_OFFER};
use crate::kit::{Terminal, attempt, sh};

cases![
    passes_on_the_exit_status.only(Current),
    passes_on_input_and_output.only(Current),
    passes_on_signals,
    passes_on_the_terminal,
    no_wait_gives_up_at_once.only(Current),
    timeout_gives_up_in_time.only(Current),
    counts_any_name.only(Current),
];

const RUN: &str = "buildgovernor run --need mem:64M";

fn passes_on_the_exit_status() {
    agent::offer(USUAL_OFFER);
    for (command, code) in [
        ("true", 0),
        ("sh -c 'exit 42'", 42),
        ("sh -c 'kill -USR1 $$'", 138),
        ("/etc/passwd", 126),
        ("no-such-program", 127),
    ] {
        attempt(&format!("{RUN} -- {command}")).exited(code);
    }
}

fn passes_on_input_and_output() {
    agent::offer(USUAL_OFFER);
    let outcome = attempt(&format!("echo in | {RUN} -- sh -c 'cat; echo err >&2'")).succeeded();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("in\n", "err\n"));
}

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

fn no_wait_gives_up_at_once() {
    agent::offer(USUAL_OFFER);
    let holder = Run.running("holder", "mem:512M");
    let outcome = attempt(&format!("{RUN} --no-wait -- echo ran")).exited(75).said("mem:64M");
    assert_eq!(outcome.stdout, "");
    holder.finish();
    agent::wait_for("the holder is gone", |status| status.is_idle());
    assert_eq!(sh(&format!("{RUN} --no-wait -- echo ran")), "ran");
}

fn timeout_gives_up_in_time() {
    agent::offer(USUAL_OFFER);
    let holder = Run.running("holder", "mem:512M");
    let started = Instant::now();
    let outcome = attempt(&format!("{RUN} --timeout 1s -- echo ran")).exited(75);
    assert!(started.elapsed() >= Duration::from_secs(1));
    assert_eq!(outcome.stdout, "");
    holder.finish();
    // The limit is on the wait, not on the command.
    agent::wait_for("the holder is gone", |status| status.is_idle());
    sh(&format!("{RUN} --timeout 1s -- sleep 1.5"));
}

fn counts_any_name() {
    agent::offer("cpu:2 mem:512M matlab:3");
    let holder = Run.running("holder", "matlab:2");
    assert_eq!(agent::status().remaining["matlab"], 1);
    let next = Run.waiting("next", "matlab=2");
    holder.finish();
    next.finish();
}
