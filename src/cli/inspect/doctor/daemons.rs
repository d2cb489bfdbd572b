//! Whether the builds of Nix and Guix are governed.

use std::path::Path;

use anyhow::Result;
use governor::config::Config;
use governor::text::{join, label};

use super::test_build::{self, Outcome};
use super::{Problems, fine, note};
use crate::cgroup::Cgroup;
use crate::daemon::{GUIX, NIX, Nix, guix_is_connected, has_argument};
use crate::gate::Helper;
use crate::host::{self, Process};
use crate::state::Paths;

pub(super) fn examine_users(believed: &[u32], problems: &mut Problems) {
    for daemon in [NIX, GUIX] {
        let uid = daemon.running().and_then(|process| Some(process.status().ok()?.euid));
        if let Some(uid @ 1..) = uid.filter(|uid| !believed.contains(uid)) {
            problems.add(format!(
                "{} runs as user {uid}, whose builds are not governed; add it to `daemon_users`",
                daemon.name
            ));
        }
    }
}

pub(super) async fn examine(config: &Config, problems: &mut Problems) -> Result<()> {
    examine_guix(problems);
    examine_limits(problems);
    let Some(nix) = Nix::read() else { return Ok(()) };
    note(
        "builds that bypass nix-daemon, as with `--store DIR`, are governed only if root or one of `daemon_users` starts them",
    );
    if let Some(problem) = problem_in_settings(&nix) {
        problems.add(problem);
    } else if !problems.0.is_empty() {
        fine("Nix is connected");
    } else {
        match test_build::run(&nix, config).await? {
            Outcome::Limited => fine("Nix's builds are governed: a small one got its limit"),
            Outcome::Observed => fine("Nix's builds are observed: the agent saw a small one"),
            Outcome::Unseen => problems.add("the agent did not see a small Nix build; see `journalctl -u buildgovernor`, and check that nix-daemon has no settings of its own"),
            Outcome::Unlimited => problems.add("a small Nix build did not get its limit; see `journalctl -u buildgovernor`, and check that nix-daemon has no settings of its own"),
            Outcome::Failed(why) if host::is_root() => problems.add(format!("a small Nix build that asks for mem failed ({why}); check that nix-daemon has no settings of its own")),
            Outcome::Failed(why) => note(format_args!("Nix is connected, but a small build failed for this user ({why}); to try its limits, run this as root")),
            Outcome::Unknown(why) => note(format_args!("Nix is connected, and its limits were not tried: {why}")),
        }
    }
    Ok(())
}

fn problem_in_settings(nix: &Nix) -> Option<String> {
    let has_our_hook = nix.get("build-hook").is_some_and(|hook| hook.contains("buildgovernor"));
    let hook = nix.hook_obstacle().filter(|_| has_our_hook);
    let hook = hook.map(|why| format!("nothing can be built: {why}; take out `build-hook`"));
    let others = [
        (
            Nix::is_daemon_stale(),
            "nix-daemon started before the offer last changed, and does not know it; restart nix-daemon",
        ),
        (
            nix.has("sandbox", "relaxed"),
            "a derivation with `__noChroot` is not governed, since Nix has `sandbox = relaxed`; set it to true",
        ),
        (
            nix.get("external-builders").is_some_and(|it| it != "[]"),
            "builds that Nix gives to `external-builders` have no sandbox, and are not governed",
        ),
    ];
    let other = others.into_iter().find(|(is_so, _)| *is_so).map(|(_, it)| it.to_owned());
    hook.or(nix.sandbox_problem()).or(nix.connection_problem()).or(other)
}

fn examine_guix(problems: &mut Problems) {
    match guix_is_connected() {
        _ if GUIX.running().is_some_and(|it| has_argument(&it, "--disable-chroot")) => {
            problems.add("guix-daemon has no sandbox, so its builds are not governed; take out --disable-chroot")
        }
        Some(true) => fine("guix-daemon is connected"),
        Some(false) => {
            problems.add("guix-daemon is not connected; restart it, or run `buildgovernor setup`")
        }
        None => {}
    }
}

fn examine_limits(problems: &mut Problems) {
    // The gate is in the agent's subtree, so limits that are around both are lost to no build.
    let gate = Helper::Gate { mount_point: &Paths::system().gate() }.running().pop();
    let cgroup_of = |process: Process| Cgroup::of_process(process.pid()).ok();
    let destination = gate.and_then(cgroup_of);
    for (name, running) in [NIX, GUIX].map(|it| (it.name, it.running())) {
        let Some(daemon) = running.and_then(cgroup_of) else { continue };
        let destination = destination.clone().unwrap_or_else(|| daemon.at(Path::new("/")));
        for imposed in daemon.limits_lost_in(&destination) {
            match imposed.obstacle() {
                Some(obstacle) => problems.add(format!("{name}'s builds stay in its cgroup, one at a time and with no limits of their own: {obstacle}; set it on buildgovernor.slice instead")),
                None => fine(format_args!("{name}'s builds keep the limits of {}: {}", label(&imposed.name.to_string_lossy()), join(imposed.kinds(), ", "))),
            }
        }
    }
    if host::firewall_knows_cgroups() {
        note(
            "the firewall may have rules for a daemon's cgroup, so builds that use the network stay in it, with no limits of their own",
        );
    }
}
