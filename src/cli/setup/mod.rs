//! `setup`: installs the service and connects the build daemons, on distributions with systemd.

mod distcc;
pub mod distcc_wrappers;
mod fleet;
pub mod generate;
mod guix;
mod installer;
mod journal;
mod nix;
mod store;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use governor::config::DEFAULT_PATH;
use governor::feature::CPU;
use governor::text::{join, label};

use super::arguments::Setup;
use super::complain;
use crate::daemon::{Nix, unit_property};
use crate::dbus::{self, Client};
use crate::host::{self, AtPath};
use crate::state::Paths;
use installer::{Installer, is_active, is_loaded, user_of};

const SERVICE: &str = "buildgovernor.service";
const UNIT_PATH: &str = "/etc/systemd/system/buildgovernor.service";
const SLICE_PATH: &str = "/etc/systemd/system/buildgovernor.slice";
const ENABLED_PATH: &str = "/etc/systemd/system/multi-user.target.wants/buildgovernor.service";
const COMMENTED_CONFIG: &str = include_str!("config.toml");
const JOURNAL: &str = "/var/lib/buildgovernor/setup";
const INSTALLED_PROGRAM: &str = "/usr/local/bin/buildgovernor";
/// Only root can write to these, and a package manager may own the program.
const SYSTEM_DIRECTORIES: [&str; 4] =
    ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];

pub async fn setup(arguments: &Setup) -> Result<()> {
    let is_nixos = Path::new("/etc/NIXOS").exists();
    ensure!(!is_nixos, "this is NixOS; set `services.buildgovernor.enable = true` instead");
    ensure!(
        host::runs_systemd(),
        "setup needs systemd; on Guix System use buildgovernor-service-type, and elsewhere have init run `buildgovernor daemon`"
    );
    let may = host::is_root() || arguments.dry_run;
    ensure!(may, "setup needs root; run it with sudo, or see what it would do with --dry-run");
    let installer = &mut Installer::open(Path::new(JOURNAL), arguments.dry_run)?;
    if arguments.undo { undo(installer).await } else { install(installer, arguments).await }
}

async fn install(installer: &mut Installer, arguments: &Setup) -> Result<()> {
    // Whatever can stop us is looked at before anything is changed.
    let config = crate::config_file::load(None)?;
    let nix = Nix::read();
    if let Some(problem) = nix.as_ref().and_then(Nix::sandbox_problem) {
        bail!("{problem}, and run setup again; nothing was changed");
    }
    let slots =
        governor::job_slots(config.features.amount(CPU).unwrap_or(host::cores()?.len() as u64));
    let guix = is_loaded(guix::SERVICE).then(guix::Daemon::find);
    let distcc = (arguments.distcc || distcc::is_connected(installer))
        .then(distcc::Daemon::find)
        .transpose()?;
    let with_fleet = arguments.fleet || fleet::is_installed(installer);
    let is_enabled = unit_property(SERVICE, "UnitFileState") == "enabled";
    let mut rehearsal = Installer::rehearsal(Path::new(JOURNAL))?;
    nix.as_ref().map(|settings| nix::prepare(&mut rehearsal, settings, slots)).transpose()?;
    write_files(&mut rehearsal, guix.as_ref(), distcc.as_ref(), with_fleet, slots)?;
    if !is_enabled {
        let remedy = format!("enable {SERVICE}, and run setup again");
        store::ensure_outside(Path::new(ENABLED_PATH), &remedy)?;
    }

    installer.add_group(&config.acquire_group)?;
    let changed = write_files(installer, guix.as_ref(), distcc.as_ref(), with_fleet, slots)?;
    if changed.policy {
        reload_bus(installer);
    }
    if !is_enabled {
        installer.systemctl(&["enable", "--no-reload", SERVICE])?;
    }
    if changed.units || changed.guix || changed.distcc || changed.fleet || !is_enabled {
        installer.systemctl(&["daemon-reload"])?;
    }
    if changed.units || changed.program || !is_active(SERVICE) {
        let restart = installer.systemctl(&["restart", SERVICE]);
        restart.context("the agent did not start; see `journalctl -u buildgovernor`")?;
    }
    if let Some(settings) = &nix {
        nix::connect(installer, settings, slots)?;
    }
    if guix.is_some() {
        guix::connect(installer, changed.guix)?;
    }
    if let (Some(daemon), true) = (&distcc, changed.distcc) {
        installer.restart_if_active(daemon.service)?;
    }
    if with_fleet {
        fleet::start(installer, changed.fleet || changed.program)?;
    }
    if installer.dry_run {
        return Ok(());
    }

    let agent = Client::connect(&Paths::system().socket()).await;
    let status = agent.context("the agent does not answer")?.status().await?;
    status.unenforced.iter().for_each(|sentence| complain(format_args!("warning: {sentence}")));
    let governs_sandboxes = Paths::system().gate().join(crate::gate::DOORBELL).exists();
    ensure!(
        governs_sandboxes || (nix.is_none() && guix.is_none()),
        "the agent runs, but cannot catch builds; see `buildgovernor doctor`"
    );
    let governed = [
        nix.map(|_| "Nix builds"),
        guix.map(|_| "Guix builds"),
        distcc.map(|_| "distcc compiles"),
        Some("commands under `buildgovernor run`"),
    ];
    let governed = join(governed.into_iter().flatten(), ", ");
    print_line!("governing {governed}, with {}", join(status.host.capacity.words(), ","));
    explain_run(&config.acquire_group);
    Ok(())
}

