//! Hearing of every `exec` on the host, through the kernel's process connector.
//!
//! The connector reports an `exec` after it has committed, and delays no process. Unlike fanotify
//! it needs no marks in each sandbox, and so serves `run` in the same way.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::CONNECTOR;
use rustix::net::{RecvFlags, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::host::{self, sockets};

const PROCESS_CHANNEL: u32 = 1;
const LISTEN: u32 = 1;
const ACKNOWLEDGEMENT: u32 = 0;
const EXEC: u32 = 2;
/// Offsets in a message. The kind follows the headers of netlink and the connector, and the data
/// follows the event's own header.
const KIND_AT: usize = 36;
const DATA_AT: usize = 52;
const QUEUE_BYTES: usize = 4 << 20;

pub struct Execs(OwnedFd);

impl Execs {
    /// Fails in a container, and for a user before Linux 6.6.
    pub fn listen() -> io::Result<Self> {
        let socket = sockets::kernel_events(CONNECTOR, keep_only_execs)?;
        let _ = sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE_BYTES);
        let (length, done, data_length) = (40, libc::NLMSG_DONE as u16, 4u16);
        // A 16-bit field, and an empty one after it.
        let pair = |first: u16| u32::from_le(first.to_le().into());
        let request =
            [length, pair(done), 0, 0, PROCESS_CHANNEL, 1, 0, 0, pair(data_length), LISTEN];
        sockets::send(&socket, request.map(u32::to_ne_bytes).as_flattened(), &[])?;
        // The kernel has answered by now, unless it ignores those in another namespace.
        let execs = Self(socket);
        loop {
            match execs.next() {
                Ok((ACKNOWLEDGEMENT, 0)) => return Ok(execs),
                Ok((ACKNOWLEDGEMENT, error)) => {
                    return Err(io::Error::from_raw_os_error(error as i32));
                }
                Err(Errno::AGAIN) => return Err(io::ErrorKind::Unsupported.into()),
                other => drop(other?),
            }
        }
    }

    /// Becomes readable when there is an `exec` to `take`. While nobody waits on it, an `exec`
    /// wakes no thread.
    pub fn readiness(&self) -> io::Result<AsyncFd<File>> {
        host::register(self.0.try_clone()?, Interest::READABLE)
    }

    /// The processes since the last call. Nothing, if there were too many for the queue.
    pub fn take(&self) -> Option<Vec<u32>> {
        let (mut pids, mut is_whole) = (Vec::<u32>::new(), true);
        loop {
            match self.next() {
                Ok((kind, pid)) => pids.extend((kind == EXEC).then_some(pid)),
                Err(Errno::NOBUFS) => is_whole = false,
                Err(_) => return is_whole.then_some(pids),
            }
        }
    }

    /// The next event's kind, and its first number: a pid, or the error of an acknowledgement.
    fn next(&self) -> Result<(u32, u32), Errno> {
        let mut message = [0u8; 128];
        rustix::net::recv(&self.0, &mut message, RecvFlags::empty())?;
        let number =
            |at: usize| u32::from_ne_bytes(std::array::from_fn(|index| message[at + index]));
        Ok((number(KIND_AT), number(DATA_AT)))
    }
}

/// Filters the socket, since the kernel also reports each fork and each exit.
#[allow(unsafe_code)]
fn keep_only_execs(socket: &OwnedFd) -> io::Result<()> {
    let step = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let is = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    // A filter reads its words as big-endian.
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, KIND_AT as u32, 0),
        step(is, ACKNOWLEDGEMENT.to_be(), 2),
        step(is, EXEC.to_be(), 1),
        step(libc::BPF_RET | libc::BPF_K, 0, 0),
        step(libc::BPF_RET | libc::BPF_K, u32::MAX, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (pointer, size) = ((&raw const filter).cast(), size_of_val(&filter) as libc::socklen_t);
    // SAFETY: `filter` is as long as `size`, and points to as many steps as it says. Both are copied.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            pointer,
            size,
        )
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
