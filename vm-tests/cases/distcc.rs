//! A real distccd, connected by `setup --distcc`.

use std::fs;
use std::net::TcpStream;

use test_kit::Via::Run;
use test_kit::{Process, SHARED_DIRECTORY, agent, assert_contains, attempt, cases, sh, wait_until};

cases![it_serves_as_a_stock_server_would_and_is_never_overfilled.timeout_secs(300)];

const FILES: usize = 5;
const SETTINGS: &str = "ALLOWEDNETS=127.0.0.1\nLISTENER=127.0.0.1\nJOBS=16\nNICE=0\n";

/// Makes compilers whose objects say which of them ran, and in what cgroup.
pub fn install_telltales(paths: &str) {
    let script = r#"#!/bin/sh
        until [ "$1" = -o ]; do shift; done
        read -r cgroup </proc/self/cgroup; echo "$0 $cgroup" >"$2""#;
    fs::write("/tmp/telltale", script).unwrap();
    sh(&format!("for path in {paths}; do install -D /tmp/telltale $path; done"));
}

/// The telltale that the server ran, and whether it had a grant. Nothing, if it refused.
pub fn served(compiler: &str) -> Option<(String, bool)> {
    wait_until("distccd listens", || TcpStream::connect("127.0.0.1:3632").is_ok());
    // Each has its own record of the hosts that have refused it.
    let outcome = attempt(&format!(
        "cd $(mktemp -d); echo 'int x;' >f.i
        DISTCC_HOSTS=127.0.0.1 DISTCC_FALLBACK=0 DISTCC_DIR=$PWD distcc {compiler} -c f.i -o f.o; cat f.o"
    ));
    let (ran, cgroup) = outcome.stdout.split_once(' ')?;
    Some((ran.to_owned(), cgroup.contains("/builds/")))
}

/// One case, since `setup` and its undo take longer than the compiles.
fn it_serves_as_a_stock_server_would_and_is_never_overfilled() {
    agent::offer(agent::USUAL_OFFER);
    let telltales = "/usr/bin/tcc /opt/cross/bin/tcc /opt/cross/usr/bin/tcc /opt/first/tcc";
    install_telltales(telltales);
    let configure = |more: &str| fs::write("/etc/default/distcc", [SETTINGS, more].concat());
    sh("ln -sf /usr/bin/distcc /usr/lib/distcc/tcc; rm -f /usr/lib/distcc/cc");

    configure("DISTCC_CMDLIST=/etc/distcc/commands\n").unwrap();
    let refusal = attempt("buildgovernor setup --distcc").stderr;

    configure("PATH=/opt/first:/usr/bin\n").unwrap();
    let ask = || {
        ["tcc", "/usr/bin/tcc", "/bin/tcc", "/opt/cross/bin/tcc", "/opt/cross/usr/bin/tcc"]
            .map(served)
    };
    sh("systemctl restart distcc.service; buildgovernor setup --distcc");
    let governed = ask();
    let list = sh("cat /usr/local/libexec/buildgovernor-distcc/commands");
    check_two_clients_never_overfill_the_server();
    agent::uninstall();
    let stock = ask();
    let unit = sh("systemctl cat distcc.service");
    sh(&format!("systemctl stop distcc.service; rm {telltales} /usr/lib/distcc/tcc"));

    let expected = |has_grant: bool| {
        let ran = |compiler: &str, has_grant| Some((compiler.to_owned(), has_grant));
        let (first, own) = (ran("/opt/first/tcc", has_grant), ran("/usr/bin/tcc", has_grant));
        [first, own, ran("/bin/tcc", false), None, None]
    };
    assert_eq!(stock, expected(false));
    assert_eq!(governed, expected(true));
    assert!(!list.lines().any(|line| line.ends_with("/cc")), "{list}");
    assert!(!unit.contains("buildgovernor"), "{unit}");
    assert_contains(&refusal, "has a DISTCC_CMDLIST of its own");
}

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

fn check_two_clients_never_overfill_the_server() {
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
}
