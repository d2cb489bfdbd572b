//! Starts and stops the QEMU process.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::{PidfdFlags, pidfd_open};

use super::Guest;
use super::cache::Cache;
use super::protocol::PORT_NAME;

/// These take much longer to emulate than what programs do without them.
const SLOW_FEATURES: &str = "la57 erms avx avx2 fma f16c vaes smap smep pku mpx xsave xsaveopt";

#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    ThisRun,
    /// The guest outlives this process, for the next run to adopt.
    Kept,
}

/// Starts a guest, and returns the host's end of its serial port.
pub fn start(cache: &Cache, guest: Guest, image: &Path, lifetime: Lifetime) -> Result<UnixStream> {
    let log = cache.running("qemu.log");
    let mut command = Command::new("setpriv");
    match lifetime {
        Lifetime::ThisRun => command.args(["--pdeathsig", "KILL"]),
        Lifetime::Kept => command.process_group(0),
    };
    let mut qemu = command
        .arg("qemu-system-x86_64")
        .args(arguments(guest, image))
        // Huge pages make its table of translated code quicker to search.
        .env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        .current_dir(cache.running(""))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(&log)?)
        .spawn()
        .context("cannot start QEMU")?;
    while qemu.try_wait()?.is_none() {
        if let Ok(port) = connect(cache) {
            thread::spawn(move || qemu.wait());
            return Ok(port);
        }
        thread::sleep(Duration::from_millis(50));
    }
    bail!("QEMU did not start: {}", fs::read_to_string(log)?)
}

pub fn connect(cache: &Cache) -> io::Result<UnixStream> {
    UnixStream::connect(cache.running("port"))
}

/// Ends the running guest, if there is one, whichever run started it.
pub fn stop(cache: &Cache) {
    let Ok(mut monitor) = UnixStream::connect(cache.running("monitor")) else { return };
    let qemu = socket_peercred(&monitor).and_then(|peer| pidfd_open(peer.pid, PidfdFlags::empty()));
    let _ = monitor.write_all(b"quit\n");
    // It closes the monitor before its other sockets, and removes those of the next guest with them.
    if let Ok(qemu) = qemu {
        let _ = poll(&mut [PollFd::new(&qemu, PollFlags::IN)], None);
    }
}

fn arguments(guest: Guest, image: &Path) -> Vec<String> {
    let image = image.display();
    let port = format!("virtserialport,chardev=port,name={PORT_NAME}");
    [
        ["-accel", "tcg,thread=multi"],
        ["-cpu", &format!("max,{}", SLOW_FEATURES.replace(' ', "=off,") + "=off")],
        ["-smp", "2"],
        ["-m", "3G"],
        ["-nodefaults", "-no-reboot"],
        ["-display", "none"],
        ["-nic", "none"],
        ["-kernel", &format!("{image}/vmlinuz")],
        ["-initrd", &format!("{image}/initrd.img")],
        ["-append", &kernel_command_line(guest)],
        ["-drive", &format!("file={image}/root.img,format=raw,if=virtio,snapshot=on")],
        ["-virtfs", "local,path=share,mount_tag=share,security_model=none,readonly=on"],
        ["-serial", "file:console.log"],
        ["-monitor", "unix:monitor,server=on,wait=off"],
        ["-chardev", "socket,id=port,path=port,server=on,wait=off"],
        // QEMU polls two descriptors for each possible port, at every tick of the guest's timer.
        ["-device", "virtio-serial-pci,max_ports=2"],
        ["-device", &port],
        ["-device", "virtio-rng-pci"],
        // With vgem, this makes two real DRM render nodes.
        ["-device", "virtio-gpu-pci"],
    ]
    .as_flattened()
    .iter()
    .map(|argument| argument.to_string())
    .collect()
}

fn kernel_command_line(guest: Guest) -> String {
    let cgroups = match guest {
        Guest::Current => "",
        Guest::Old => "systemd.unified_cgroup_hierarchy=0",
    };
    // no_timer_check: on a busy host the kernel's test of the timer fails, and it panics.
    // norandmaps: QEMU translates a program again for each address that it is loaded at.
    format!(
        "root=/dev/vda rw console=ttyS0 quiet panic=-1 no_timer_check norandmaps mitigations=off \
         init_on_alloc=0 lsm=yama audit=0 randomize_kstack_offset=0 hardened_usercopy=off \
         transparent_hugepage=never cryptomgr.notests kfence.sample_interval=0 8250.nr_uarts=1 \
         damon_stat.enabled=0 modprobe.blacklist=virtio_gpu drm_kms_helper.fbdev_emulation=0 {cgroups}"
    )
}
