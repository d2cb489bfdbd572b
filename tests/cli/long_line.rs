//! What a long line costs the agent.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use procfs::process::Process;
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use test_kit::bus::Bus;
use test_kit::wait_until;

/// Sixteen times as many cost far over sixteen times as much, if each end looks at all the others.
#[test]
fn closing_leases_costs_in_proportion() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    // Either cost can double by chance. So the small one is a median, and the large one is retried.
    let mut costs = [125; 7].map(cost_of_closing);
    costs.sort_unstable();
    let (few, mut many) = (costs[3], Vec::new());
    let mut tries = (0..3).map(|_| cost_of_closing(2000)).inspect(|cost| many.push(*cost));
    assert!(tries.any(|cost| cost < 34 * few), "{few} ns for 125 leases, and {many:?} for 2000");
}

/// The agent's CPU time, in nanoseconds, when it finds this many leases closed. Half of them wait.
fn cost_of_closing(count: usize) -> u64 {
    let granted = count / 2;
    let (_directory, mut agent, socket) = start_agent(&format!("licence:{granted}"));
    let pid = socket_peercred(UnixStream::connect(&socket).unwrap()).unwrap().pid;
    let cpu_times = || -> BTreeMap<i32, u64> {
        let threads = Process::new(pid.as_raw_nonzero().get()).unwrap().tasks().unwrap().flatten();
        threads
            .filter_map(|thread| Some((thread.tid, thread.schedstat().ok()?.sum_exec_runtime)))
            .collect()
    };

    let bus = Bus::on_socket(&socket).unwrap();
    let acquire = |_| bus.acquire_quietly(&["licence:1"], &[]).unwrap();
    let leases = Vec::from_iter((0..count).map(acquire));
    wait_until("they are granted", || bus.status().unwrap().waiting == count - granted);
    kill_process(pid, Signal::STOP).unwrap();
    let before = cpu_times();
    drop(leases);
    kill_process(pid, Signal::CONT).unwrap();
    wait_until("all are gone", || bus.status().unwrap().is_idle());
    let cost =
        cpu_times().iter().map(|(thread, time)| time - before.get(thread).unwrap_or(&0)).sum();
    assert!(agent.wait().unwrap().success());
    cost
}

#[test]
fn a_client_that_hangs_up_in_the_middle_of_a_request_leaves_no_grant() {
    let (_directory, mut agent, socket) = start_agent("licence:1");
    (0..200).for_each(|_| Bus::on_socket(&socket).unwrap().acquire_and_leave(&["licence:1"]));
    let bus = Bus::on_socket(&socket).unwrap();
    let last = bus.acquire(&["licence:1"], &[]).unwrap();
    wait_until("the last is granted", || bus.state(&last) == "granted");
    assert!(agent.wait().unwrap().success());
}

/// Returns its directory, its process and its socket. It ends when its input is closed, so also
/// when a test fails.
fn start_agent(features: &str) -> (tempfile::TempDir, Child, String) {
    let directory = tempfile::tempdir().unwrap();
    let config = directory.path().join("c.toml");
    std::fs::write(&config, format!("features = '{features}'")).unwrap();
    let mut agent = Command::new(env!("CARGO_BIN_EXE_buildgovernor"))
        .args(["daemon", "--config"])
        .arg(config)
        .args(["--", "sh", "-c", "echo $BUILDGOVERNOR_SOCKET; cat"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let socket = BufReader::new(agent.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (directory, agent, socket)
}
