//! From an earlier release to the checkout. `scripts/test-upgrade` builds that release.

use test_kit::Via::{Nix, Run};
use test_kit::bus::{Bus, Transport::System};
use test_kit::{MIB, Status, agent, attempt, cases, cgroups, nix, sh};

cases![no_build_and_no_history_is_lost.ignored().timeout_secs(400)];

const ON_THE_PATH: &str = "/opt/vm-tests/product/buildgovernor";
const INSTALLED: &str = "/usr/local/bin/buildgovernor";

/// It is the program on the path until this is dropped, so the clients are that release's too.
struct EarlierRelease;

impl EarlierRelease {
    fn new() -> EarlierRelease {
        sh(&format!("install /share/earlier {ON_THE_PATH}"));
        EarlierRelease
    }
}

impl Drop for EarlierRelease {
    fn drop(&mut self) {
        attempt(&format!("install /share/buildgovernor {ON_THE_PATH}"));
    }
}

fn no_build_and_no_history_is_lost() {
    agent::uninstall();
    let earlier = EarlierRelease::new();
    agent::offer("cpu:8 mem:512M");
    sh("buildgovernor run --name known-1 -- probe allocate 60");
    attempt("buildgovernor run --name failing -- false").failed();
    Nix.running("built", "").finish();
    let history = agent::history(3);

    let bus = Bus::connect(System);
    let lease = bus.acquire(&["mem:64M"], &[]).unwrap();
    let mut declared = [Nix.running("nix", "mem:128M"), Run.running("run", "mem:128M")];
    let undeclared = [Nix.running("nix-undeclared", ""), Run.running("run-undeclared", "")];
    let mut paused = Run.running("paused", "mem:64M");
    sh("buildgovernor pause paused");
    paused.begin("echo awake");
    let line =
        [(Nix, "a", "mem:512M"), (Run, "b", "mem:512M"), (Nix, "c", "mem:512M"), (Run, "d", "")];
    let line = line.map(|(via, name, needs)| via.waiting(name, needs));
    let before = grants(agent::status());

    drop(earlier);
    agent::install();
    sh(&format!("cmp /share/buildgovernor /proc/{}/exe", agent::pid()));
    agent::wait_for("all are known", |status| status.grants.len() == before.len());
    assert_eq!(grants(agent::status()), before);
    let kept = agent::history(3);
    assert_eq!(kept.len(), history.len());
    // A later version may add fields.
    for (old, new) in history.iter().zip(&kept) {
        old.as_object().unwrap().iter().for_each(|(key, it)| assert_eq!(new[key], *it, "{key}"));
    }
    assert_eq!(bus.state(&lease), "granted");
    paused.assert_blocked();
    sh("buildgovernor resume paused");
    paused.end().said("awake");
    for build in &mut declared {
        assert_eq!(cgroups::memory_limit(build.pid()), Some(128 * MIB));
    }

    drop(lease);
    for mut build in declared.into_iter().chain(undeclared).chain([paused]) {
        build.sh("grep name $gate/grant");
        build.finish();
    }
    let mut line = Vec::from(line);
    while !line.is_empty() {
        let mut next = line.remove(0);
        next.wait_until_running();
        line.iter_mut().for_each(|behind| behind.assert_waiting());
        next.finish();
    }
    let known = Run.running("known-2", "");
    assert!(agent::status().grant("known-2").held["mem"] > 60 * MIB);
    known.finish();

    agent::uninstall();
    attempt(&format!("test -e {INSTALLED}")).failed();
    assert_eq!(std::fs::read_to_string(nix::CONFIG).unwrap(), nix::own_config());
    Nix.running("ungoverned", "").finish();
}

fn grants(status: Status) -> Vec<(u64, String, String)> {
    let mut grants = Vec::from_iter(status.grants.into_iter().map(|it| (it.id, it.name, it.state)));
    grants.sort();
    grants
}
