//! Moving a held job's memory to swap.

use std::os::fd::{AsFd, AsRawFd};

use procfs::process::{MMPermissions, MemoryMaps};

use crate::host::Process;

/// The kernel takes at most 2 GiB in one call.
const MOST_AT_ONCE: usize = 1 << 30;
/// Some programs reserve terabytes that they never touch.
const MOST_CALLS: usize = 1 << 14;

/// Blocks until the kernel has written out what it can.
#[allow(unsafe_code)]
pub fn page_out(job: &Process) {
    let Ok(maps) = job.parse::<MemoryMaps>("maps") else { return };
    let private = maps
        .into_iter()
        .filter(|map| map.perms.contains(MMPermissions::WRITE | MMPermissions::PRIVATE));
    let pieces = private.flat_map(|map| {
        let (start, end) = (map.address.0 as usize, map.address.1 as usize);
        let piece =
            move |at: usize| libc::iovec { iov_base: at as _, iov_len: MOST_AT_ONCE.min(end - at) };
        (start..end).step_by(MOST_AT_ONCE).map(piece)
    });
    for piece in pieces.take(MOST_CALLS) {
        let pidfd = job.as_fd().as_raw_fd();
        // SAFETY: the call reads one `iovec`, whose address is in the other process and not in ours.
        unsafe {
            libc::syscall(
                libc::SYS_process_madvise,
                pidfd,
                &raw const piece,
                1,
                libc::MADV_PAGEOUT,
                0,
            )
        };
    }
}
