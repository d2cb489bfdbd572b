//! Real dispatchers and two unequal builders, over real ssh.

use std::fs;
use std::path::Path;

use test_kit::farm::{Builder, Dispatcher};
use test_kit::guix::{self, Declared::Features, QUICK_GUILE};
use test_kit::nix::Derivation;
use test_kit::{MIB, Process, Shell, assert_contains, attempt, cases, sh, wait_until};

cases![
    two_nix_dispatchers_send_builds_where_they_fit.timeout_secs(300),
    what_one_builder_learns_routes_and_sizes_a_build_on_another,
    a_builder_that_can_take_nothing_is_named_with_the_cause,
    distcc_follows_the_host_list,
    guix_offloads_to_the_free_host_and_postpones_when_all_are_full.timeout_secs(400),
    the_load_decides_whether_a_host_accepts,
];

fn builders() -> (Builder, Builder) {
    (Builder::start("big", 2, "cpu:4 mem:512M"), Builder::start("small", 3, "cpu:2 mem:128M"))
}

fn two_nix_dispatchers_send_builds_where_they_fit() {
    let (big, mut small) = builders();
    small.scheme = "ssh";
    let [one, two] = ["one", "two"].map(|name| Dispatcher::start(name, &[&big, &small]));

    let mut large = Shell::listen("large");
    let large_client = one.build(&[&Derivation::new("large", "mem:384M")]);
    assert!(big.runs(&mut large));

    // There is room for two of these, and both dispatchers see the same two places.
    let mut shells = ["a", "b", "c"].map(Shell::listen);
    let [a, b, c] = ["a", "b", "c"].map(|name| Derivation::new(name, "mem:128M"));
    let clients = [one.build(&[&a, &b]), two.build(&[&c])];
    let started =
        |shells: &mut [Shell]| shells.iter_mut().map(Shell::has_started).collect::<Vec<_>>();
    wait_until("two run and one is postponed", || {
        started(&mut shells).iter().filter(|has| **has).count() == 2
            && clients.iter().any(|client| client.log().contains("is postponed: "))
    });
    for (builder, grants) in [(&big, 2), (&small, 1)] {
        let status = builder.status();
        assert_eq!((status.grants.len(), status.waiting, status.remaining["mem"]), (grants, 0, 0));
    }

    // Nothing is sent, and nothing fails, while one builder is drained and the other is dead.
    big.sh("buildgovernor drain");
    small.sh("buildgovernor drain");
    let last = started(&mut shells).iter().position(|has| !has).unwrap();
    shells.swap(0, last);
    let [last, running @ ..] = &mut shells;
    running.iter_mut().chain([&mut large]).for_each(Shell::release);
    large_client.wait().succeeded();
    let is_back = |shell: &Shell| one.has_built(shell.name()) || two.has_built(shell.name());
    wait_until("their results are back", || running.iter().all(is_back));
    small.host.power_off();

    let mut late = Shell::listen("late");
    let mut late_client = two.build(&[&Derivation::new("late", "mem:64M")]);
    late_client.wait_for_log("late is postponed: ssh-ng://root@127.0.0.2:2222: drained; ssh:");
    assert!(big.status().is_idle() && !last.has_started());

    big.sh("buildgovernor undrain");
    for shell in [last, &mut late] {
        assert!(big.runs(shell));
        shell.release();
    }
    clients.into_iter().chain([late_client]).for_each(|client| drop(client.wait().succeeded()));
}

/// Only their daemons have `big-parallel`.
fn what_one_builder_learns_routes_and_sizes_a_build_on_another() {
    let (big, mut small) = builders();
    small.jobs_and_speed = "- 9";
    let mut dispatcher = Dispatcher::start("one", &[&big, &small]);
    let submit = |name: &str| {
        (Shell::listen(name), dispatcher.build(&[&Derivation::new(name, "big-parallel")]))
    };
    let learns = |builder: &Builder, text: &str| {
        wait_until("the other has heard", || {
            builder.sh("buildgovernor history --json").contains(text)
        })
    };

    let (mut modest, client) = submit("modest-1");
    assert!(small.runs(&mut modest));
    sh("grep -qa -e -oServerAliveCountMax=12 /proc/[0-9]*/environ");
    modest.sh("probe work 60 9999 0.6");
    modest.release();
    client.wait().succeeded();

    let (mut first_try, client) = submit("vast-1");
    assert!(small.runs(&mut first_try));
    first_try.begin("probe allocate 200");
    client.wait().failed().said("out of memory");
    learns(&big, "out-of-memory");
    let (mut second_try, client) = submit("vast-1");
    assert!(big.runs(&mut second_try));
    second_try.sh("probe allocate 200");
    second_try.release();
    client.wait().succeeded();

    small.sh("buildgovernor drain");
    let (mut modest, client) = submit("modest-2");
    assert!(big.runs(&mut modest));
    assert!((60 * MIB..80 * MIB).contains(&big.status().grant("modest-2").held["mem"]));
    modest.release();
    client.wait().succeeded();
    dispatcher.fleet.wait_for_log("vast-1 goes to ssh-ng://root@127.0.0.2:2222: it is the best by speed and load that has room (ssh-ng://root@127.0.0.3:2222: too small for");
}

