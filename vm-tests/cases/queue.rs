//! Builds wait their turn, across clients.

use std::fs;

use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::{Bus, Transport::Socket};
use test_kit::nix::{self, Derivation, OTHER_STORE};
use test_kit::{MIB, Process, SHARED_DIRECTORY, Shell, attempt, cases, cgroups, sh, wait_until};

cases![
    two_at_a_time.timeout_secs(300),
    store_path_is_the_same_without_the_agent.also(Old),
    loud_build_does_not_block_a_waiting_sibling,
    wait_is_explained(Nix, Run),
    a_build_that_waits_for_a_core_is_not_passed,
];

fn two_at_a_time() {
    agent::offer(USUAL_OFFER);
    let names = [["a1", "a2", "a3"], ["b1", "b2", "b3"]];
    let shells = names.as_flattened().iter().map(|name| Shell::listen(name)).collect();
    let clients = names.map(|names| {
        let derivations = names.map(|name| Derivation::new(name, "mem:256M"));
        nix::build(&derivations.each_ref(), "-j3")
    });
    release_two_at_a_time(shells);
    for client in clients {
        assert_eq!(client.wait().succeeded().stdout.lines().count(), 3);
    }
}

/// Ends builds of 256 MiB one by one. At each step two must be running, and confined, and the
/// rest waiting.
pub fn release_two_at_a_time(mut shells: Vec<Shell>) {
    while !shells.is_empty() {
        let (left, room) = (shells.len(), shells.len().min(2));
        agent::wait_for(&format!("{room} of {left} builds are admitted"), |status| {
            status.grants.len() == left && status.waiting == left - room
        });
        wait_until("they start", || started(&mut shells).len() >= room);
        let running = started(&mut shells);
        assert_eq!(running.len(), room);
        let mut shell = shells.remove(running[0]);
        assert_eq!(cgroups::memory_limit(shell.pid()), Some(256 * MIB));
        shell.release();
    }
}

fn started(shells: &mut [Shell]) -> Vec<usize> {
    (0..shells.len()).filter(|&index| shells[index].has_started()).collect()
}

fn store_path_is_the_same_without_the_agent() {
    agent::offer(USUAL_OFFER);
    let governed = Nix.running("same", "mem:256M").finish().stdout;

    let bare = format!("{SHARED_DIRECTORY}/bare");
    fs::create_dir_all(&bare).unwrap();
    let config = nix::own_config() + "system-features = mem:256M\n";
    fs::write(format!("{bare}/nix.conf"), config).unwrap();
    let expression = Derivation::new("same", "mem:256M").expression();
    let mut build = Shell::listen("same");
    let client = Process::spawn(
        "same",
        &format!(
            "env NIX_CONF_DIR={bare} nix-build --no-out-link --store {OTHER_STORE} -E '{expression}'"
        ),
    );
    build.attempt("test -e $gate").failed();
    build.release();
    assert_eq!(client.wait().succeeded().stdout, governed);
    sh(&format!("cmp {0} {OTHER_STORE}{0}", governed.trim()));
}

/// One worker serves both builds, so holding one back must not stop it from reading the other.
fn loud_build_does_not_block_a_waiting_sibling() {
    agent::offer(USUAL_OFFER);
    let names = ["left", "right"];
    let mut shells = Vec::from(names.map(Shell::listen));
    let derivations = names.map(|name| Derivation::new(name, "mem:512M"));
    let mut client = nix::build(&derivations.each_ref(), "-j2");
    client.wait_for_log("waiting for memory (needs 512M");
    wait_until("one starts", || !started(&mut shells).is_empty());

    let running = started(&mut shells)[0];
    let mut loud = shells.remove(running);
    loud.sh("line=$(printf %04000d 0); for _ in $(seq 800); do echo $line; done >&4");
    assert!(!shells[0].has_started());
    loud.release();
    shells[0].release();
    assert!(client.wait().succeeded().stderr.len() > 3_200_000);
}

fn wait_is_explained(via: Via) {
    agent::offer(USUAL_OFFER);
    let holder = Run.running("holder", "mem:512M");
    let mut patient = via.waiting("patient", "mem:256M");
    let reason = "waiting for memory (needs 256M; 0M of 512M free; holder holds 512M); 1st in line";
    patient.client.wait_for_log(reason);
    attempt("buildgovernor why patient").succeeded().said(reason);
    attempt("buildgovernor status").succeeded().said("holder").said("patient");
    let source = if via == Nix { "nix" } else { "client" };
    assert_eq!(agent::status().grant("patient").source, source);
    holder.finish();
    patient.finish().said("buildgovernor: admitted after");
}

/// From twenty cores on, they count as full while one is still free for a request to take.
fn a_build_that_waits_for_a_core_is_not_passed() {
    agent::offer("cpu:20 mem:512M");
    let mut busy = Run.running("busy", "");
    busy.sh("probe spin 1 600 >/dev/null 2>&1 &");
    let earlier = Bus::connect(Socket).acquire(&["cpu:19", "mem:256M"], &[]).unwrap();
    let mut first = Run.waiting("first", "");
    first.client.wait_for_log("waiting for cores");

    let later = [("core", "cpu:1"), ("memory", "mem:16M"), ("both", "cpu:1 mem:16M")]
        .map(|(name, needs)| Run.waiting(name, needs));
    drop(earlier);
    first.finish();
    for build in later {
        build.finish();
    }
    sh("buildgovernor cancel busy");
    busy.outcome().failed();
}
