//! A raw pseudo-terminal whose far end the case holds, to stand for a serial device.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::symlink;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

use super::wait_until;

pub struct Terminal {
    pub far_end: File,
    /// Held so that the line keeps its settings, and never hangs up, between a build's opens.
    near_end: File,
    pub node: String,
}

impl Terminal {
    /// A link to the node. A sandbox has a `/dev/pts` of its own, with no room for the node itself.
    pub const PATH: &str = "/dev/dongle";

    pub fn plug_in() -> Terminal {
        let far_end = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
        let far_end = far_end.unwrap();
        unlockpt(&far_end).unwrap();
        let node = ptsname(&far_end, []).unwrap().into_string().unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let near_end = rustix::fs::open(&node, flags, Mode::empty()).unwrap();
        let mut settings = tcgetattr(&near_end).unwrap();
        settings.make_raw();
        tcsetattr(&near_end, OptionalActions::Now, &settings).unwrap();
        let _ = fs::remove_file(Terminal::PATH);
        symlink(&node, Terminal::PATH).unwrap();
        Terminal { far_end: far_end.into(), near_end: near_end.into(), node }
    }

    /// The table that offers it as `dongle`. The node's name makes a new terminal a new file.
    pub fn config(&self) -> String {
        format!("[devices.dongle]\nproxy = {:?} # {}", Terminal::PATH, self.node)
    }

    pub fn send(&mut self, text: &str) {
        self.far_end.write_all(text.as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        wait_until("the terminal has output", || {
            rustix::io::ioctl_fionread(&self.far_end).unwrap() >= text.len() as u64
        });
        let mut received = vec![0; text.len()];
        self.far_end.read_exact(&mut received).unwrap();
        assert_eq!(String::from_utf8_lossy(&received), text);
    }

    #[track_caller]
    pub fn assert_quiet(&self) {
        assert_eq!(rustix::io::ioctl_fionread(&self.far_end).unwrap(), 0);
    }

    pub fn baud_rate(&self) -> u32 {
        tcgetattr(&self.near_end).unwrap().output_speed()
    }
}
