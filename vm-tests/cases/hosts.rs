//! Hosts that differ from Debian's defaults: other daemons, tuned ones, and risky settings.

use std::fs;

use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::nix::{self, Derivation, PretendedVersion};
use test_kit::{Build, MIB, Shell, TOOLS, as_user, attempt, cases, cgroups, sh, wait_until};

cases![
    a_sandbox_that_is_launched_as_lix_does_is_governed,
    lix_gets_no_hook_and_disk_follows_the_build_directory,
    a_users_own_store_is_governed_or_said_not_to_be,
    doctor_tries_a_real_build,
    doctor_names_what_would_lose_builds,
    the_pool_leaves_some_swap_to_the_host,
];

fn a_sandbox_that_is_launched_as_lix_does_is_governed() {
    agent::offer(USUAL_OFFER);
    let holder = Run.running("holder", "mem:512M");
    let mut build = Build::under("lix", &format!("{TOOLS}/launcher lix mem:256M"));
    agent::wait_for("it waits", |status| {
        status.grants.iter().any(|it| it.name == "lix" && it.state == "waiting")
    });
    build.assert_waiting();
    holder.finish();
    assert_eq!(cgroups::memory_limit(build.pid()), Some(256 * MIB));
    build.sh("cat $gate/grant");
    build.finish();
}

fn lix_gets_no_hook_and_disk_follows_the_build_directory() {
    agent::offer(USUAL_OFFER);
    let (_lix, settings) = (
        PretendedVersion::new("nix (Lix, like Nix) 2.95.1"),
        fs::read_to_string(nix::CONFIG).unwrap(),
    );
    sh("mkdir -p /mnt/small; mount -t tmpfs -o size=512M none /mnt/small");
    fs::write(nix::CONFIG, format!("build-dir = /mnt/small/not/yet\n{settings}")).unwrap();
    agent::configure(&format!("{USUAL_OFFER} disk"), "nix_build_hook = true");
    let status = attempt("buildgovernor status --json");
    fs::write(nix::CONFIG, settings).unwrap();
    sh("umount --lazy /mnt/small");
    attempt("grep build-hook /run/buildgovernor/nix.conf").exited(1);
    status.said("disk:512M").said("Lix 2.95 cannot speak to our build hook");
}

fn a_users_own_store_is_governed_or_said_not_to_be() {
    let limit_of = |name: &str| {
        let mut shell = Shell::listen(name);
        fs::write("/tmp/own.nix", Derivation::new(name, "mem:64M").expression()).unwrap();
        let command = "nix-build --no-out-link --store /home/member/store /tmp/own.nix";
        let client = test_kit::Process::spawn(name, &as_user("member", command));
        let limit = cgroups::memory_limit(shell.pid());
        shell.release();
        client.wait().succeeded();
        limit
    };
    agent::offer(USUAL_OFFER);
    assert_eq!(limit_of("unbelieved"), None);
    attempt("buildgovernor doctor").exited(1).said("such builds are not governed");

    agent::configure(USUAL_OFFER, "daemon_users = 'member'");
    assert_eq!(limit_of("believed"), Some(64 * MIB));
    assert!(!sh("buildgovernor status").contains("not governed"));
}

/// No file shows that this daemon has no sandbox.
fn doctor_tries_a_real_build() {
    agent::configure(USUAL_OFFER, "[[rule]]\nname = '*'\nneeds = 'mem:128M'");
    sh("systemctl stop nix-daemon.service nix-daemon.socket
        systemd-run --quiet --collect --unit tuned nix-daemon --option sandbox false");
    wait_until("it listens", || attempt("nix-store --store daemon --gc --print-roots").code == 0);
    let outcome = attempt("buildgovernor doctor");
    sh("systemctl stop tuned; systemctl start nix-daemon.socket nix-daemon.service");
    outcome.exited(1).said("a small Nix build did not get its limit");
    attempt("buildgovernor doctor").succeeded().said("a small one got its limit");
}

fn doctor_names_what_would_lose_builds() {
    agent::offer(USUAL_OFFER);
    sh("cp /usr/bin/sleep /tmp/.guix-daemon-wrapped
        systemd-run --quiet --unit of-nixos /tmp/.guix-daemon-wrapped 600
        systemd-run --quiet --unit systemd-oomd sleep 600
        systemctl set-property --runtime buildgovernor.slice ManagedOOMMemoryPressure=kill
        echo 2 >/proc/sys/vm/panic_on_oom");
    let outcome = attempt("buildgovernor doctor");
    sh("echo 0 >/proc/sys/vm/panic_on_oom; systemctl stop of-nixos systemd-oomd
        rm -r /run/systemd/system.control/buildgovernor.slice.d");
    let outcome = outcome.exited(1).said("guix-daemon is not connected").said("will panic");
    outcome.said("ManagedOOMMemoryPressure=auto on buildgovernor.slice");
}

fn the_pool_leaves_some_swap_to_the_host() {
    agent::offer(USUAL_OFFER);
    // A new device each time, since udev may have a used one open, and then it cannot be reset.
    sh("modprobe zram; device=zram$(cat /sys/class/zram-control/hot_add)
        echo 256M >/sys/block/$device/disksize; mkswap --quiet /dev/$device; swapon /dev/$device");
    let build = Nix.running("swapped", "");
    let pool = cgroups::all().into_iter().find(|it| it.ends_with("elastic")).unwrap();
    wait_until("the pool has its share", || {
        let share = fs::read_to_string(pool.join("memory.swap.max")).unwrap();
        share.trim().parse::<u64>().is_ok_and(|bytes| (223 * MIB..=224 * MIB).contains(&bytes))
    });
    build.finish();
    sh("swapoff --all");
}
