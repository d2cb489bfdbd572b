//! Stock guix-daemon under systemd, connected by `buildgovernor setup`.

use test_kit::Via::{Nix, Run};
use test_kit::drm::{self, GPUS};
use test_kit::guix::Declared::{Features, Nothing, Property};
use test_kit::guix::Kind::{self, Root, Rootless};
use test_kit::guix::{GuixBuild, STOCK_BUILD_USERS, client, connect, wait_for_daemon};
use test_kit::tries::RESTARTED;
use test_kit::untidy::{found_by, let_end, squeeze};
use test_kit::{Status, agent, attempt, cases, median_runnable_compilers, sh, wait_until};

cases![builds_are_governed(Rootless, Root).timeout_secs(360)];

/// One case, because changing the kind of daemon takes longer than the builds.
fn builds_are_governed(kind: Kind) {
    let rule = "[[rule]]\nname = \"ruled-*\"\nneeds = \"mem:64M\"\n";
    let _store = connect(kind, agent::USUAL_OFFER, &(drm::config(1) + rule));
    if let Root = kind {
        check_caps_and_refusals();
    }
    // The daemon's /dev/full dies with the gate, and the next builds need the agent to replace it.
    agent::kill(&["gate"]);
    check_devices();
    agent::offer(agent::USUAL_OFFER);
    check_a_second_try_equals_the_first();
    match kind {
        Root => {
            check_eight_wide_packages();
            check_a_system_test_is_charged_its_vms();
            check_waiting_builds_do_not_exhaust_the_build_users()
        }
        Rootless => {
            check_one_ledger_with_nix_and_run();
            check_it_builds_through_a_restart_and_without_the_agent()
        }
    }
}

fn check_a_second_try_equals_the_first() {
    let mut untidy = client(&["untidy"], Nothing, "exec busybox sh $PATH/untidy-builder guix $out");
    let first = found_by("guix");
    squeeze(&mut untidy, RESTARTED, 1);
    assert_eq!(let_end("guix"), first);
    untidy.wait().succeeded();
}

fn check_a_system_test_is_charged_its_vms() {
    agent::configure(&format!("{} kvm:4", agent::USUAL_OFFER), "count_vms = true");
    sh("chmod 666 /dev/kvm");
    let _client =
        client(&["system-test"], Nothing, "probe keep-vm /dev/kvm & probe keep-vm /dev/kvm");
    agent::wait_for("it is charged", |status| status.remaining["kvm"] == 2);
    sh("chmod 660 /dev/kvm; buildgovernor cancel system-test");
    agent::offer(agent::USUAL_OFFER);
}

/// The guest has no compiler that a Guix sandbox could use, so the probe takes one's name.
fn check_eight_wide_packages() {
    let script = "busybox cp $PATH/probe cc1; busybox yes 0.15 | busybox head -n 8 | busybox xargs -n 1 -P 8 ./cc1 work 4 9999";
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let median =
        median_runnable_compilers(|| drop(client(&names, Nothing, script).wait().succeeded()));
    assert!(median <= 3, "{median}");
    // Only a success makes a package known.
    let is_known = |it: &&serde_json::Value| it["outcome"] == "succeeded" && it["job_bytes"] != 0;
    wait_until("history has them", || {
        agent::history(8).iter().rev().take(8).filter(is_known).count() == 8
    });
}

fn check_one_ledger_with_nix_and_run() {
    let first = GuixBuild::running("first", Features("mem=256M"));
    let nix = Nix.running("from-nix", "mem:128M");
    let run = Run.running("from-run", "mem:128M");
    let status = agent::status();
    assert_eq!(status.grant("first").source, "guix");
    assert_eq!(status.remaining["mem"], 0);

    let second = GuixBuild::waiting("second", Property("mem=256M cpu=1"));
    let behind = Run.waiting("behind", "mem:256M");
    nix.finish();
    run.finish();
    second.finish().said("first holds 256M").said("buildgovernor: admitted after");
    behind.finish();
    first.finish();
}

