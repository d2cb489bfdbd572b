//! `setup`: installs the service and connects the build daemons, on distributions with systemd.

mod distcc;
mod guix;
mod installer;
mod journal;
mod nix;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::arguments::Setup;
use super::daemons::NixSettings;
use super::{complain, generate};
use crate::agent::{self, Paths};
use crate::config::Config;
use crate::dbus::{self, Client};
use crate::feature::CPU;
use crate::host::{self, AtPath};
use installer::{Installer, unit_property};

const SERVICE: &str = "buildgovernor.service";
const UNIT_PATH: &str = "/etc/systemd/system/buildgovernor.service";
const SLICE_PATH: &str = "/etc/systemd/system/buildgovernor.slice";
const INSTALLED_PROGRAM: &str = "/usr/local/bin/buildgovernor";
/// Only root can write to these, and a package manager may own the program.
const SYSTEM_DIRECTORIES: [&str; 4] =
    ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];

pub async fn setup(arguments: &Setup) -> Result<()> {
    ensure!(
        !Path::new("/etc/NIXOS").exists(),
        "this is NixOS; set `services.buildgovernor.enable = true` instead"
    );
    ensure!(
        host::runs_systemd(),
        "setup needs systemd; on Guix System use buildgovernor-service-type, and elsewhere have init run `buildgovernor daemon`"
    );
    ensure!(
        host::is_root() || arguments.dry_run,
        "setup needs root; run it with sudo, or see what it would do with --dry-run"
    );
    let mut installer = Installer::open(arguments.dry_run)?;
    if arguments.undo {
        undo(installer).await
    } else {
        install(&mut installer, arguments.distcc).await
    }
}

async fn install(installer: &mut Installer, with_distcc: bool) -> Result<()> {
    // Whatever can stop us is looked at before anything is changed.
    let config = Config::load(None)?;
    let nix = NixSettings::read();
    if let Some(problem) = nix.as_ref().and_then(NixSettings::sandbox_problem) {
        bail!("{problem}, and run setup again; nothing was changed");
    }
    let slots =
        agent::job_slots(config.features.amount(CPU).unwrap_or(host::cores()?.len() as u64));
    let guix = guix::Daemon::find();
    let distcc =
        (with_distcc || distcc::is_connected(installer)).then(distcc::Daemon::find).transpose()?;

    let (program, program_changed) = install_program(installer)?;
    installer.add_group(&config.acquire_group)?;
    let mut trust: Vec<String> = guix
        .iter()
        .filter_map(|daemon| Some(format!("--daemon-user={}", daemon.user.as_ref()?)))
        .collect();
    trust.extend(distcc.iter().map(|daemon| format!("--acquire-user={}", daemon.user)));
    let unit_changed = installer.write(Path::new(SLICE_PATH), generate::SLICE.as_bytes(), 0o644)?
        | installer.write(
            Path::new(UNIT_PATH),
            generate::unit(&program, &trust).as_bytes(),
            0o644,
        )?;
    if installer.write(&policy_path(), dbus::POLICY.as_bytes(), 0o644)? {
        reload_bus(installer);
    }
    let guix_changed =
        guix.as_ref().map(|daemon| daemon.prepare(installer, slots)).transpose()? == Some(true);
    let distcc_changed =
        distcc.as_ref().map(|daemon| daemon.prepare(installer, &program)).transpose()?
            == Some(true);
    if unit_changed || guix_changed || distcc_changed {
        installer.systemctl(&["daemon-reload"])?;
    }
    if unit_property(SERVICE, "UnitFileState") != "enabled" {
        installer.systemctl(&["enable", SERVICE])?;
    }
    if unit_changed || program_changed || unit_property(SERVICE, "ActiveState") != "active" {
        installer
            .systemctl(&["restart", SERVICE])
            .context("the agent did not start; see `journalctl -u buildgovernor`")?;
    }
    if let Some(settings) = &nix {
        nix::connect(installer, settings, slots)?;
    }
    if guix.is_some() {
        guix::connect(installer, guix_changed)?;
    }
    distcc.iter().filter(|_| distcc_changed).try_for_each(|daemon| daemon.restart(installer))?;
    if installer.dry_run {
        return Ok(());
    }

    let status = Client::connect(&Paths::system().socket())
        .await
        .context("the agent does not answer")?
        .status()
        .await?;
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
    print_line!(
        "governing {}, with {}",
        crate::text::join(governed.into_iter().flatten(), ", "),
        crate::text::join(status.host.capacity.words(), ",")
    );
    Ok(())
}

/// The daemons are disconnected first, so that none of their builds finds the gate half gone.
async fn undo(mut installer: Installer) -> Result<()> {
    if installer.has_done_nothing() {
        print_line!("setup has changed nothing here, so there is nothing to undo");
        return Ok(());
    }
    nix::disconnect(&mut installer)?;
    guix::disconnect(&mut installer)?;
    distcc::disconnect(&mut installer)?;
    if unit_property(SERVICE, "LoadState") == "loaded" {
        installer.systemctl(&["disable", "--now", SERVICE])?;
    }
    if !agent::retire(&Paths::system()).await? {
        print_line!("some builds are still running; they will finish ungoverned");
    }
    installer.restore_everything()?;
    installer.systemctl(&["daemon-reload"])?;
    reload_bus(&installer);
    Ok(())
}

/// A root service must not start from a place that its owner can change or remove.
fn install_program(installer: &mut Installer) -> Result<(PathBuf, bool)> {
    let running = std::env::current_exe()?;
    if running.parent().is_some_and(|directory| {
        SYSTEM_DIRECTORIES.iter().any(|system| directory == Path::new(system))
    }) {
        return Ok((running, false));
    }
    let changed = installer.write(
        Path::new(INSTALLED_PROGRAM),
        &std::fs::read(&running).at(&running)?,
        0o755,
    )?;
    Ok((INSTALLED_PROGRAM.into(), changed))
}

fn policy_path() -> PathBuf {
    format!("/etc/dbus-1/system.d/{}.conf", dbus::NAME).into()
}

/// A host with no bus is no error: the agent has its socket.
fn reload_bus(installer: &Installer) {
    if unit_property("dbus.service", "ActiveState") == "active" {
        installer
            .systemctl(&["reload", "dbus.service"])
            .unwrap_or_else(|error| complain(format_args!("warning: {error:#}")));
    }
}
