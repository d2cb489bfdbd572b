//! The host's side: turns cases into tests, and gets each a working guest.

use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use libtest_mimic::{Arguments, Trial};

use super::cache::Cache;
use super::inside::{DIRTY_MARK, GUEST_UNUSABLE};
use super::machine::{Machine, console_tail};
use super::qemu::{self, Lifetime};
use super::{Case, Guest};

const SHELL_TIMEOUT: Duration = Duration::from_secs(20 * 60);
const EVIDENCE_TIMEOUT: Duration = Duration::from_secs(30);

pub fn run(program: &Path, cases: &[Case]) -> ExitCode {
    if env::var_os("VM_STOP").is_some() {
        qemu::stop(&Cache::lock().expect("the cache directory is usable"));
        return ExitCode::SUCCESS;
    }
    let shell = env::var("VM_SHELL").ok();
    let seed: u64 =
        env::var("VM_SEED").map_or(1, |seed| seed.parse().expect("VM_SEED is a number"));
    let mut arguments = Arguments::from_args();
    // One thread is also the main one, which QEMU's parent-death signal is tied to.
    arguments.test_threads = Some(1);
    // A benchmark is a case whose output is the point.
    let is_benchmark = std::mem::take(&mut arguments.bench);
    arguments.nocapture |= is_benchmark || shell.is_some();
    // It shortens the kernel's waits around cgroups and mounts, which a benchmark must see in full.
    let hurry = format!("echo {} >/sys/kernel/rcu_expedited", u8::from(!is_benchmark));

    let runner = Arc::new(Mutex::new(Runner::new(program, arguments.nocapture)));
    let mut trials = Vec::new();
    for guest in Guest::BOTH {
        let mut add = |name: &str, script: String, timeout, is_ignored| {
            let runner = Arc::clone(&runner);
            let trial = Trial::test(format!("{guest}::{name}"), move || {
                let result = runner.lock().unwrap().test(guest, &script, timeout);
                result.map_err(|error| format!("{error:#}").into())
            });
            trials.push(trial.with_ignored_flag(is_ignored));
        };
        if let Some(script) = &shell {
            add("shell", script.clone(), SHELL_TIMEOUT, false);
            continue;
        }
        for case in cases.iter().filter(|case| case.guests.contains(&guest)) {
            let script =
                format!("{hurry}; VM_SEED={seed} exec /opt/vm-tests/cases --inside {}", case.name);
            add(&case.name, script, case.timeout, case.is_ignored);
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

struct Runner {
    program: PathBuf,
    lifetime: Lifetime,
    stream_output: bool,
    /// Locked by the first test, so that listing the tests waits for nobody.
    cache: Option<Cache>,
    machine: Option<Machine>,
    /// Remembered, so that a guest that cannot boot costs its time only once.
    unbootable: HashSet<Guest>,
}

impl Runner {
    fn new(program: &Path, stream_output: bool) -> Runner {
        Runner {
            program: env::var_os("VM_PROGRAM").map_or_else(|| program.into(), PathBuf::from),
            lifetime: match env::var_os("VM_KEEP") {
                Some(_) => Lifetime::Kept,
                None => Lifetime::ThisRun,
            },
            stream_output,
            cache: None,
            machine: None,
            unbootable: HashSet::new(),
        }
    }

    fn test(&mut self, guest: Guest, script: &str, timeout: Duration) -> Result<()> {
        let mut transcript = String::new();
        let mut result = self.execute(guest, script, timeout, &mut transcript)?;
        if matches!(result, Ok(code) if code == i32::from(GUEST_UNUSABLE)) {
            self.discard_machine();
            result = self.execute(guest, script, timeout, &mut transcript)?;
        }
        match result {
            Ok(0) => Ok(()),
            Ok(code) => {
                let evidence = self.evidence("");
                bail!("exit status {code}\n{transcript}{evidence}")
            }
            Err(error) => {
                let evidence = self.evidence(
                    "echo '--- buildgovernor status'; timeout 5 buildgovernor status
                     echo '--- processes'; ps -N --ppid 2 -o pid,stat,wchan:20,args --forest",
                );
                self.discard_machine();
                bail!("{error}\n{transcript}{evidence}")
            }
        }
    }

    /// The outer error is a failure to get a guest, and the inner one is the script's own.
    fn execute(
        &mut self,
        guest: Guest,
        script: &str,
        timeout: Duration,
        transcript: &mut String,
    ) -> Result<Result<i32>> {
        let stream_output = self.stream_output;
        let machine = self.machine(guest)?;
        if stream_output {
            println!();
        }
        let started = Instant::now();
        let result = machine.run(script, timeout, |line| {
            if stream_output {
                println!("{line}");
            } else {
                transcript.extend([line, "\n"]);
            }
        });
        print!("{:5.1} s ", started.elapsed().as_secs_f64());
        Ok(result)
    }

    fn machine(&mut self, guest: Guest) -> Result<&mut Machine> {
        if self.unbootable.contains(&guest) {
            bail!("{guest} did not start: see its first test");
        }
        if let Some(machine) = self.machine.take().filter(|machine| machine.guest == guest) {
            return Ok(self.machine.insert(machine));
        }
        let cache = match &mut self.cache {
            Some(cache) => cache,
            unlocked => unlocked.insert(Cache::lock()?),
        };
        match Machine::obtain(cache, guest, &self.program, self.lifetime) {
            Ok(machine) => Ok(self.machine.insert(machine)),
            Err(error) => {
                self.unbootable.insert(guest);
                Err(error)
            }
        }
    }

    /// The output of `script`, the journal since the case began, and the end of the console.
    fn evidence(&mut self, script: &str) -> String {
        let script = format!(
            "{script}
             echo '--- journal'
             journalctl --sync
             journalctl -q --no-hostname -o short-precise -n 200 \
                 --since \"@$(stat -c %Y {DIRTY_MARK} 2>/dev/null || date +%s)\""
        );
        let mut evidence = String::new();
        if let (Some(machine), Some(cache)) = (&mut self.machine, &self.cache) {
            // A dead guest has no more to show than its console.
            let _ = machine.run(&script, EVIDENCE_TIMEOUT, |line| {
                evidence.extend([line, "\n"]);
            });
            evidence += &console_tail(cache);
        }
        evidence
    }

    fn discard_machine(&mut self) {
        self.machine = None;
        if let Some(cache) = &self.cache {
            qemu::stop(cache);
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if self.lifetime == Lifetime::ThisRun {
            self.discard_machine();
        }
    }
}
