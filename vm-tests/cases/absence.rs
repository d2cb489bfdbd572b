//! What happens to sandboxes once the agent has been away for longer than a restart takes.

use test_kit::Guest::Old;
use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::nix::{self, Derivation};
use test_kit::{Process, Shell, cases, cgroups, drm, sh, wait_until};

cases![
    builds_go_on_ungoverned.only(Old),
    line_moves_as_on_a_stock_host,
    line_moves_the_same_after_an_uninstall,
    hung_agent_delays_a_sandbox_and_is_replaced,
    closed_host_fails_new_builds_and_keeps_the_line,
];

fn builds_go_on_ungoverned() {
    agent::offer(USUAL_OFFER);
    let (running, mut waiting) =
        (Nix.running("running", "mem:512M"), Nix.waiting("waiting", "mem:512M"));
    sh("systemctl stop buildgovernor.service");
    waiting.wait_until_running();
    Nix.running("new", "mem:512M").finish();

    sh("systemctl start buildgovernor.service");
    assert_eq!(agent::status().grant("waiting").state, "waiting");
    waiting.begin("echo going on");
    waiting.assert_blocked();
    running.finish();
    waiting.end().said("going on");
    waiting.finish();
}

/// Takes the host's own `max-jobs` out of nix.conf, as `setup` advises, until it is dropped.
struct SlotsLeftToUs(String);

impl SlotsLeftToUs {
    fn new() -> Self {
        agent::configure(USUAL_OFFER, &drm::config(1));
        let own = std::fs::read_to_string(nix::CONFIG).unwrap();
        let ours = own.replace("max-jobs = 4", "!include /run/buildgovernor/nix-jobs.conf");
        std::fs::write(nix::CONFIG, ours).unwrap();
        Self(own)
    }
}

impl Drop for SlotsLeftToUs {
    fn drop(&mut self) {
        let text = if agent::is_installed() { self.0.clone() } else { nix::own_config() };
        std::fs::write(nix::CONFIG, text).unwrap();
    }
}

/// Three builds of one client, each of which needs the whole host.
fn long_line() -> (Process, Vec<Shell>) {
    let derivations = ["a", "b", "c"].map(|name| Derivation::new(name, "mem:512M"));
    let shells = derivations.iter().map(|it| Shell::listen(it.name())).collect();
    let client = nix::build(&derivations.each_ref(), "");
    agent::wait_for("all wait", |status| status.waiting >= 3);
    (client, shells)
}

fn assert_one_runs_at_a_time(mut shells: Vec<Shell>) {
    while !shells.is_empty() {
        wait_until("one starts", || shells.iter_mut().any(Shell::has_started));
        let index = shells.iter_mut().position(Shell::has_started).unwrap();
        let mut running = shells.remove(index);
        assert!(cgroups::of_process(running.pid()).ends_with("nix-daemon.service"));
        running.sh("sleep 1");
        assert!(!shells.iter_mut().any(Shell::has_started), "two run at once");
        running.release();
    }
}

fn line_moves_as_on_a_stock_host() {
    let _slots = SlotsLeftToUs::new();
    agent::restart_with("Restart=no");
    agent::wait_for("it is back", |_| true);
    let (mut paused, command) =
        (Nix.running("paused", "mem:256M"), Run.running("command", "gpu:1"));
    let (client, shells) = long_line();
    let mut old_gpu = Nix.waiting("old-gpu", "gpu:1");
    sh("buildgovernor pause paused; systemctl kill --signal KILL buildgovernor.service");
    paused.begin("echo going on");

    let mut new_gpu = Nix.submit("new-gpu", "gpu:1");
    assert_one_runs_at_a_time(shells);
    client.wait().succeeded();
    assert_eq!(nix::setting("max-jobs"), "1");
    paused.assert_blocked();
    for build in [&mut old_gpu, &mut new_gpu] {
        build.client.wait_for_log("alone can give it gpu");
        assert!(!build.has_started());
    }

    agent::restart_with("");
    agent::wait_for("both are in line", |status| status.waiting == 2);
    sh("buildgovernor resume paused");
    paused.end().said("going on");
    paused.finish();
    command.finish();
    for mut build in [old_gpu, new_gpu] {
        build.sh(&format!("probe drm {}", drm::GPUS[0].node));
        build.finish();
    }
}

fn line_moves_the_same_after_an_uninstall() {
    let _slots = SlotsLeftToUs::new();
    let paused = Nix.running("paused", "mem:256M gpu:1");
    let (client, shells) = long_line();
    let gpu = Nix.waiting("gpu", "gpu:1");
    sh("buildgovernor pause paused");
    agent::uninstall();
    gpu.refused().said("the agent has been removed");
    assert_one_runs_at_a_time(shells);
    client.wait().succeeded();
    paused.finish();
    wait_until("the caretaker leaves", || agent::processes("caretaker").is_empty());
}

fn closed_host_fails_new_builds_and_keeps_the_line() {
    agent::configure(USUAL_OFFER, "when_stopped = \"closed\"");
    let (mut running, mut waiting) =
        (Nix.running("running", "mem:512M"), Nix.waiting("waiting", "mem:512M"));
    sh("systemctl stop buildgovernor.service");
    Nix.submit("new", "").refused().said("Host is down");
    assert!(!waiting.has_started());
    running.sh("cat $gate/grant");
    sh("systemctl start buildgovernor.service");
    running.finish();
    waiting.finish();
}

fn hung_agent_delays_a_sandbox_and_is_replaced() {
    agent::offer(USUAL_OFFER);
    let (running, waiting) =
        (Nix.running("running", "mem:512M"), Nix.waiting("waiting", "mem:512M"));
    let hung = agent::process("daemon").unwrap();
    let freezer = format!("/sys/fs/cgroup{}/cgroup.freeze", cgroups::of_process(hung));
    sh(&format!("echo 1 >{freezer}"));
    let mut new = Nix.submit("new", "mem:512M");
    wait_until("it ends", || agent::process("daemon") != Some(hung));
    let _ = std::fs::write(freezer, "0");
    new.client.wait_for_log("buildgovernor: waiting for memory");
    running.finish();
    waiting.finish();
    new.finish();
    // Its own alarm came before systemd's watchdog, as it would under any other init.
    sh("journalctl --sync; journalctl --unit buildgovernor.service --since -1min | grep ALRM");
}
