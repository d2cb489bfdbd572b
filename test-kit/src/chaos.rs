//! Nix, Guix and `run` builds, while clients, builds, the agent and the gate are killed at random.
//!
//! Every builder lingers until it is told to end, so the process list says exactly what runs. The
//! seed fixes the builds and the odds; which moment a kill finds is up to the machine.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};

use super::guix::{self, Declared, Kind};
use super::wait::PATIENCE;
use super::{MIB, Process, Status, TOOLS, Via, agent, cgroups, command_lines, nix, sh, wait_until};

const MEMORY_MIB: u64 = 512;
const LICENCES: u64 = 2;
const CLIENTS: usize = 6;

/// One client, and the builds that it asked for. They have the same needs.
struct Job {
    client: Process,
    kind: &'static str,
    memory_mib: Option<u64>,
    licences: u64,
    builds: BTreeMap<String, Stage>,
    /// We killed the client.
    is_doomed: bool,
    /// The agent died while a sandbox was starting, so its builder may run a little before it is caught.
    may_have_slipped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Stage {
    Starting,
    Known,
    Released,
    Killed,
}

struct Chaos {
    random: Rng,
    /// A generator of their own makes the builds the same whatever the timing.
    recipes: Rng,
    jobs: Vec<Job>,
    submitted: usize,
    tally: BTreeMap<&'static str, usize>,
    progressed: Instant,
}

pub fn run(builds: usize) {
    let seed = env::var("VM_SEED").unwrap().parse().unwrap();
    let offer = format!("cpu:8 mem:{MEMORY_MIB}M licence:{LICENCES}");
    let _store = guix::connect(Kind::Rootless, &offer, "");
    // Two clients at once can trip over each other in an empty store.
    guix::client(&["first"], Declared::Nothing, "true").wait().succeeded();
    let (random, recipes) = (Rng::with_seed(seed), Rng::with_seed(!seed));
    let (jobs, tally, progressed) = (Vec::new(), BTreeMap::new(), Instant::now());
    let mut chaos = Chaos { random, recipes, jobs, submitted: 0, tally, progressed };
    chaos.build_until(builds - builds / 5, true);

    // Killing a process would hide what it has leaked, so the same two see the rest through.
    // The gate keeps one for the last sandbox that rang.
    Via::Nix.running("first-ring", "").finish();
    wait_until_clean();
    let descriptors = open_descriptors();
    chaos.build_until(builds, false);
    wait_until_clean();
    wait_until("no descriptor is left", || {
        let now = open_descriptors();
        println!("descriptors: {now:?}, and {descriptors:?} before");
        now.iter().zip(&descriptors).all(|(now, before)| now.0 == before.0 && now.1 <= before.1)
    });
    println!("=> seed {seed}, {} builds: {:?}", chaos.submitted, chaos.tally);
}

impl Chaos {
    fn build_until(&mut self, count: usize, may_crash: bool) {
        let mut crashes = [&["daemon"][..], &["gate"], &["daemon", "gate"]].into_iter().cycle();
        let mut next_crash = self.submitted + 3;
        while self.submitted < count || !self.jobs.is_empty() {
            if self.submitted < count && self.jobs.len() < CLIENTS {
                self.submit(count - self.submitted);
            }
            self.hear_agent();
            let running = self.check_what_runs();
            self.end_one_of(running);
            thread::sleep(Duration::from_millis(self.random.u64(..200)));
            if may_crash && self.submitted >= next_crash {
                next_crash = self.submitted + self.random.usize(1..8);
                self.crash(crashes.next().unwrap());
            }
            self.collect();
            assert!(self.progressed.elapsed() < 2 * PATIENCE, "builds have stopped ending");
        }
        agent::wait_for("the last have ended", |status| status.is_idle());
    }

