//! What the agent costs: for one command, for trivial Nix builds, at rest, and when its gate dies.
//!
//! Under emulation, most of a `run` is the start of two programs and the kernel's move between
//! cgroups. That alone is more than the aim against `srun`.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use procfs::process::Process;
use rustix::process::{Signal, kill_process};

use test_kit::Guest::Old;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::compare::{compare, compare_in};
use test_kit::{Status, TOOLS, attempt, cases, nix, sh, wait_until};

cases![
    run_against_systemd_run.also(Old),
    run_against_srun.timeout_secs(600),
    trivial_nix_builds.also(Old).timeout_secs(1800),
    at_rest.also(Old).timeout_secs(900),
    without_a_gate.also(Old).timeout_secs(300),
];

const OURS: &str = "buildgovernor run --need mem:256M,cpu:1 -- true";
const SYSTEMD_RUN: &str = "systemd-run --quiet --scope -p MemoryMax=256M -p MemorySwapMax=0 \
                           -p CPUQuota=100% -p AllowedCPUs=0 -- true";
const SRUN: &str = "srun --mem=256M --cpus-per-task=1 true";

const ROUNDS_OF_FORTY: usize = 31;

const SLURM_CONFIG: &str = "ClusterName=bench
SlurmctldHost=guest(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectTypeParameters=CR_CPU_Memory
MpiDefault=none
CommunicationParameters=NoAddrCache
NodeName=guest NodeAddr=127.0.0.1 CPUs=2 RealMemory=1024
PartitionName=all Nodes=guest Default=YES State=UP
";

fn run_against_systemd_run() {
    agent::offer(USUAL_OFFER);
    compare("run, against systemd-run --scope", || time(OURS), || time(SYSTEMD_RUN));
}

fn run_against_srun() {
    agent::offer(USUAL_OFFER);
    fs::write("/etc/slurm/slurm.conf", SLURM_CONFIG).unwrap();
    fs::write("/etc/slurm/cgroup.conf", "ConstrainCores=yes\nConstrainRAMSpace=yes\n").unwrap();
    // Slurm will not listen on a host whose only address is 127.0.0.1.
    sh("busybox ip address add 127.0.0.2/8 dev lo || true");
    sh("systemctl start munge.service; systemctl start slurmctld.service slurmd.service");
    wait_until("the node is idle", || attempt("sinfo --noheader --format %T").stdout == "idle\n");
    compare("run, against srun", || time(OURS), || time(SRUN));
    sh("systemctl stop slurmd.service slurmctld.service munge.service");
}

fn time(command: &str) -> Duration {
    settle();
    let words: Vec<_> = command.split_whitespace().collect();
    let started = Instant::now();
    let status = Command::new(words[0]).args(&words[1..]).status().unwrap();
    assert!(status.success(), "{command} failed");
    started.elapsed()
}

/// All of them clean up after they exit, and that must not fall in the next sample.
fn settle() {
    agent::wait_for("the agent is idle", Status::is_idle);
    Command::new("systemctl").arg("is-system-running").output().unwrap();
}

/// The same daemon builds both, and without the doorbell it is a stock one.
fn trivial_nix_builds() {
    agent::offer(USUAL_OFFER);
    nix::restart_daemon_if_stale();
    let (batch, paths) = (Cell::new(0), nix::setting("sandbox-paths"));
    let stock = Vec::from_iter(paths.split(' ').filter(|path| !path.contains(agent::DOORBELL)));
    let build_forty = |check: &str, paths: &str| {
        let unique = format!("{}-{}", std::process::id(), batch.replace(batch.get() + 1));
        let expression = format!(
            r#"builtins.genList (n: derivation {{ name = "trivial-${{toString n}}"; unique = "{unique}"; system = "x86_64-linux"; builder = "{TOOLS}/sh"; args = [ "-c" "[ {check} /dev/buildgovernor-control ] && : >$out" ]; }}) 40"#
        );
        settle();
        let started = Instant::now();
        let mut client = Command::new("nix-build");
        client.env("NIX_REMOTE", "daemon").args(["--no-out-link", "-j2", "-E", &expression]);
        let output = client.args(["--option", "sandbox-paths", paths]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        started.elapsed()
    };
    compare_in(
        ROUNDS_OF_FORTY,
        "forty trivial Nix builds, against ungoverned",
        || build_forty("-e", &paths),
        || build_forty("! -e", &stock.join(" ")),
    );
}

fn at_rest() {
    const REST: Duration = Duration::from_secs(60);
    agent::offer(USUAL_OFFER);
    sh(&format!("for round in $(seq 20); do {OURS}; done"));
    // Spare threads end after ten seconds.
    sleep(Duration::from_secs(15));
    // The agent announces each change of the load, which falls for minutes after any work.
    while !fs::read_to_string("/proc/loadavg").unwrap().starts_with("0.00") {
        sleep(Duration::from_secs(5));
    }
    let all = ["daemon", "gate", "stand-in"].map(|command| {
        Process::new(agent::process(command).unwrap().as_raw_nonzero().get()).unwrap()
    });
    let sleeps = |process: &Process| -> u64 {
        let threads = process.tasks().unwrap().flatten();
        threads.map(|thread| thread.status().unwrap().voluntary_ctxt_switches.unwrap()).sum()
    };
    let before = all.each_ref().map(sleeps);
    sleep(REST);
    let [agent, gate, stand_in] = [0, 1, 2].map(|which| sleeps(&all[which]) - before[which]);
    println!(
        "=> wake-ups in {REST:?} at rest: {agent} of the agent, {gate} of the gate, and {stand_in} of its stand-in"
    );
    let mebibytes = |figure: &str| {
        let of =
            |it: &Process| it.smaps_rollup().unwrap().memory_map_rollup.0[0].extension.map[figure];
        all.iter().map(of).sum::<u64>() as f64 / f64::from(1 << 20)
    };
    println!(
        "=> memory of all three: {:.1} MiB, or {:.1} with shared pages counted in each",
        mebibytes("Pss"),
        mebibytes("Rss")
    );
}

/// From the kill until the next gate answers.
fn without_a_gate() {
    agent::offer(USUAL_OFFER);
    for victims in [&["gate"][..], &["daemon", "gate"], &["stand-in", "daemon", "gate"]] {
        let gap = |round: u32| {
            settle();
            // systemd restarts a service at a multiple of 250 ms, so the kills are spread over that.
            sleep(Duration::from_millis(250) * round / 21);
            let pids = Vec::from_iter(victims.iter().flat_map(|it| agent::processes(it)));
            let killed = Instant::now();
            pids.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
            while Path::new(agent::GRANTS).exists() {}
            while !Path::new(agent::GRANTS).exists() {
                sleep(Duration::from_millis(5));
            }
            killed.elapsed()
        };
        let mut gaps = Vec::from_iter((0..21).map(gap));
        gaps.sort();
        println!(
            "=> no gate after killing {victims:?}: {:.0?}, and at most {:.0?}",
            gaps[10], gaps[20]
        );
    }
}
