//! With no guest: how soon a subscriber hears of freed capacity, and what following 200 hosts costs.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use futures_util::StreamExt;
use test_kit::compare;
use zbus::zvariant::OwnedValue;

const GOVERNOR: &str = env!("CARGO_BIN_EXE_buildgovernor");
const CONFIG: &str = "features = 'cpu:64 mem:256 gpu:4 kvm:8'
[health]\noverload_threshold = false";
const HOSTS: usize = 200;
const CHANGES: usize = 20;

fn main() {
    let directory = tempfile::tempdir().unwrap();
    let Some(socket) = env::var_os("BUILDGOVERNOR_SOCKET") else {
        let config = directory.path().join("config.toml");
        fs::write(&config, CONFIG).unwrap();
        let mut agent = Command::new(GOVERNOR);
        agent.args(["daemon", "--config"]).arg(config).arg("--").arg(env::current_exe().unwrap());
        return assert!(agent.status().unwrap().success());
    };
    subscriber(socket.as_ref());
    let (one, many) = (follow(directory.path(), 1), follow(directory.path(), HOSTS));
    println!(
        "=> fleet serve with {HOSTS} hosts: {many:.1} MiB at its peak, {:.1} times that with one ({one:.1} MiB)",
        many / one
    );
}

/// A running `cat`, which ends when its input is closed.
fn start_cat(wrapper: &[&str]) -> Child {
    let words = [wrapper, &["cat"]].concat();
    let mut command = Command::new(words[0]);
    let mut cat =
        command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    cat.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    BufReader::new(cat.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    // The kernel reports on a cgroup at most every 10 ms, and a real job outlasts that.
    thread::sleep(Duration::from_millis(50));
    cat
}

fn subscriber(socket: &Path) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut signals = runtime.block_on(async {
        let stream = tokio::net::UnixStream::connect(socket).await.unwrap();
        let builder = zbus::connection::Builder::unix_stream(stream).p2p();
        zbus::MessageStream::from(builder.build().await.unwrap())
    });
    let mut wait_for_gpus = |count: u64| {
        while gpus_left(&runtime.block_on(signals.next()).unwrap().unwrap()) != Some(count) {}
    };
    let signalled = || {
        let mut job = start_cat(&[GOVERNOR, "run", "--need", "gpu:4,mem:1", "--"]);
        wait_for_gpus(0);
        let freed = Instant::now();
        job.stdin = None;
        wait_for_gpus(4);
        let taken = freed.elapsed();
        job.wait().unwrap();
        taken
    };
    let reaped = || {
        let mut job = start_cat(&[]);
        let freed = Instant::now();
        job.wait().unwrap();
        freed.elapsed()
    };
    compare::compare("a job's end reaches a subscriber, against its own parent", signalled, reaped);
}

fn gpus_left(signal: &zbus::Message) -> Option<u64> {
    let (_, mut changed, _): (String, HashMap<String, OwnedValue>, Vec<String>) =
        signal.body().deserialize().ok()?;
    HashMap::<String, u64>::try_from(changed.remove("Remaining")?).ok()?.remove("gpu")
}

/// In MiB. Each host is a connection to the one agent, so all of them change at once.
fn follow(directory: &Path, hosts: usize) -> f64 {
    let ssh = directory.join("ssh");
    fs::write(&ssh, format!("#!/bin/sh\nexec '{GOVERNOR}' relay\n")).unwrap();
    fs::set_permissions(&ssh, fs::Permissions::from_mode(0o755)).unwrap();
    let lines = (0..hosts).map(|number| format!("ssh://host{number} - - - - - - YSBi\n"));
    fs::write(directory.join("machines"), String::from_iter(lines)).unwrap();
    let out = directory.join(format!("out-{hosts}"));
    let mut fleet = Command::new(GOVERNOR)
        .args(["fleet", "--machines", "machines", "serve", "--directory"])
        .arg(&out)
        .current_dir(directory)
        .env("PATH", directory)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let wait_until_all_have = |slots: &str| {
        let listed = || fs::read_to_string(out.join("distcc-hosts")).unwrap_or_default();
        while listed().matches(slots).count() != hosts {
            thread::sleep(Duration::from_millis(5));
        }
    };
    for _ in 0..CHANGES {
        wait_until_all_have("/64\n");
        let mut job = start_cat(&[GOVERNOR, "run", "--need", "cpu:32,mem:1", "--"]);
        wait_until_all_have("/33\n");
        job.wait().unwrap();
    }
    let status = fs::read_to_string(format!("/proc/{}/status", fleet.id())).unwrap();
    fleet.kill().unwrap();
    fleet.wait().unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}
