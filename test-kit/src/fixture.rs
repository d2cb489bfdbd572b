//! What happens around every case.

use std::fs;
use std::path::Path;

use super::agent::{DROP_INS, INSTALLED_MARK};
use super::{Process, RUN_FILLER, SHARED_DIRECTORY, Status, agent, cgroups, nix, sh, wait_until};

pub fn prepare() {
    if !Path::new(SHARED_DIRECTORY).exists() {
        fs::write(nix::CONFIG, nix::own_config()).unwrap();
        // Two clients that both find no database race to create it, and one fails.
        sh("nix-store --init");
        sh(&format!("mkdir --mode 1777 {SHARED_DIRECTORY}"));
    }
}

pub fn check_nothing_leaked() {
    if agent::is_installed() {
        agent::wait_for("every grant is returned", Status::is_idle);
        wait_until("no build's cgroup is left", || cgroups::of_builds().is_empty());
    }
}

/// Takes the guest back to how it booted, without counting on the product to work.
pub fn reset() {
    println!("(resetting the guest)");
    Process::start(
        "",
        &format!(
            "exec >/dev/null 2>&1
        set +e
        swapoff --all
        rm -f {RUN_FILLER} /var/swap
        systemctl kill --signal KILL buildgovernor-builds.scope
        timeout 30 buildgovernor setup --undo
        systemctl stop buildgovernor.service buildgovernor-builds.scope nix-daemon.service
        systemctl reset-failed
        while umount --lazy /run/buildgovernor/gate; do :; done
        set -e
        rm -rf /run/buildgovernor /etc/buildgovernor /usr/local/bin/buildgovernor /etc/cdi \\
            /var/lib/buildgovernor {DROP_INS} \\
            {INSTALLED_MARK} /run/vm-tests.nix-settings {SHARED_DIRECTORY}"
        ),
    )
    .wait()
    .succeeded();
}
