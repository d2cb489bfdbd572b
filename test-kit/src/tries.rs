//! Builds that can be restarted, and batches of them that do not fit in memory together.

use std::time::Duration;
use std::{env, thread};

use fastrand::Rng;
use rustix::process::{Signal, kill_process};

use super::guix::{self, Declared};
use super::mix::{self, Package};
use super::{Process, TOOLS, agent};

pub const RESTARTED: &str = "restarted in a clean sandbox";
const BATCH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Daemon {
    Nix,
    Guix,
}

/// For `nix-build`. It takes away the shared directory, which rules a restart out.
pub fn own_sandbox() -> String {
    let programs = "/usr /lib64=/usr/lib64 /lib=/usr/lib";
    format!("--option sandbox-paths '{TOOLS} {programs} /dev/buildgovernor={}'", agent::DOORBELL)
}

/// Its script fails, and says WRONG, unless it has its sandbox to itself from start to end.
pub fn checked((name, script): Package) -> Package {
    let (before, after) = ("[ ! -e 1 ] && touch $(seq 99)", "rm $(seq 99)");
    (name, format!("if {before} && {script} && {after}; then :; else echo WRONG; false; fi"))
}

pub fn start(daemon: Daemon, packages: &[Package], version: u32) -> Process {
    if daemon == Daemon::Nix {
        return mix::start(packages, version, &format!("-j{BATCH} {}", own_sandbox()));
    }
    let names = Vec::from_iter(packages.iter().map(|(name, _)| format!("{name}-{version}")));
    let cases = packages.iter().map(|(name, script)| format!("*-{name}-{version}) {script};; "));
    let script = format!("case $out in {} esac; echo {}", String::from_iter(cases), mix::END);
    guix::client(&Vec::from_iter(names.iter().map(String::as_str)), Declared::Nothing, &script)
}

pub fn build(daemon: Daemon, packages: &[Package], version: u32) -> mix::Run {
    mix::finish(start(daemon, packages, version), packages.len())
}

/// Each fits alone in the usual offer. Half of the names are reused, and so have a wrong history.
fn random_batch(random: &mut Rng) -> Vec<Package> {
    let mut package = |letter: char| {
        let (size, seconds) = (random.choice([8, 60, 150, 250, 350, 440]).unwrap(), random.f64());
        let rate = random.choice([150, 400, 9999]).unwrap();
        let work = |program: &str, size: u64| format!("{program} work {size} {rate} {seconds:.1}");
        let script = match random.usize(..5) {
            0 => format!("cp $(which probe) ld && {}", work("./ld", size)),
            1 => format!("{{ {0} & {0} && wait $!; }}", work("probe", size / 2)),
            2 => format!("dd if=/dev/zero of=/dev/shm/data bs=1M count={size} 2>/dev/null"),
            _ => work("probe", size),
        };
        let family =
            if random.bool() { "old".to_owned() } else { format!("new{}", random.u32(..)) };
        checked((format!("{family}-{letter}"), format!("sleep {:.1} && {script}", random.f64())))
    };
    ('a'..).take(BATCH).map(&mut package).collect()
}

/// Has Nix build random batches. With `crashes`, the agent is killed during restarts. A build may
/// then fail, but never go wrong.
pub fn soak(builds: usize, crashes: bool) {
    let seed = env::var("VM_SEED").unwrap().parse().unwrap();
    let (mut recipes, mut random) = (Rng::with_seed(seed), Rng::with_seed(!seed));
    let (mut restarts, mut lost, mut kills) = (0, 0, 0);
    for version in 0..builds / BATCH {
        let mut client = start(Daemon::Nix, &random_batch(&mut recipes), version as u32);
        let mut seen = 0;
        while crashes && !client.has_exited() {
            let begun = client.log().matches("restarting at").count();
            if let Some(pid) = (begun > seen).then(|| agent::process("daemon")).flatten() {
                thread::sleep(Duration::from_millis(random.u64(..1000)));
                kills += usize::from(kill_process(pid, Signal::KILL).is_ok());
            }
            seen = begun;
            thread::sleep(Duration::from_millis(10));
        }
        let run = mix::finish(client, BATCH);
        assert!(!run.log.contains("WRONG") && (crashes || run.lost == 0), "{}", run.log);
        assert!(crashes || !run.log.contains("frozen"), "{}", run.log);
        (restarts, lost) = (restarts + run.log.matches(RESTARTED).count(), lost + run.lost);
    }
    println!(
        "=> seed {seed}, {builds} builds: {restarts} restarts, {kills} agents killed, {lost} lost"
    );
}
