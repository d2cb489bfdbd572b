//! Jobs are seen and held inside builds, and nowhere else.

use test_kit::Guest::Old;
use test_kit::Via::{self, Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::{
    Build, MIB, Process, SHARED_DIRECTORY, TOOLS, assert_contains, cases,
    median_runnable_compilers, mix, sh, wait_until,
};

cases![
    a_job_runs_on_each_core(Nix).also(Old),
    a_job_runs_on_each_core(Run),
    none_stays_held_without_the_agent,
    real_compilers_take_turns_with_the_memory,
    a_paused_job_goes_to_swap,
    eight_wide_nix_packages_keep_few_compilers_runnable,
];

/// The probe, under a compiler's name.
fn compiler() -> String {
    sh(&format!("cp -n {TOOLS}/probe {SHARED_DIRECTORY}/cc1"));
    format!("{SHARED_DIRECTORY}/cc1")
}

fn start_jobs(build: &mut Build, count: usize, work: &str) {
    build.sh(&format!("for n in $(seq {count}); do {} work {work} & done", compiler()));
}

fn wait_for_jobs(name: &str, running: usize, held: usize) {
    agent::wait_for(&format!("{running} run and {held} are held"), |status| {
        status
            .grant(name)
            .usage
            .as_ref()
            .is_some_and(|it| (it.running_jobs, it.held_jobs) == (running, held))
    });
    wait_until("the kernel agrees", || held_pids().len() == held);
}

fn held_pids() -> Vec<String> {
    sh("pgrep --runstates t cc1 || true").lines().map(str::to_owned).collect()
}

fn a_job_runs_on_each_core(via: Via) {
    agent::offer("cpu:1 mem:512M");
    let outsider = Process::spawn("outsider", &format!("{} linger outside", compiler()));
    let mut build = via.running("wide", "");
    start_jobs(&mut build, 4, "4 9999 600");
    wait_for_jobs("wide", 1, 3);
    assert!(!held_pids().contains(&outsider.pid().as_raw_nonzero().to_string()));
    assert_contains(&sh("buildgovernor why wide"), "and 3 held (cc1");

    // A test may be timing its job, so that does not wait for the one core.
    let runner = format!("{SHARED_DIRECTORY}/ctest");
    sh(&format!("printf '#!{TOOLS}/sh\\n\"$@\"; exit' | install /dev/stdin {runner}"));
    build.sh(&format!("{runner} {} work 4 9999 0.3", compiler()));
    sh(&format!("kill {}", held_pids()[0]));
    wait_for_jobs("wide", 1, 2);
    build.sh("kill $(jobs -p) 2>/dev/null; killall cc1; wait");
    build.finish();
    assert_eq!(agent::history(1)[0]["jobs"][0]["program"], "cc1");
}

fn none_stays_held_without_the_agent() {
    agent::offer("cpu:1 mem:512M");
    let mut build = Run.running("wide", "");
    start_jobs(&mut build, 3, "4 9999 600");
    wait_for_jobs("wide", 1, 2);
    sh("systemctl stop buildgovernor.service");
    wait_until("none is held", || held_pids().is_empty());
    sh("systemctl start buildgovernor.service");
    wait_for_jobs("wide", 1, 2);
    sh("buildgovernor cancel wide");
    build.outcome().failed();
}

fn real_compilers_take_turns_with_the_memory() {
    agent::offer(USUAL_OFFER);
    let project = [mix::c_project("project", 3, 290)];
    let [first, second] = [1, 2].map(|version| mix::build(&project, version, ""));
    assert_eq!((first.lost, second.lost), (0, 0));
    assert_contains(&second.log, "cores 2");
    assert!(!second.log.contains("buildgovernor:"), "{}", second.log);
    let earlier = &agent::history(2)[0];
    assert!(
        earlier["floor_bytes"].as_u64() < Some(64 * MIB)
            && earlier["job_bytes"].as_u64() > Some(200 * MIB),
        "{earlier}"
    );
}

fn a_paused_job_goes_to_swap() {
    agent::offer(USUAL_OFFER);
    sh("dd if=/dev/zero of=/var/swap bs=1M count=400 status=none; chmod 600 /var/swap
        mkswap --quiet /var/swap; swapon /var/swap");
    let mut build = Run.running("two", "");
    start_jobs(&mut build, 2, "400 200 600");
    wait_until("the one that is held is in swap", || {
        let status = |pid: &String| {
            sh(&format!("awk '/^(RssAnon|VmSwap)/ {{ print $2 }}' /proc/{pid}/status"))
        };
        let sizes = held_pids().first().map(status).unwrap_or_default();
        let kibibytes: Vec<u64> = sizes.lines().map(|line| line.parse().unwrap()).collect();
        matches!(kibibytes[..], [resident, swapped] if swapped > 32_768.max(4 * resident))
    });
    sh("buildgovernor cancel two");
    build.outcome().failed();
    sh("swapoff /var/swap; rm /var/swap");
}

fn eight_wide_nix_packages_keep_few_compilers_runnable() {
    agent::offer("cpu:2 mem:2");
    let with_j8 =
        |(name, script): mix::Package| (name, script.replace("-j$NIX_BUILD_CORES", "-j8"));
    let packages =
        Vec::from_iter(('a'..='h').map(|it| with_j8(mix::c_project(&format!("wide-{it}"), 3, 31))));
    let median = median_runnable_compilers(|| assert_eq!(mix::build(&packages, 1, "-j8").lost, 0));
    assert!(median <= 3, "{median}");
}
