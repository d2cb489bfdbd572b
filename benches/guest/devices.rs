//! What it costs to reach a device through the gate.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use test_kit::Guest::Old;
use test_kit::Via::Run;
use test_kit::compare::compare;
use test_kit::{Build, MIB, Terminal, agent, cases};

cases![kvm_ioctl, proxy.also(Old)];

/// Small enough for the terminal to hold all of its echo, so that writing first cannot deadlock.
const BLOCK_BYTES: usize = 4000;

fn kvm_ioctl() {
    agent::offer("cpu:2 mem:512M kvm:1");
    let (mut granted, mut bare) = (Run.running("granted", "kvm:1"), Build::under("bare", "env"));
    compare(
        "an ioctl on the granted KVM node, against the host's",
        || probe(&mut granted, "time-kvm $gate/dev/kvm/kvm 100000"),
        || probe(&mut bare, "time-kvm /dev/kvm 100000"),
    );
    granted.finish();
    bare.finish();
}

fn proxy() {
    let terminal = Terminal::plug_in();
    agent::configure("cpu:2 mem:512M dongle:1", &terminal.config());
    let mut far_end = terminal.far_end.try_clone().unwrap();
    thread::spawn(move || {
        let mut block = [0; BLOCK_BYTES];
        while let Ok(length @ 1..) = far_end.read(&mut block) {
            far_end.write_all(&block[..length]).unwrap();
        }
    });

    let (mut granted, mut bare) = (Run.running("granted", "dongle:1"), Build::under("bare", "env"));
    let mut echo = |bytes: usize| {
        compare(
            &format!("the echo of {bytes} B through the proxy, against the bare terminal"),
            || probe(&mut granted, &format!("time-echo $gate/dev/dongle/dongle {bytes} 200")),
            || probe(&mut bare, &format!("time-echo {} {bytes} 200", terminal.node)),
        )
    };
    echo(1);
    let block = echo(BLOCK_BYTES);
    let [ours, peer] =
        [block.ours, block.peer].map(|time| BLOCK_BYTES as f64 / MIB as f64 / time.as_secs_f64());
    println!("=> throughput each way: {ours:.1} MiB/s against {peer:.1} MiB/s");
    granted.finish();
    bare.finish();
}

fn probe(build: &mut Build, arguments: &str) -> Duration {
    let seconds = build.sh(&format!("probe {arguments}"));
    Duration::from_secs_f64(seconds.parse().unwrap())
}
