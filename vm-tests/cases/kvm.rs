//! A shared device with a count. The old guest's device filter is covered by the GPU cases.

use test_kit::Via::{self, Nix, Run};
use test_kit::nix::Derivation;
use test_kit::{Build, DENIED, SHARED_DIRECTORY, agent, as_user, cases, sh};

cases![
    builds_take_turns(Nix, Run),
    denied_by_every_path_without_a_grant(Nix, Run),
    usable_whatever_the_nodes_mode,
    bare_name_consumes_nothing(Nix, Run),
    bare_name_is_usable_only_in_its_group(Nix, Run),
    rule_makes_the_bare_name_count(Nix, Run),
];

const OFFER: &str = "cpu:2 mem:512M kvm:1";
const CREATE_VM: &str = "probe kvm /dev/kvm && probe kvm $gate/dev/kvm/kvm";

fn builds_take_turns(via: Via) {
    agent::offer(OFFER);
    let mut first = via.running("first", "kvm:1");
    let mut second = via.waiting("second", "kvm:1");
    let mut third = via.waiting("third", "kvm:1");
    first.sh(CREATE_VM);
    first.finish();
    second.sh(CREATE_VM);
    third.assert_waiting();
    second.finish();
    third.sh(CREATE_VM);
    third.finish();
}

fn denied_by_every_path_without_a_grant(via: Via) {
    agent::offer(OFFER);
    let mut holder = Run.running("holder", "kvm:1");
    let holders_directory = agent::status().grant("holder").directory();
    // Anyone may open this one, so that only the device filter stands in the way.
    let open_to_all = format!("{SHARED_DIRECTORY}/kvm");
    sh(&format!("rm -f {open_to_all}; mknod -m 666 {open_to_all} c 10 232"));
    holder.sh(&format!("probe kvm {open_to_all} && probe kvm {holders_directory}/dev/kvm/kvm"));

    let mut other = match via {
        Run => Run.running("other", ""),
        Nix => Build::of(
            &Derivation::new("other", ""),
            "--option extra-sandbox-paths /run/buildgovernor/gate",
        ),
    };
    other.attempt("probe kvm /dev/kvm").failed();
    other.attempt("probe kvm $gate/dev/kvm/kvm").failed();
    other.attempt(&format!("probe kvm {holders_directory}/dev/kvm/kvm")).failed();
    other.attempt(&format!("probe kvm {open_to_all}")).failed().said(DENIED);
    let own = format!("{SHARED_DIRECTORY}/own-kvm-{}", std::process::id());
    other.attempt(&format!("mknod {own} c 10 232 && probe kvm {own}")).failed().said(DENIED);
    other.finish();
    holder.finish();
}

fn usable_whatever_the_nodes_mode() {
    agent::offer(OFFER);
    sh("chmod 600 /dev/kvm");
    let mut sandboxed = Nix.running("sandboxed", "kvm:1");
    sandboxed.sh(CREATE_VM);
    sandboxed.finish();
    let mut members =
        Build::under("members", &as_user("member", "buildgovernor run --need kvm:1 --"));
    members.sh("probe kvm $gate/dev/kvm/kvm");
    members.finish();
    assert_eq!(sh("stat -c %a /dev/kvm; chmod 660 /dev/kvm"), "600");
}

fn bare_name_consumes_nothing(via: Via) {
    agent::offer(OFFER);
    let mut bare = via.running("bare", "kvm");
    bare.sh(CREATE_VM);
    assert_eq!(agent::status().remaining["kvm"], 1);
    Run.running("counted", "kvm:1").finish();
    bare.finish();
}

fn bare_name_is_usable_only_in_its_group(via: Via) {
    agent::offer(OFFER);
    let mut build = via.running("grouped", "test.kvm");
    build.attempt("probe kvm /dev/kvm").failed();
    build.enter_group("test");
    build.sh(CREATE_VM);
    build.leave_group();
    build.wait_until_denied("probe kvm /dev/kvm");
    build.finish();
}

fn rule_makes_the_bare_name_count(via: Via) {
    agent::configure(OFFER, "[[rule]]\nfeature = \"kvm\"\nneeds = [\"kvm:1\"]");
    let holder = Run.running("holder", "kvm:1");
    let mut bare = via.waiting("bare", "kvm");
    holder.finish();
    bare.sh(CREATE_VM);
    assert_eq!(agent::status().remaining["kvm"], 0);
    bare.finish();
}