fn a_builder_that_can_take_nothing_is_named_with_the_cause() {
    let (stopped, mut closed) = builders();
    closed.user = "stranger";
    sh("sed -i 's/^stranger:!/stranger:*/' /etc/shadow");
    stopped.serve("sh -c 'nix-daemon & until [ -S /nix/var/nix/daemon-socket/socket ]; do sleep 0.1; done; kill -9 $!'");
    let mut dispatcher = Dispatcher::spawn("one", &[&stopped, &closed]);
    let causes = [
        "nix-daemon is not running",
        "its ssh user may not reserve: only root and the group `buildgovernor`",
    ];
    dispatcher.fleet.wait_for_log(causes[1]);
    wait_until("both count as full", || {
        stopped.sh("buildgovernor status").contains(causes[0]) && dispatcher.max_jobs() == [0, 0]
    });

    let list = format!("--machines {}/machines", dispatcher.host.directory);
    let table = sh(&format!("buildgovernor fleet {list}"));
    let findings =
        attempt(&format!("buildgovernor doctor {list} --directory {}", dispatcher.file("")))
            .exited(1);
    let mut client = dispatcher.build(&[&Derivation::new("stuck", "")]);
    for cause in causes {
        assert_contains(&table, cause);
        assert_contains(&findings.stdout, cause);
        client.wait_for_log(cause);
    }
}

fn distcc_follows_the_host_list() {
    let (big, small) = builders();
    for builder in [&big, &small] {
        let address = &builder.address;
        builder.serve(&format!(
            "distccd --daemon --no-detach --jobs 1 --listen {address} --allow 127.0.0.0/8"
        ));
    }
    let client = Dispatcher::start("one", &[&big, &small]);
    let directory = &client.host.directory;
    fs::write(format!("{directory}/a.c"), "int a;\n").unwrap();
    std::os::unix::fs::symlink(client.file("distcc-hosts"), format!("{directory}/hosts")).unwrap();
    let compile = || {
        sh(&format!(
            "cd {directory}; DISTCC_DIR=$PWD DISTCC_VERBOSE=1 distcc gcc -c a.c 2>&1 | grep 'completed ok'"
        ))
    };
    for (full, free) in [(&big, &small), (&small, &big)] {
        wait_until("its distccd listens", || {
            std::net::TcpStream::connect((free.address.as_str(), 3632)).is_ok()
        });
        let hog = full.hold(&format!("cpu:{}", full.status().capacity["cpu"]));
        client.wait_for_room_on(&[free]);
        assert_contains(&compile(), &format!("on {}/", free.address));
        hog.finish();
    }
}

fn guix_offloads_to_the_free_host_and_postpones_when_all_are_full() {
    let (big, small) = builders();
    let dispatcher = Dispatcher::start("one", &[&big, &small]);
    // All three sign with the one key, and only the dispatcher has machines.
    sh(&format!(
        "[ -e /etc/guix/signing-key.pub ] || guix archive --generate-key
        echo \"(acl (entry $(cat /etc/guix/signing-key.pub) (tag (guix import))))\" >/etc/guix/acl
        cp /etc/guix/acl /etc/guix/signing-key.* {}",
        dispatcher.file("")
    ));
    for builder in [&big, &small] {
        builder.serve(
            "unshare --mount sh -c 'mount --bind /run/buildgovernor/gate/full /dev/full
            exec guix-daemon --no-substitutes --no-offload'",
        );
    }
    let as_etc_guix = format!("env GUIX_CONFIGURATION_DIRECTORY={}", dispatcher.file(""));
    dispatcher.host.boot(&format!("{as_etc_guix} {QUICK_GUILE} guix-daemon --no-substitutes"));
    let socket = format!("{}/var-guix/daemon-socket/socket", dispatcher.host.directory);

    // The big one has job slots left, and too little memory.
    let (on_big, on_small) = (big.hold("mem:448M"), small.hold("mem:128M"));
    dispatcher.wait_for_room_on(&[&big]);
    wait_until("guix-daemon listens", || Path::new(&socket).exists());
    let script = "busybox cat /dev/buildgovernor/grant";
    let build = guix::command_for(&["offloaded"], Features("mem=128M"), script);
    let command = format!("env OFFLOAD=1 GUIX_DAEMON_SOCKET={socket} {build}");
    let mut client = Process::spawn("guix", &command);
    client.wait_for_log("waiting for locks or build slots");

    on_small.finish();
    // Each step starts Guix on the builder anew, which is slow under emulation.
    for step in
        ["acquired build slot", "sending 2 store items", "drv' to '127.0.0.3'", "\"mem:128M\""]
    {
        client.wait_for_log(step);
    }
    client.wait().succeeded();
    on_big.finish();
}

/// The agent is shown a load of our choosing. The guest has two cores.
fn the_load_decides_whether_a_host_accepts() {
    let status = |load: &str| {
        fs::write("/tmp/loadavg", format!("{load} 0.00 0.00 1/100 1\n")).unwrap();
        sh("unshare --mount sh -ec 'mount --bind /tmp/loadavg /proc/loadavg
            buildgovernor daemon --config /dev/null -- buildgovernor run --no-wait -- buildgovernor status --all'")
    };
    assert_contains(&status("0.25"), "Dispatchers are told: accepting; ");
    assert_contains(
        &status("2.00"),
        "not accepting: overloaded (load 1.00, and the threshold is 0.8)",
    );
}
