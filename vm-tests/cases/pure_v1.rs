//! A host with no unified hierarchy, as a private agent sees it once that one is unmounted.

use std::fs;

use test_kit::Guest::Old;
use test_kit::nix::Derivation;
use test_kit::{Build, SHARED_DIRECTORY, Shell, agent, assert_contains, cases, wait_until};

cases![sandboxes_are_held_and_confined.only(Old)];

fn sandboxes_are_held_and_confined() {
    agent::uninstall();
    let config = format!("{SHARED_DIRECTORY}/private.toml");
    fs::write(&config, "features = \"mem:128M\"\n").unwrap();
    let daemon = format!(
        "umount /sys/fs/cgroup/unified; exec buildgovernor daemon --config {config} -- \"$@\""
    );
    let mut owner = Build::under("owner", &format!("unshare --mount sh -ec '{daemon}' sh"));
    assert_contains(&owner.sh("buildgovernor status"), "pure cgroup v1");

    let [mut first, mut second] = ["first", "second"].map(Shell::listen);
    let submit = |owner: &mut Build, name: &str| {
        let expression = Derivation::new(name, "mem:128M").expression();
        let settings = "NIX_CONFIG=\"include ${BUILDGOVERNOR_SOCKET%/*}/nix.conf\"";
        owner.sh(&format!(
            "{settings} /usr/bin/nix-build --no-out-link -E '{expression}' >&4 2>&4 &"
        ));
    };
    submit(&mut owner, "first");
    wait_until("the first starts", || first.has_started());
    submit(&mut owner, "second");
    owner.client.wait_for_log("waiting for memory (needs 128M");
    assert!(!second.has_started());

    first.begin("probe allocate 200");
    owner.client.wait_for_log("was killed at the declared mem:128M");
    second.sh("probe allocate 100");
    second.release();
    wait_until("it is returned", || owner.sh("buildgovernor status").contains(" 0 running"));
    owner.finish();
}
