//! Every case, by topic.
//!
//! - A test runs once for each argument, in the current guest, for at most 180 s. `.also(Old)`,
//!   `.only(Old)`, `.timeout_secs(..)` and `.ignored()` change that. A test is never retried.
//! - Each test has a history of its own, and must leave no grant and no build's cgroup.
//! - `agent::offer` and `agent::configure` run `setup` if need be, and return once the file is in
//!   force. `setup` and its undo take seconds, so keep the tests that remove the agent together.
//! - `agent::wait_for` asks over the socket. `agent::status` runs the command, which is slower.
//! - guix-daemon is stopped unless a test starts it.
//! - Builds have busybox and `probe`. A Nix sandbox shares a directory with its test, which rules
//!   a restart out; `tries::own_sandbox` takes that away.
//! - A guest has two cores, 3 GiB and two DRM render nodes. Its user `member` is in the group
//!   `buildgovernor`, and `stranger` is not.

mod absence;
mod access;
mod answering;
mod arrival;
mod broken_nodes;
mod build_control;
mod chaos;
mod compilers;
mod config;
mod daemon_limits;
mod dbus;
mod descriptors;
mod discovery;
mod disk;
mod distcc;
mod fleet;
mod full_state;
mod gpu;
mod groups;
mod guix;
mod guix_system;
mod history;
mod hostile;
mod hosts;
mod jobserver;
mod kvm;
mod limits;
mod manual;
mod nesting;
mod nix_library;
mod nixos;
mod old_bus;
mod pool;
mod postponement;
mod pressure;
mod proxy;
mod pure_v1;
mod queue;
mod quotas;
mod refusal;
mod release;
mod restart;
mod run;
mod setup;
mod sizing;
mod stand_in;
mod standalone;
mod steering;
mod tries;
mod upgrade;

use test_kit::Case;

/// Topics that need no agent come first, and those with one offer are together, to save restarts.
pub fn all() -> Vec<Case> {
    let topics = [
        standalone::cases(),
        history::cases(),
        pure_v1::cases(),
        setup::cases(),
        manual::cases(),
        config::cases(),
        run::cases(),
        refusal::cases(),
        queue::cases(),
        arrival::cases(),
        limits::cases(),
        daemon_limits::cases(),
        hosts::cases(),
        pool::cases(),
        sizing::cases(),
        pressure::cases(),
        tries::cases(),
        compilers::cases(),
        disk::cases(),
        release::cases(),
        dbus::cases(),
        access::cases(),
        descriptors::cases(),
        old_bus::cases(),
        quotas::cases(),
        answering::cases(),
        full_state::cases(),
        hostile::cases(),
        nesting::cases(),
        restart::cases(),
        absence::cases(),
        steering::cases(),
        jobserver::cases(),
        build_control::cases(),
        kvm::cases(),
        gpu::cases(),
        groups::cases(),
        discovery::cases(),
        broken_nodes::cases(),
        proxy::cases(),
        postponement::cases(),
        nix_library::cases(),
        distcc::cases(),
        fleet::cases(),
        nixos::cases(),
        chaos::cases(),
        stand_in::cases(),
        guix::cases(),
        guix_system::cases(),
        upgrade::cases(),
    ];
    topics.into_iter().flatten().collect()
}