    fn submit(&mut self, most: usize) {
        let recipes = &mut self.recipes;
        let memory_mib = recipes.choice([None, Some(64), Some(128), Some(256), Some(384)]).unwrap();
        let licences = recipes.choice([0, 0, 1, 2]).unwrap();
        let (kind, count) = match recipes.usize(..10) {
            0 => ("guix", 3),
            1..5 => ("nix", recipes.usize(1..3)),
            _ => ("run", 1),
        };
        let names: Vec<String> = (self.submitted..self.submitted + count.min(most))
            .map(|number| format!("chaos{number}"))
            .collect();
        let mut needs = Vec::from_iter(memory_mib.map(|mib| format!("mem={mib}M")));
        needs.extend((licences > 0).then(|| format!("licence={licences}")));
        self.submitted += names.len();
        *self.tally.entry(kind).or_default() += names.len();
        self.jobs.push(Job {
            client: start_client(kind, &names, &needs),
            kind,
            memory_mib,
            licences,
            builds: names.into_iter().map(|name| (name, Stage::Starting)).collect(),
            is_doomed: false,
            may_have_slipped: false,
        });
    }

    fn hear_agent(&mut self) {
        let Ok(status) = agent::try_status() else { return };
        for name in ["mem", "licence"] {
            let declared =
                status.grants.iter().filter(|it| !it.estimated.iter().any(|it| it == name));
            let held: u64 = declared.filter_map(|grant| grant.held.get(name)).sum();
            assert!(held <= status.capacity[name], "the ledger is over capacity: {status:?}");
        }
        for (name, stage) in self.jobs.iter_mut().flat_map(|job| &mut job.builds) {
            if *stage == Stage::Starting && status.grants.iter().any(|it| it.name == *name) {
                *stage = Stage::Known;
            }
        }
    }

    /// Holds the kernel's account against the offer, and returns the builds that may be ended.
    fn check_what_runs(&self) -> Vec<(usize, String, Pid)> {
        let mut running = Vec::new();
        let mut admitted = Vec::new();
        for (pid, name) in builders() {
            let is_its = |job: &Job| job.builds.get(&name).is_some_and(|it| *it < Stage::Released);
            let Some(index) = self.jobs.iter().position(|job| !job.is_doomed && is_its(job)) else {
                continue;
            };
            let (job, cgroup) = (&self.jobs[index], cgroups::of_process(pid));
            if cgroup.contains("/buildgovernor/builds/") {
                admitted.push((job, pid, cgroups::memory_limit(pid)));
            } else {
                assert!(
                    job.may_have_slipped || !is_alive(pid),
                    "{name} ran in {cgroup} unadmitted"
                );
                // It must be caught and admitted before it may end.
                continue;
            }
            running.push((index, name, pid));
        }
        // These were all running at once, since each was admitted before and is still alive.
        admitted.retain(|(_, pid, _)| is_alive(*pid));
        for (job, _, limit) in &admitted {
            assert!(job.memory_mib.is_none_or(|mib| *limit == Some(mib * MIB)), "{limit:?}");
        }
        let sum =
            |amount: fn(&Job) -> u64| admitted.iter().map(|(job, ..)| amount(job)).sum::<u64>();
        assert!(sum(|job| job.memory_mib.unwrap_or(0)) <= MEMORY_MIB, "over mem: {running:?}");
        assert!(sum(|job| job.licences) <= LICENCES, "over licence: {running:?}");
        running
    }

    fn end_one_of(&mut self, running: Vec<(usize, String, Pid)>) {
        let Some((index, name, pid)) = self.random.choice(running) else { return };
        self.progressed = Instant::now();
        match self.random.usize(..20) {
            0 => {
                println!("(killing the builder of {name})");
                self.count("builders killed");
                self.jobs[index].builds.insert(name, Stage::Killed);
                let _ = kill_process(pid, Signal::KILL);
            }
            1 => {
                let job = self.random.usize(..self.jobs.len());
                self.jobs[job].is_doomed = true;
                self.count("clients killed");
                let _ = kill_process(self.jobs[job].client.pid(), Signal::KILL);
            }
            2..6 => {}
            _ => {
                self.jobs[index].builds.insert(name, Stage::Released);
                let _ = kill_process(pid, Signal::USR1);
            }
        }
    }

