//! Hearing of each KVM VM that is made or destroyed, through the kernel's uevents.

use std::io::{self, Read};

use rustix::net::netlink::KOBJECT_UEVENT;
use tokio::io::Interest;

use super::{entries, register, sockets, variable};

/// Each has the id of the thread that made the VM.
#[derive(Debug, PartialEq)]
pub enum Event {
    Made(u32),
    Destroyed(u32),
}

/// Only a process with `CAP_NET_ADMIN` could send these in the kernel's place.
pub async fn listen(tell: impl Fn(Event)) -> io::Result<()> {
    let socket = sockets::kernel_events(KOBJECT_UEVENT, |_| Ok(()))?;
    let (socket, mut message) = (register(socket, Interest::READABLE)?, [0u8; 4096]);
    loop {
        match socket.async_io(Interest::READABLE, |mut file| file.read(&mut message)).await {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
            length => parse(&message[..length?]).into_iter().for_each(&tell),
        }
    }
}

/// Counts the VMs that a process has open, for one that made them while no agent was listening.
pub fn count_open(pid: u32) -> u64 {
    let links = entries(format!("/proc/{pid}/fd")).filter_map(|link| link.read_link().ok());
    links.filter(|target| target.as_os_str() == "anon_inode:kvm-vm").count() as u64
}

fn parse(message: &[u8]) -> Option<Event> {
    let text = |name: &str| std::str::from_utf8(variable(message, name)?.1).ok();
    let thread = text("PID").filter(|_| text("DEVNAME") == Some("kvm"))?.parse().ok()?;
    match text("EVENT")? {
        "create" => Some(Event::Made(thread)),
        "destroy" => Some(Event::Destroyed(thread)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_uevents() {
        let example =
            b"change@/devices/virtual/misc/kvm\0COUNT=1\0EVENT=create\0PID=7\0DEVNAME=kvm\0";
        assert_eq!(parse(example), Some(Event::Made(7)));
        governor::fuzz::bytes(&[example], |message| parse(message).is_some());
    }
}
