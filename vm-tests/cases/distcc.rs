//! A real distccd, connected by `setup --distcc`.

use std::fs;

use crate::harness::{Guest::Current, cases};
use crate::kit::Via::Run;
use crate::kit::{Process, SHARED_DIRECTORY, agent, sh};

cases![two_clients_never_overfill_the_server.only(Current).timeout_secs(300)];

const FILES: usize = 8;
const SETTINGS: &str = "ALLOWEDNETS=127.0.0.1\nLISTENER=127.0.0.1\nJOBS=16\nNICE=0\n";

/// With no fallback, a compile that the server does not do is a failure.
fn flood(name: &str) -> (String, Process) {
    let directory = format!("{SHARED_DIRECTORY}/distcc-{}-{name}", std::process::id());
    fs::create_dir(&directory).unwrap();
    for number in 0..FILES {
        fs::write(
            format!("{directory}/f{number}.c"),
            format!("int {name}{number}(int x) {{ return x * {number} + 7; }}\n"),
        )
        .unwrap();
    }
    let objects: String = (0..FILES).map(|number| format!(" f{number}.o")).collect();
    let environment =
        format!("DISTCC_HOSTS=127.0.0.1/{FILES} DISTCC_FALLBACK=0 DISTCC_DIR={directory}");
    let make =
        format!("env {environment} make -s -j{FILES} -C {directory} CC='distcc gcc'{objects}");
    (directory, Process::spawn(name, &make))
}

fn two_clients_never_overfill_the_server() {
    agent::offer("cpu:2 mem:512M");
    fs::write("/etc/default/distcc", SETTINGS).unwrap();
    sh("systemctl restart distcc.service; buildgovernor setup --distcc");

    // Cores are free, and memory is not.
    let hog = Run.running("hog", "mem:512M");
    let mut clients = [flood("a"), flood("b")];
    agent::wait_for("the compiles queue", |status| status.waiting >= 6);
    assert_eq!(agent::status().remaining["cpu"], 2);
    hog.finish();

    let mut most = 0;
    while !clients.iter_mut().all(|(_, make)| make.has_exited()) {
        let compilers = sh("ps -ww -o cgroup:200= -C cc1,as || true");
        // ps has a dash for one that ended as it looked.
        let mut cgroups = compilers.lines().filter(|cgroup| cgroup.trim() != "-");
        assert!(cgroups.all(|cgroup| cgroup.contains("/builds/")), "{compilers}");
        let granted =
            agent::status().grants.iter().filter(|grant| grant.state == "granted").count();
        most = most.max(granted);
    }
    assert_eq!(most, 2);

    for (directory, make) in clients {
        assert_eq!(make.wait().succeeded().stderr, "");
        sh(&format!(
            "cd {directory}; for source in *.c; do gcc -c $source -o local; cmp local ${{source%c}}o; done"
        ));
    }
    agent::uninstall();
    assert_eq!(
        sh(
            "systemctl show --value --property Environment distcc.service; systemctl stop distcc.service"
        ),
        ""
    );
}
