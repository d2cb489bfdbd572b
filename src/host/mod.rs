//! The machine around the agent: its processes, load, clock and files.

mod alarm_clock;
mod client_stream;
mod disks;
pub mod durable;
mod headroom;
mod kernel_log;
mod mounts;
mod path_watch;
mod process;
mod signals;
pub mod sockets;
mod topology;
pub mod traced;
mod users;
mod vitals;
pub mod vms;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::string::FromUtf8Error;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::time::{ClockId, clock_gettime};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

pub use alarm_clock::AlarmClock;
pub use client_stream::{ClientStream, Descriptors};
pub use disks::{cached_stat, disk_space, mount_point_of};
pub use headroom::{Headroom, busy_time, memory_bytes, pools_share_of_swap, swap_bytes};
pub use kernel_log::KernelLog;
pub use mounts::{replace_mounts, stacked_mounts};
pub use path_watch::PathWatch;
pub use process::{
    Process, exit_status, in_rounds, private_memory, set_cores, stat_of, thread_states, variable,
};
pub use signals::{is_signalled, stop_signal};
pub use topology::read_topology;
pub use users::{Credentials, groups_of, has_group, identify, uids_of, user_name};
pub use vitals::{STORES, read_vitals};

const USUAL_PID_MAX: u64 = 32_768;

/// How long the host has been awake since boot, which means the same to the next agent. No build
/// runs or idles while the host sleeps.
pub fn now() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// Time since boot with the sleep in it, as a person and /proc count.
pub fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

pub fn unix_milliseconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

pub fn clocks() -> governor::Now {
    governor::Now { awake: now(), uptime: uptime(), unix_ms: unix_milliseconds() }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn runs_systemd() -> bool {
    sd_notify::booted().unwrap_or(false)
}

/// The most processes and threads that there can be.
pub fn task_limit() -> u64 {
    let settings = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"];
    settings.into_iter().flat_map(read_numbers).min().map_or(USUAL_PID_MAX, u64::from)
}

/// The cores that this process may run on.
pub fn cores() -> io::Result<Vec<u32>> {
    Process::open(std::process::id())?.cores()
}

/// Even by root.
pub fn forbids_tracing() -> bool {
    fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope == "3\n")
}

/// Whether a rule of nftables or iptables may ask which cgroup a packet's socket was made in.
pub fn firewall_knows_cgroups() -> bool {
    let users = |module: &str| fs::read_to_string(format!("/sys/module/{module}/refcnt"));
    ["nft_socket", "xt_cgroup"].into_iter().any(|it| users(it).is_ok_and(|count| count != "0\n"))
}

/// A thread that has panicked is no reason for the others to.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sends at once, and returns the wait for the answer.
pub fn ask<T>(send: impl FnOnce(oneshot::Sender<T>)) -> oneshot::Receiver<T> {
    let (reply, answer) = oneshot::channel::<T>();
    send(reply);
    answer
}

/// Lets a task wait until `descriptor` is ready.
#[allow(unsafe_code)]
pub fn register(descriptor: impl Into<OwnedFd>, interest: Interest) -> io::Result<AsyncFd<File>> {
    // SAFETY: a `File` owns its descriptor, and keeps it open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(File::from(descriptor.into()), interest) }?)
}

pub fn random_token() -> io::Result<String> {
    let mut bytes = [0u8; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

/// For work that changes its thread for good, as entering a namespace does.
pub fn on_own_thread<T: Send>(name: &str, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name(name.into()).spawn_scoped(scope, work)?;
        thread.join().map_err(|_| io::Error::other(format!("the {name} thread has failed")))
    })
}

/// What this process and its children then mount ends with them, however they end.
#[allow(unsafe_code)]
pub fn leave_mount_namespace() -> io::Result<()> {
    use rustix::mount::{MountPropagationFlags, mount_change};
    // SAFETY: descriptors stay shared with any other thread.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS)? };
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// For the kernel's files. They have no size, so `fs::read` would begin with 32 bytes at a time.
pub fn read_bytes(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    read_up_to(path, u64::MAX)
}

pub fn read_up_to(path: impl AsRef<Path>, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes: Vec<u8> = Vec::with_capacity(4096);
    File::open(path)?.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A process chooses its own name, and a build its cgroups', and neither need be UTF-8.
pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    let lossy = |bad: FromUtf8Error| String::from_utf8_lossy(bad.as_bytes()).into_owned();
    Ok(String::from_utf8(read_bytes(path)?).unwrap_or_else(lossy))
}

/// A list such as the kernel's lists of pids. It is empty if the file cannot be read.
pub fn read_numbers(path: impl AsRef<Path>) -> Vec<u32> {
    numbers_in(&read_bytes(path).unwrap_or_default())
}

pub fn numbers_in(text: &[u8]) -> Vec<u32> {
    String::from_utf8_lossy(text).split_whitespace().flat_map(str::parse).collect()
}

/// There are none in a directory that cannot be read.
pub fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The processes, threads or descriptors that a directory of /proc lists.
pub fn numbered_entries(directory: impl AsRef<Path>) -> impl Iterator<Item = u32> {
    entries(directory).filter_map(|entry| entry.file_name()?.to_str()?.parse().ok())
}

/// Takes an error of this kind for success.
pub fn unless<T>(harmless: io::ErrorKind, outcome: io::Result<T>) -> io::Result<()> {
    outcome.map(drop).or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

/// Leads to the very file that is open, whatever has become of its name.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// With the `flags` that /proc gives for another descriptor. It never waits for a pipe's reader.
pub fn reopen(path: &Path, flags: u32) -> io::Result<OwnedFd> {
    let flags = OFlags::from_bits_retain(flags);
    let at_first = (flags & OFlags::RWMODE) | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, at_first, rustix::fs::Mode::empty())?;
    Ok(rustix::fs::fcntl_setfl(&file, flags).map(|()| file)?)
}

/// A reader sees the old contents or the new, never a part.
pub fn replace_file(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let mut draft = path.as_os_str().to_owned();
    draft.push(".new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
    file.set_permissions(fs::Permissions::from_mode(mode))?;
    file.write_all(contents)?;
    fs::rename(&draft, path)
}

/// Gives the directory `mode` whatever the umask is.
pub fn make_directory(path: &Path, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

/// Names the file in an error, which the standard library does not.
pub trait AtPath<T> {
    fn at(self, path: &Path) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> AtPath<T> for Result<T, E> {
    fn at(self, path: &Path) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }
}