/// Tells the user who ran `setup` through sudo how to use `run`.
fn explain_run(group: &str) {
    let Some(user) = std::env::var("SUDO_USER").ok().filter(|user| user != "root") else { return };
    let members = ::nix::unistd::Group::from_name(group).ok().flatten().map(|group| group.mem);
    if !members.unwrap_or_default().contains(&user) {
        let (group, user) = (label(group), label(&user));
        print_line!(
            "to use `run` without sudo, run `sudo usermod --append --groups {group} {user}`, and log in again"
        );
    }
    print_line!("to govern any command: buildgovernor run --need mem:4 -- make");
}

struct Changed {
    program: bool,
    units: bool,
    policy: bool,
    guix: bool,
    distcc: bool,
    fleet: bool,
}

fn write_files(
    installer: &mut Installer,
    guix: Option<&guix::Daemon>,
    distcc: Option<&distcc::Daemon>,
    with_fleet: bool,
    slots: u64,
) -> Result<Changed> {
    let (program, program_changed) = install_program(installer)?;
    let users = [guix.and_then(|it| it.user.clone()), user_of(nix::SERVICE)].into_iter().flatten();
    let daemon_users = users.map(|user| format!("--daemon-user={user}"));
    let distcc_user = distcc.map(|daemon| format!("--acquire-user={}", daemon.user));
    let unit = generate::unit(&program, daemon_users.chain(distcc_user));
    let policy = format!("/etc/dbus-1/system.d/{}.conf", dbus::NAME);
    let config = Path::new(DEFAULT_PATH);
    if config.symlink_metadata().is_err() && store::store_of(config).is_none() {
        installer.write_defaults(config, COMMENTED_CONFIG.as_bytes())?;
    }
    Ok(Changed {
        program: program_changed,
        units: installer.write_defaults(Path::new(SLICE_PATH), generate::SLICE.as_bytes())?
            | installer.write(Path::new(UNIT_PATH), unit.as_bytes(), 0o644)?,
        policy: installer.write(Path::new(&policy), dbus::POLICY.as_bytes(), 0o644)?,
        guix: guix.map_or(Ok(false), |daemon| daemon.prepare(installer, slots))?,
        distcc: distcc.map_or(Ok(false), |daemon| daemon.prepare(installer, &program))?,
        fleet: with_fleet && fleet::prepare(installer, &program)?,
    })
}

/// The daemons are disconnected first, so that none of their builds finds the gate half gone.
async fn undo(installer: &mut Installer) -> Result<()> {
    if installer.has_done_nothing() {
        print_line!("setup has changed nothing here, so there is nothing to undo");
        return Ok(());
    }
    nix::disconnect(installer)?;
    guix::disconnect(installer)?;
    distcc::disconnect(installer)?;
    fleet::stop(installer)?;
    if is_loaded(SERVICE) {
        // Disabling removes the links to the unit, which may be in a store or lead to one.
        let is_managed =
            [UNIT_PATH, ENABLED_PATH].iter().any(|it| store::store_of(Path::new(it)).is_some());
        let verb: &[&str] =
            if is_managed { &["stop"] } else { &["disable", "--now", "--no-reload"] };
        installer.systemctl(&[verb, &[SERVICE]].concat())?;
    }
    if !crate::enforcer::site::retire(&Paths::system()).await? {
        print_line!("some builds are still running; they will finish ungoverned");
    }
    installer.give_up_if_edited(Path::new(DEFAULT_PATH))?;
    installer.restore_everything()?;
    installer.systemctl(&["daemon-reload"])?;
    reload_bus(installer);
    for fragment in crate::config_file::Folder::list(Path::new(DEFAULT_PATH))?.fragments {
        print_line!("keep {}", label(&fragment.to_string_lossy()));
    }
    print_line!("builds are no longer governed");
    Ok(())
}

/// A root service must not start from a file that another user can change or remove.
fn install_program(installer: &mut Installer) -> Result<(PathBuf, bool)> {
    let running = std::env::current_exe()?;
    if SYSTEM_DIRECTORIES.iter().any(|system| running.parent() == Some(Path::new(system))) {
        return Ok((running, false));
    }
    let changed = installer
        .write_program(Path::new(INSTALLED_PROGRAM), &std::fs::read(&running).at(&running)?)?;
    Ok((INSTALLED_PROGRAM.into(), changed))
}

/// A host with no bus is no error: the agent has its socket.
fn reload_bus(installer: &Installer) {
    if is_active("dbus.service") {
        let reload = installer.systemctl(&["reload", "dbus.service"]);
        reload.unwrap_or_else(|error| complain(format_args!("warning: {error:#}")));
    }
}

#[cfg(test)]
mod tests {
    use governor::config::Config;

    use super::*;

    #[test]
    fn the_commented_configuration_only_counts_vms_and_its_examples_are_valid() {
        let parse = |text: &str| Config::parse(Path::new("c"), text.as_bytes()).unwrap();
        assert_eq!(parse(COMMENTED_CONFIG), Config { count_vms: true, ..Config::default() });
        let examples = COMMENTED_CONFIG.lines().filter(|line| !line.starts_with("# "));
        let config = parse(&join(examples.map(|line| line.trim_start_matches('#')), "\n"));
        assert!(
            config.observe_only && config.rules.len() == 1 && config.devices.contains_key("gpu")
        );
    }
}
