//! The system's agent: installed by `setup` when first needed, and reconfigured for each case.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use super::bus::{Bus, Transport};
use super::{Status, command_lines, nix, sh, wait_until};

pub const CONFIG: &str = "/etc/buildgovernor/config.toml";

/// Most cases offer this, so that nix-daemon seldom has to restart between them.
pub const USUAL_OFFER: &str = "cpu:2 mem:512M";

/// Starts a bare feature that is unique to each configuration, and shows when that is in force.
pub const MARKER: &str = "configuration-";

pub const DOORBELL: &str = "/run/buildgovernor/gate/doorbell";

/// Unlike the doorbell, it is there only while a gate lives.
pub const GRANTS: &str = "/run/buildgovernor/gate/grants";

pub const DROP_INS: &str = "/run/systemd/system/buildgovernor.service.d";

const HOST_STATE: &str = "/run/buildgovernor/state/host.json";
pub(crate) const INSTALLED_MARK: &str = "/run/vm-tests.installed";

#[track_caller]
pub fn offer(features: &str) {
    configure(features, "");
}

/// Returns once the agent has these features and the `rest` of the file in force.
#[track_caller]
pub fn configure(features: &str, rest: &str) {
    let marker = write_config(features, rest);
    if !is_installed() {
        install();
    }
    wait_for("the configuration is in force", |status| status.features.contains(&marker));
}

/// Replaces the file, and returns its marker.
pub fn write_config(features: &str, rest: &str) -> String {
    let mut hasher = DefaultHasher::new();
    let history = history_file();
    (features, rest, &history).hash(&mut hasher);
    let marker = format!("{MARKER}{:x}", hasher.finish());
    let text = format!("features = \"{features} {marker}\"\nhistory = {history:?}\n{rest}\n");
    print!("--- {CONFIG}\n{text}");
    let draft = Path::new(CONFIG).with_extension("draft");
    fs::create_dir_all(draft.parent().unwrap()).unwrap();
    fs::write(&draft, text).unwrap();
    // The agent waits until a file has been left alone for a second.
    let earlier = std::time::SystemTime::now() - std::time::Duration::from_secs(5);
    fs::File::open(&draft).unwrap().set_modified(earlier).unwrap();
    fs::rename(draft, CONFIG).unwrap();
    marker
}

/// Each case has its own, so that none is sized by the builds of another.
pub fn history_file() -> String {
    format!("/run/vm-tests.history/{}/history.sqlite", std::process::id())
}

/// Oldest first, once there are at least `count`.
#[track_caller]
pub fn history(count: usize) -> Vec<serde_json::Value> {
    let mut builds = Vec::new();
    wait_until(&format!("history has {count} builds"), || {
        let output = Command::new("buildgovernor").args(["history", "--json"]).output().unwrap();
        let page: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        builds = page["builds"].as_array().cloned().unwrap_or_default();
        builds.len() >= count
    });
    builds
}

pub fn is_installed() -> bool {
    Path::new(INSTALLED_MARK).exists()
}

#[track_caller]
pub fn install() {
    sh("buildgovernor setup");
    fs::write(INSTALLED_MARK, "").unwrap();
    // Connecting nix-daemon is setup's job, so the kit must not do it for it.
    nix::assume_daemon_is_fresh();
}

#[track_caller]
pub fn uninstall() {
    if is_installed() {
        sh("buildgovernor setup --undo");
        fs::remove_file(INSTALLED_MARK).unwrap();
        nix::assume_daemon_is_fresh();
    }
}

/// Begins to restart the service with these lines added to it, and with none from before.
pub fn restart_with(lines: &str) {
    fs::create_dir_all(DROP_INS).unwrap();
    fs::write(format!("{DROP_INS}/test.conf"), format!("[Service]\n{lines}\n")).unwrap();
    sh("systemctl daemon-reload; systemctl stop buildgovernor.service
        systemctl start --no-block buildgovernor.service");
}

/// Zero while the service has no process.
pub fn pid() -> i32 {
    let pid = sh("systemctl show --property MainPID --value buildgovernor.service");
    pid.parse().unwrap()
}

/// The process that runs this subcommand, such as `daemon`, `gate` or `stand-in`.
pub fn process(command: &str) -> Option<Pid> {
    processes(command).first().copied()
}

pub fn processes(command: &str) -> Vec<Pid> {
    let is_it = |line: &str| {
        let mut words = line.split(' ');
        words.next().is_some_and(|it| it.ends_with("buildgovernor"))
            && words.next() == Some(command)
    };
    command_lines().filter(|(_, line)| is_it(line)).map(|(pid, _)| pid).collect()
}

/// Kills the processes of these subcommands, and returns once new ones are serving.
#[track_caller]
pub fn kill(commands: &[&str]) {
    println!("(killing {commands:?})");
    let old: Vec<Pid> = commands.iter().flat_map(|command| processes(command)).collect();
    assert!(old.len() >= commands.len(), "not all of {commands:?} are running");
    // The stand-in of an earlier gate may have just left.
    old.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
    wait_until("others have started", || {
        commands.iter().all(|command| process(command).is_some_and(|new| !old.contains(&new)))
    });
    let has_remounted =
        || fs::read_to_string(HOST_STATE).unwrap().contains(r#""remounting":false"#);
    wait_for("they serve", |_| Path::new(GRANTS).exists() && has_remounted());
}

/// The tokens in a build's jobserver and with its clients, as the agent last recorded them.
pub fn tokens_issued(id: u64) -> u64 {
    let record = fs::read(Path::new(HOST_STATE).with_file_name(format!("{id}.json"))).unwrap();
    let record: serde_json::Value = serde_json::from_slice(&record).unwrap();
    record["fifos"].as_array().unwrap().iter().map(|fifo| fifo["issued"].as_u64().unwrap()).sum()
}

/// Waits until a sandbox is held at the doorbell.
#[track_caller]
pub fn wait_for_ring() {
    let is_held = |pid: Pid| {
        let place = fs::read_to_string(format!("/proc/{}/wchan", pid.as_raw_nonzero()));
        place.is_ok_and(|place| place.contains("request_wait_answer"))
    };
    wait_until("it rings", || command_lines().any(|(pid, _)| is_held(pid)));
}

/// Runs `buildgovernor status --json`.
#[track_caller]
pub fn status() -> Status {
    let output = Command::new("buildgovernor").args(["status", "--json"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Status::parse(&output.stdout)
}

/// Waits for a condition on the status, through any restart of the agent.
#[track_caller]
pub fn wait_for(what: &str, mut condition: impl FnMut(&Status) -> bool) {
    wait_until(what, || try_status().is_ok_and(|status| condition(&status)));
}

/// Asks over the socket, since starting a program takes long under emulation.
pub fn try_status() -> zbus::Result<Status> {
    Bus::try_connect(Transport::Socket)?.status()
}