    /// It does not wait for the agent to come back, so the next crash may find it recovering.
    fn crash(&mut self, commands: &[&'static str]) {
        let victims: Vec<_> =
            commands.iter().filter_map(|it| Some((*it, agent::process(it)?))).collect();
        for (command, pid) in &victims {
            println!("(killing the {command})");
            let _ = kill_process(*pid, Signal::KILL);
            self.count(if *command == "gate" { "gates killed" } else { "agents killed" });
        }
        // An agent also ends if its new gate dies before it has said a word.
        for job in self.jobs.iter_mut().filter(|job| job.kind != "run") {
            job.may_have_slipped |= job.builds.values().any(|stage| *stage == Stage::Starting);
        }
    }

    fn collect(&mut self) {
        while let Some(index) = self.jobs.iter_mut().position(|job| job.client.has_exited()) {
            let Job { client, builds, is_doomed, .. } = self.jobs.swap_remove(index);
            let outcome = client.wait();
            self.progressed = Instant::now();
            if is_doomed {
                continue;
            }
            let is_lost = builds.values().any(|stage| *stage < Stage::Released);
            assert!(!is_lost, "a build was lost: {builds:?} {outcome:?}");
            let all_ended_well = builds.values().all(|stage| *stage == Stage::Released);
            assert_eq!(outcome.code == 0, all_ended_well, "{builds:?} {outcome:?}");
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }
}

fn start_client(kind: &str, names: &[String], needs: &[String]) -> Process {
    let first = &names[0];
    match kind {
        "guix" => guix::client(
            &Vec::from_iter(names.iter().map(String::as_str)),
            Declared::Features(&needs.join(" ")),
            "probe linger ${out#*-}",
        ),
        "nix" => {
            let derivation = |name: &String| {
                format!(
                    r#"(derivation {{ name = "{name}"; system = "x86_64-linux"; builder = "{TOOLS}/sh"; args = [ "-ec" "{TOOLS}/probe linger {name}; : >$out" ]; requiredSystemFeatures = [ {} ]; unique = {}; }})"#,
                    String::from_iter(needs.iter().map(|word| format!("{word:?} "))),
                    std::process::id(),
                )
            };
            let list = String::from_iter(names.iter().map(derivation));
            nix::build_expression(first, &format!("[ {list} ]"), "--keep-going")
        }
        _ => {
            let needs = String::from_iter(needs.iter().map(|word| format!("--need {word} ")));
            Process::spawn(
                first,
                &format!("buildgovernor run --name {first} {needs}-- probe linger {first}"),
            )
        }
    }
}

/// Those that have started, with their builds' names.
fn builders() -> impl Iterator<Item = (Pid, String)> {
    command_lines()
        .filter_map(|(pid, line)| Some((pid, line.split_once("probe Linger ")?.1.to_owned())))
}

fn is_alive(pid: Pid) -> bool {
    fs::read(format!("/proc/{}/cmdline", pid.as_raw_nonzero())).is_ok_and(|line| !line.is_empty())
}

/// The agent's and the gate's pids, with how many each has.
fn open_descriptors() -> [(Pid, usize); 2] {
    ["daemon", "gate"].map(|command| {
        let pid = agent::process(command).unwrap();
        (pid, fs::read_dir(format!("/proc/{}/fd", pid.as_raw_nonzero())).unwrap().count())
    })
}

fn wait_until_clean() {
    agent::wait_for("every grant is returned", Status::is_idle);
    wait_until("no cgroup is left", || cgroups::of_builds().is_empty());
    wait_until("no builder is left", || {
        command_lines().all(|(_, it)| !it.contains("probe Linger"))
    });
    wait_until("one stand-in is left", || agent::processes("stand-in").len() == 1);
    let files = "cd /run/buildgovernor; echo $(ls gate/grants) $(ls state)";
    wait_until("no directory or record is left", || {
        sh(files) == "gate.socket host.json last-good-config.json lock spare"
    });
    let mounts =
        |pid: &str| sh(&format!("awk '/fuse.buildgovernor/ {{ print $5 }}' /proc/{pid}/mountinfo"));
    assert_eq!(mounts("1"), "/run/buildgovernor/gate");
    let of_guix = mounts(&sh("systemctl show --property MainPID --value guix-daemon.service"));
    assert_eq!(of_guix.matches("/dev/full").count(), 1, "{of_guix}");
    assert!(of_guix.lines().count() <= 2, "{of_guix}");
}