fn check_caps_and_refusals() {
    let greedy = client(&["ruled-1.0"], Nothing, "probe allocate 128").wait();
    greedy
        .failed()
        .said("buildgovernor: out of memory")
        .said("mem:64M")
        // This one is not in its log, which `guix build` may hide.
        .said("buildgovernor: ruled-1.0: out of memory");
    let huge = client(&["huge"], Features("mem=4"), "true").wait();
    huge.failed().said("buildgovernor: can never run here");
}

fn check_devices() {
    let [gpu, _] = GPUS;
    let script =
        format!("probe drm {}; echo cores=$NIX_BUILD_CORES; : </dev/buildgovernor/grant", gpu.node);
    client(&["holder"], Features("gpu=1 cpu=1"), &script)
        .wait()
        .succeeded()
        .said(gpu.driver)
        .said("cores=1");
    client(&["bystander"], Nothing, &script)
        .wait()
        .failed()
        .said(&format!("{}: No such file", gpu.node));
}

fn check_waiting_builds_do_not_exhaust_the_build_users() {
    const SLOTS: usize = 16;
    let holder = Run.running("holder", "mem:512M");
    let mut clients = Vec::new();
    // In turn, since a new store cannot be opened by several at once.
    for own in ["a", "b"] {
        let names: Vec<String> = (0..SLOTS).map(|index| format!("{own}-{index}")).collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let mut busy = client(&names, Features("mem=64M"), "true");
        // A build takes its user before it joins the line.
        agent::wait_for("every build waits", |status| {
            status.waiting == (clients.len() + 1) * SLOTS || busy.has_exited()
        });
        assert!(!busy.has_exited(), "{}", busy.log());
        clients.push(busy);
    }
    let users = sh("getent group guixbuild").split(',').count();
    assert_eq!(users, STOCK_BUILD_USERS * SLOTS);
    // The others hang up, which saves running their builds.
    let last = clients.into_iter().next_back().unwrap();
    holder.finish();
    last.wait().succeeded();
}

fn check_it_builds_through_a_restart_and_without_the_agent() {
    // A stock guix-daemon takes its builds with it, even if their worker has died first.
    let ended = GuixBuild::running("ended", Features("mem=512M"));
    sh("pkill -KILL --newest --exact guix-daemon; systemctl restart guix-daemon.service");
    ended.client.wait().failed();
    agent::wait_for("its grant is returned", Status::is_idle);
    wait_for_daemon();
    go_without_a_gate();
    client(&["governed"], Nothing, "[ -e /dev/buildgovernor/grant ]").wait().succeeded();

    sh("systemctl stop buildgovernor.service");
    client(&["after-a-stop"], Nothing, "[ ! -e /dev/buildgovernor ]").wait().succeeded();

    // The state after booting with a configuration that has never been good.
    sh(&format!(
        "systemctl stop guix-daemon.service buildgovernor.service
        systemctl stop buildgovernor-builds.scope
        while umount --lazy /run/buildgovernor/gate 2>/dev/null; do :; done
        rm /run/buildgovernor/state/last-good-config.json /var/lib/buildgovernor/last-good-config.json
        echo 'features = \"mem:0\"' >{}
        systemctl start guix-daemon.service",
        agent::CONFIG
    ));
    wait_for_daemon();
    client(&["ungoverned"], Nothing, "[ ! -e /dev/buildgovernor ]").wait().succeeded();
    agent::uninstall();
}

/// The daemon must not be left with a dead gate's node, nor forgotten once it has the real one.
fn go_without_a_gate() {
    let build_ungoverned =
        |name| client(&[name], Nothing, "[ ! -e /dev/buildgovernor ]").wait().succeeded();
    sh("systemctl stop buildgovernor.service; systemctl stop buildgovernor-builds.scope");
    build_ungoverned("after-the-gate");
    sh(
        "systemctl start buildgovernor.service; mv /dev/fuse /dev/fuse.away; pkill -KILL -f '^buildgovernor (gate|stand-in)'",
    );
    wait_until("it is said", || attempt("buildgovernor status").stdout.contains("/dev/fuse"));
    sh("mv /dev/fuse.away /dev/fuse");
    build_ungoverned("with-no-mount");
    sh("systemctl restart buildgovernor.service");
}
