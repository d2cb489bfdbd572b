//! A shared device with a count. The old guest's device filter is covered by the GPU cases.

use test_kit::Via::{self, Nix, Run};
use test_kit::nix::Derivation;
use test_kit::{
    Build, DENIED, SHARED_DIRECTORY, agent, as_user, assert_contains, cases, sh, wait_until,
};

cases![
    builds_take_turns(Nix, Run),
    denied_by_every_path_without_a_grant(Nix, Run),
    usable_whatever_the_nodes_mode,
    bare_name_consumes_nothing(Nix, Run),
    bare_name_is_usable_only_in_its_group(Nix, Run),
    rule_makes_the_bare_name_count(Nix, Run),
    known_builds_never_have_more_vms_than_are_offered,
    a_vm_from_before_a_restart_counts_until_it_ends,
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

/// A build of the package `testN` makes N.
fn make_vms(build: &mut Build) -> u64 {
    let (name, count) = (build.name().to_owned(), build.name()[4..5].parse().unwrap());
    build.sh(&format!("for n in $(seq {count}); do probe keep-vm /dev/kvm >/dev/null & done"));
    agent::wait_for("its VMs are seen", |it| it.grant(&name).usage.as_ref().unwrap().vms == count);
    count
}

fn known_builds_never_have_more_vms_than_are_offered() {
    agent::configure("cpu:2 mem:512M kvm:4", "count_vms = true");
    // By the kernel's own count, less the guest's lasting one.
    let real_vms =
        || sh("ls -l /proc/*/fd 2>/dev/null | grep -c kvm-vm").parse::<u64>().unwrap() - 1;
    let mut unknown = ["test1-1", "test2-1", "test3-1"].map(|name| Nix.running(name, "kvm"));
    unknown.iter_mut().for_each(|build| _ = make_vms(build));
    assert_eq!(real_vms(), 6);
    assert_contains(&sh("buildgovernor status"), "3 VMs");
    unknown.into_iter().for_each(|build| drop(build.finish()));

    let names = ["test3-2", "test2-2", "test3-3", "test1-2", "test2-3"];
    let mut waiting = Vec::from(names.map(|name| Nix.submit(name, "kvm")));
    agent::wait_for("all have arrived", |status| status.grants.len() == names.len());
    let (mut running, mut most) = (Vec::new(), 0);
    while !(waiting.is_empty() && running.is_empty()) {
        wait_until("one runs", || {
            !running.is_empty() || waiting.iter_mut().any(|it| it.has_started())
        });
        while let Some(index) = waiting.iter_mut().position(|it| it.has_started()) {
            make_vms(&mut waiting[index]);
            running.push(waiting.remove(index));
        }
        most = most.max(real_vms());
        running.remove(0).finish();
    }
    assert!((3..=4).contains(&most), "{most} VMs at once");
}

fn a_vm_from_before_a_restart_counts_until_it_ends() {
    agent::configure("cpu:2 mem:512M kvm:4", "count_vms = true");
    let mut build = Nix.running("test2-1", "kvm");
    make_vms(&mut build);
    agent::kill(&["daemon"]);
    let has = |count| {
        agent::wait_for(&format!("it has {count}"), |status| {
            status.grant("test2-1").usage.as_ref().is_some_and(|usage| usage.vms == count)
        })
    };
    has(2);
    build.sh("kill $!");
    has(1);
    build.finish();
}
