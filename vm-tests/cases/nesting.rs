//! What a build asks for from inside draws on its grant, and never waits for it.

use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::nix::{self, Derivation, WITH_GUEST_PROGRAMS};
use test_kit::{Build, MIB, SHARED_DIRECTORY, Shell, as_user, attempt, cases, cgroups, sh};

cases![
    nested_run_shares_the_grant(Nix, Run),
    recursive_nix_shares_the_grant,
    client_under_run_never_waits_for_its_own_grant,
    client_under_run_needs_what_another_has_locked,
];

fn nested_run_shares_the_grant(via: Via) {
    agent::offer(USUAL_OFFER);
    sh(&format!("cp $(command -v buildgovernor) {SHARED_DIRECTORY}"));
    let mut outer = match via {
        Nix => Build::of(&Derivation::new("outer", "mem:512M cpu:1"), WITH_GUEST_PROGRAMS),
        Run => Run.running("outer", "mem:512M cpu:1"),
    };
    let run = format!("{SHARED_DIRECTORY}/buildgovernor run");
    let inner = outer.sh(&format!("{run} --need mem:512M -- cat /proc/self/cgroup"));
    assert_eq!(inner, outer.sh("cat /proc/self/cgroup"));
    outer.sh(&format!("{run} --jobserver -- sh -c 'echo $MAKEFLAGS' | grep fifo:$gate/jobserver"));
    outer
        .attempt(&format!("{run} --need cpu:2 -- true"))
        .exited(125)
        .said("add it to the outer request");
    outer.finish();
}

/// Has `outer` start a client that builds this.
fn ask_from_inside(outer: &mut Build, client: &str, name: &str, needs: &str) -> Shell {
    let expression = Derivation::new(name, needs).expression();
    let shell = Shell::listen(name);
    outer.begin(&format!("{client} --no-out-link -E '{expression}'"));
    shell
}

fn assert_shares(outer: &mut Build, mut inner: Shell) {
    assert_eq!(cgroups::of_process(inner.pid()), cgroups::of_process(outer.pid()));
    inner.sh("grep outer $gate/grant");
    assert_eq!(agent::status().grants.iter().filter(|it| it.name == inner.name()).count(), 0);
    agent::kill(&["gate"]);
    inner.sh("grep outer $gate/grant");
    inner.release();
    outer.end().succeeded();
}

fn recursive_nix_shares_the_grant() {
    agent::configure(&format!("{USUAL_OFFER} recursive-nix"), "");
    let derivation = Derivation::new("outer", "recursive-nix mem:256M");
    let mut outer = Build::of(&derivation, WITH_GUEST_PROGRAMS);
    outer.wait_until_running();
    let behind = Run.waiting("behind", "mem:512M");
    let client = "HOME=/build /usr/bin/nix-build";
    let inner = ask_from_inside(&mut outer, client, "inner", "mem:256M");
    assert_shares(&mut outer, inner);

    // It would fit, but the line keeps the room for a build that waits for its parent.
    let mut other = ask_from_inside(&mut outer, client, "other", "mem:128M cpu:1");
    assert_eq!(cgroups::memory_limit(other.pid()), Some(128 * MIB));
    other.release();
    outer.end().succeeded();

    ask_from_inside(&mut outer, client, "larger", "mem:384M");
    outer.end().failed();
    sh("buildgovernor why larger | grep 'add it to the outer request'");
    outer.finish();
    behind.finish();
}

fn client_under_run_never_waits_for_its_own_grant() {
    agent::offer(USUAL_OFFER);
    nix::restart_daemon_if_stale();
    let client = "NIX_REMOTE=daemon /usr/bin/nix-build";
    let mut outer = Run.running("outer", "mem:512M");
    let inner = ask_from_inside(&mut outer, client, "inner", "");
    assert_shares(&mut outer, inner);
    outer.finish();

    let mut small = Run.running("small", "mem:64M");
    let mut own = ask_from_inside(&mut small, client, "own", "mem:256M");
    assert_eq!(cgroups::memory_limit(own.pid()), Some(256 * MIB));
    own.release();
    small.end().succeeded();
    small.finish();

    let mut elastic = Run.running("elastic", "");
    agent::configure(USUAL_OFFER, "[[rule]]\nname = 'vast'\nneeds = ['mem:9']");
    ask_from_inside(&mut elastic, client, "vast", "");
    elastic.end().failed();
    sh("buildgovernor why vast | grep 'can never run here'");
    elastic.finish();
}

fn client_under_run_needs_what_another_has_locked() {
    agent::offer(USUAL_OFFER);
    let ask_too = |outer: &mut Build, name, needs| {
        let expression = Derivation::new(name, needs).expression();
        let client = "NIX_REMOTE=daemon /usr/bin/nix-build --option build-poll-interval 1";
        outer.begin(&format!("{client} --no-out-link -E '{expression}'"));
    };
    let run = as_user("member", "buildgovernor run --name outer --need mem:448M --");
    // Debian lets only this group use the daemon.
    let run = run.replace("--init-groups", "--groups buildgovernor,nix-users");
    let mut outer = Build::under("outer", &run);
    outer.wait_until_running();
    let (mut locked, mut unwanted) =
        (Nix.waiting("locked", "mem:256M"), Nix.waiting("unwanted", "mem:512M"));
    ask_too(&mut outer, "locked", "mem:256M");
    locked.wait_until_running();
    unwanted.assert_waiting();
    attempt(&as_user("member", "buildgovernor cancel outer")).failed().said("only root");
    assert!(!locked.finish().said("shares its grant").stderr.contains("outer"));
    outer.end().succeeded();

    // The command could not have built this one by itself either, so it is the one to fail.
    ask_too(&mut outer, "unwanted", "mem:512M");
    outer.outcome().failed().said("can never finish");
    unwanted.finish();
}
