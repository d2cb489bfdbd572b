//! What is done to builds that cannot be restarted, when their estimates are wrong.

use test_kit::Guest::Old;
use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::{Build, MIB, cases, sh, wait_until};

cases![
    a_runaway_kills_only_itself.also(Old),
    a_restart_leaves_nothing_frozen,
    frozen_builds_are_swapped_out,
    other_programs_memory_keeps_builds_out,
];

/// Two unknown builds that do not both fit. The first has its memory, and the second is frozen.
fn leader_and_follower() -> (Build, Build) {
    let (mut leader, mut follower) = (Run.running("leader", ""), Run.running("follower", ""));
    leader.sh("probe hold 280");
    leader.begin("probe spin 1 600");
    follower.begin("probe work 280 200 0");
    follower.client.wait_for_log("so that leader has room to finish");
    (leader, follower)
}

fn a_runaway_kills_only_itself() {
    agent::offer("cpu:2 mem:1");
    let outsider = sh("probe hold 300");
    let mut declared = Nix.running("declared", "mem:256M");
    let mut neighbour = Nix.running("neighbour", "");
    let mut runaway = Nix.running("runaway", "");
    let holders = [declared.sh("probe hold 220"), neighbour.sh("probe hold 100")];
    // Otherwise the agent would give them 20 s to end and return their memory.
    sh("buildgovernor pause declared; buildgovernor pause neighbour");
    runaway.begin("while :; do probe hold 20 >/dev/null; done");
    runaway.outcome().failed().said("buildgovernor: out of memory").said("used up their 768M");
    sh("buildgovernor resume declared; buildgovernor resume neighbour");
    declared.sh(&format!("kill -0 {}", holders[0]));
    neighbour.sh(&format!("kill -0 {}", holders[1]));
    assert!(!declared.finish().stderr.contains("memory"));
    neighbour.finish();
    sh(&format!("kill {outsider}"));
    assert_eq!(agent::history(3)[0]["outcome"], "out-of-memory");
}

fn a_restart_leaves_nothing_frozen() {
    agent::offer(USUAL_OFFER);
    let (leader, mut follower) = leader_and_follower();
    sh("systemctl kill --signal KILL buildgovernor.service");
    agent::wait_for("the follower is held again", |status| {
        status.grant("follower").reason.contains("frozen at")
    });
    sh("buildgovernor cancel leader");
    leader.outcome().failed();
    follower.end().succeeded();
    follower.finish();
}

fn frozen_builds_are_swapped_out() {
    agent::offer(USUAL_OFFER);
    sh("dd if=/dev/zero of=/var/swap bs=1M count=256 status=none; chmod 600 /var/swap
        mkswap --quiet /var/swap; swapon /var/swap");
    let (leader, mut follower) = leader_and_follower();
    agent::wait_for("the follower is in swap", |status| {
        status.grant("follower").usage.as_ref().unwrap().memory_bytes < 32 * MIB
    });
    sh("buildgovernor cancel leader");
    leader.outcome().failed();
    follower.end().succeeded();
    follower.finish();
    sh("swapoff /var/swap; rm /var/swap");
}

fn other_programs_memory_keeps_builds_out() {
    // Far more than the guest has, so only what the host has left can keep a build out.
    agent::offer("cpu:2 mem:64");
    sh("buildgovernor run --name large -- probe allocate 300");
    let mut first = Run.running("first", "");
    first.begin("probe spin 1 600");
    let available = sh("awk '/MemAvailable/ { print int($2 / 1024) }' /proc/meminfo");
    // Pages that are set aside need not be touched, which takes long under emulation.
    sh(&format!(
        "echo {} >/proc/sys/vm/nr_hugepages",
        (available.parse::<u64>().unwrap() - 350) / 2
    ));
    let mut large = Run.waiting("large", "");
    large.client.wait_for_log("other programs leave only");
    sh("echo 0 >/proc/sys/vm/nr_hugepages");
    wait_until("it starts", || large.has_started());
    large.finish();
    sh("buildgovernor cancel first");
    first.outcome().failed();
}
