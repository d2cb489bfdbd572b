//! A device whose every handle is counted, with a real pseudo-terminal behind it.

use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::{Build, DENIED, Terminal, agent, cases, sh};

cases![
    data_and_settings_pass_both_ways(Nix, Run),
    third_open_waits_for_a_close(Nix, Run),
    third_open_waits_for_a_kill(Nix, Run),
    blocked_callers_can_be_killed,
    read_outlasts_a_pause_and_a_stop,
    usual_path_is_proxied_in_a_sandbox.also(Old),
    real_node_is_denied_under_run,
];

const NODE: &str = "$gate/dev/dongle/dongle";

fn holder_of_two_handles(via: Via) -> (Terminal, Build) {
    let terminal = Terminal::plug_in();
    agent::configure("cpu:2 mem:512M dongle:2", &terminal.config());
    (terminal, via.running("holder", "dongle:2"))
}

fn wait_for_handles(count: u64) {
    agent::wait_for(&format!("{count} handles are open"), |status| {
        status.grant("holder").handles.get("dongle").copied().unwrap_or(0) == count
    });
}

fn data_and_settings_pass_both_ways(via: Via) {
    let (mut terminal, mut build) = holder_of_two_handles(via);
    build.sh(&format!("command exec 5<>{NODE} && echo ping >&5"));
    terminal.expect("ping\n");

    assert_eq!(build.sh("probe poll 5 0"), "quiet");
    build.begin("probe poll 5 -1");
    build.assert_blocked();
    terminal.send("pong\n");
    build.end().said("readable");
    assert_eq!(build.sh("head -n 1 <&5"), "pong");

    build.sh("stty 9600 <&5");
    assert_eq!(terminal.baud_rate(), 9600);
    build.finish();
}

fn third_open_waits_for_a_close(via: Via) {
    let (mut terminal, mut build) = holder_of_two_handles(via);
    build.sh(&format!("command exec 5<>{NODE} 6<>{NODE}"));
    build.attempt(&format!("probe open-nonblocking {NODE}")).failed().said("busy");
    // A child that kept the inherited descriptors would be waiting for itself.
    build.sh(&format!("(exec 5>&- 6>&-; echo third >{NODE}) &"));
    build.client.wait_for_log("buildgovernor: waiting for");
    wait_for_handles(2);
    build.sh("echo second >&6; exec 6>&-");
    terminal.expect("second\nthird\n");
    build.finish();
}

fn third_open_waits_for_a_kill(via: Via) {
    let (mut terminal, mut build) = holder_of_two_handles(via);
    build.sh(&format!("sleep 1000 5<>{NODE} 6<>{NODE} & sleeper=$!"));
    wait_for_handles(2);
    build.sh(&format!("echo third >{NODE} &"));
    build.client.wait_for_log("buildgovernor: waiting for");
    terminal.assert_quiet();
    build.sh("kill -KILL $sleeper");
    terminal.expect("third\n");
    build.finish();
}

fn blocked_callers_can_be_killed() {
    let (mut terminal, mut build) = holder_of_two_handles(Run);
    build.sh(&format!("command exec 5<>{NODE} 6<>{NODE}"));
    build.attempt(&format!("timeout -s KILL 1 probe open {NODE}")).exited(137);
    build.attempt("timeout -s KILL 1 head -c 1 <&5").exited(137);

    // Neither took anything with it: not the next handle, nor the next byte.
    build.sh("exec 5>&- 6>&-");
    wait_for_handles(0);
    terminal.send("whole\n");
    assert_eq!(build.sh(&format!("head -n 1 5<>{NODE} <{NODE}")), "whole");
    build.finish();
}

fn read_outlasts_a_pause_and_a_stop() {
    let (mut terminal, mut build) = holder_of_two_handles(Run);
    let disturb_reader = |build: &mut Build| {
        build.begin(&format!("probe read {NODE}"));
        build.assert_blocked();
        wait_for_handles(1);
        sh("buildgovernor pause holder; buildgovernor resume holder
            reader=$(pgrep -f '^probe read'); kill -STOP $reader; kill -CONT $reader");
        build.assert_blocked();
    };
    disturb_reader(&mut build);
    terminal.send("late\n");
    build.end().succeeded().said("late");

    // The kernel has reported its one interruption, and a signal must still end the wait.
    disturb_reader(&mut build);
    sh("pkill -f '^probe read'");
    build.end().exited(143);
    build.finish();
}

fn usual_path_is_proxied_in_a_sandbox() {
    let (mut terminal, mut build) = holder_of_two_handles(Nix);
    build.sh(&format!("command exec 5<>{} && echo ping >&5", Terminal::PATH));
    terminal.expect("ping\n");
    wait_for_handles(1);
    build.finish();
}

fn real_node_is_denied_under_run() {
    let (terminal, mut build) = holder_of_two_handles(Run);
    build.attempt(&format!("probe open {}", terminal.node)).failed().said(DENIED);
    let next = Run.waiting("next", "dongle:1");
    build.finish();
    next.finish();
}
