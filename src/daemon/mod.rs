//! The host's Nix and Guix daemons: which of them run, and with what settings.

mod nix;
mod programs;

use procfs::process::Stat;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

pub use nix::Nix;
pub use programs::{answer_of, output_of, program, unit_property};

use crate::host::Process;
use crate::sandbox::has_gate_mount;

pub struct Daemon {
    pub name: &'static str,
    /// Cut to the kernel's 15 bytes. On NixOS, a wrapper renames the program.
    process_names: &'static [&'static str],
    pub socket: &'static str,
}

pub const NIX: Daemon = Daemon {
    name: "nix-daemon",
    process_names: &["nix-daemon", "determinate-nix", "nix-nswrapper"],
    socket: "/nix/var/nix/daemon-socket/socket",
};
pub const GUIX: Daemon = Daemon {
    name: "guix-daemon",
    process_names: &["guix-daemon", ".guix-daemon-wr"],
    socket: "/var/guix/daemon-socket/socket",
};

impl Daemon {
    /// Whether it listens, or `None` if it has never run here. We connect with a datagram socket,
    /// which always fails and so starts no worker. The error tells whether there is a listener.
    pub fn listens(&self) -> Option<bool> {
        match UnixDatagram::unbound().ok()?.connect(self.socket).err()?.raw_os_error()? {
            libc::EPROTOTYPE => Some(true),
            libc::ECONNREFUSED => Some(false),
            _ => None,
        }
    }

    /// The process that listens. It forks for each client, and forks may outlive a restart. Under
    /// Lix there may be none, since systemd then starts a daemon for each client.
    pub fn running(&self) -> Option<Process> {
        let stats = Process::all().filter_map(|process| Some((process.stat().ok()?, process)));
        let daemons: Vec<(Stat, Process)> =
            stats.filter(|(stat, _)| self.process_names.contains(&stat.comm.as_str())).collect();
        let pids: Vec<i32> = daemons.iter().map(|(stat, _)| stat.pid).collect();
        let is_service = |(stat, process): &(Stat, Process)| {
            !pids.contains(&stat.ppid)
                && stat.session == stat.pid
                && !has_argument(process, "--for-socket-activation")
        };
        let services = daemons.into_iter().filter(is_service);
        services.max_by_key(|(stat, _)| stat.starttime).map(|(_, daemon)| daemon)
    }
}

pub fn has_argument(process: &Process, argument: &str) -> bool {
    let words = process.read("cmdline").unwrap_or_default();
    words.split(|byte| *byte == 0).any(|word| word == argument.as_bytes())
}

/// Whether guix-daemon has the gate's node as its /dev/full, or `None` if it is not running.
pub fn guix_is_connected() -> Option<bool> {
    Some(has_gate_mount(&GUIX.running()?, Path::new("/dev/full")))
}
