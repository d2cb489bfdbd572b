//! A process, known by a pidfd so that a reused pid cannot be mistaken for it.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use governor::ProcessIdentity;
use procfs::FromRead;
use procfs::process::{Stat, StatM};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::CpuSet;
use tokio::io::Interest;

/// More than `execve` takes. Afterwards a process can make its command line as long as it likes.
const LONGEST_ENTRY: u64 = 8 << 20;

#[derive(Debug)]
pub struct Process {
    pid: Pid,
    pidfd: OwnedFd,
}

/// The little that we need of /proc/PID/status, which is read several times for each build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub ruid: u32,
    pub euid: u32,
    pub suid: u32,
    /// Whether it is process 1 of a PID namespace below ours.
    pub is_first_of_its_namespace: bool,
}

impl Status {
    fn parse(text: &str) -> Option<Self> {
        let numbers = |key: &str| -> Option<Vec<u32>> {
            let line = text.lines().find_map(|line| line.strip_prefix(key))?;
            line.split_ascii_whitespace().map(|number| number.parse().ok()).collect()
        };
        let [ruid, euid, suid, _] = numbers("Uid:")?[..] else { return None };
        let is_first_of_its_namespace = matches!(numbers("NSpid:").as_deref(), Some([_, .., 1]));
        Some(Self { ruid, euid, suid, is_first_of_its_namespace })
    }
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { pid, pidfd: pidfd_open(pid, PidfdFlags::empty())? })
    }

    /// Opens a pidfd of its own, since the sender could change the flags of `theirs`.
    pub fn from_pidfd(theirs: BorrowedFd<'_>) -> io::Result<Self> {
        let path = format!("/proc/self/fdinfo/{}", theirs.as_raw_fd());
        let pid_of_theirs = || -> Option<u32> {
            let info = super::read_text(&path).ok()?;
            info.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().parse().ok()
        };
        let not_a_process = || io::Error::other("it is not the pidfd of a live process");
        let process = Self::open(pid_of_theirs().ok_or_else(not_a_process)?)?;
        if pid_of_theirs() == Some(process.pid()) { Ok(process) } else { Err(not_a_process()) }
    }

    /// Every process that we can see.
    pub fn all() -> impl Iterator<Item = Self> {
        super::numbered_entries("/proc").flat_map(Self::open)
    }

    pub fn find(identity: ProcessIdentity) -> Option<Self> {
        Self::open(identity.pid).ok().filter(|process| process.identity().ok() == Some(identity))
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    pub fn proc_path(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.pid()).into()
    }

    /// Its root directory, in its own mount namespace.
    pub fn root(&self) -> io::Result<OwnedFd> {
        let root = open(self.proc_path("root"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        self.ensure_alive().map(|()| root)
    }

    pub fn identity(&self) -> io::Result<ProcessIdentity> {
        Ok(ProcessIdentity { pid: self.pid(), start_ticks: self.stat()?.starttime })
    }

    pub fn stat(&self) -> io::Result<Stat> {
        self.parse("stat")
    }

    pub fn status(&self) -> io::Result<Status> {
        Status::parse(&String::from_utf8_lossy(&self.read("status")?))
            .ok_or_else(|| io::Error::other("the kernel's account of the process cannot be read"))
    }

    pub fn parse<T: FromRead>(&self, entry: &str) -> io::Result<T> {
        parse(&self.read(entry)?)
    }

    pub fn read(&self, entry: &str) -> io::Result<Vec<u8>> {
        let bytes = super::read_up_to(self.proc_path(entry), LONGEST_ENTRY)?;
        self.ensure_alive().map(|()| bytes)
    }

    pub fn threads(&self) -> Vec<u32> {
        super::numbered_entries(self.proc_path("task")).collect()
    }

    pub fn children_of_thread(&self, thread: u32) -> Vec<u32> {
        super::numbers_in(&self.read(&format!("task/{thread}/children")).unwrap_or_default())
    }

    pub fn parent(&self) -> io::Result<Process> {
        Self::open(self.stat()?.ppid.unsigned_abs())
    }

    /// Those that it may run on.
    pub fn cores(&self) -> io::Result<Vec<u32>> {
        let allowed = rustix::thread::sched_getaffinity(Some(self.pid))?;
        let cores = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core));
        Ok(cores.map(|core| core as u32).collect())
    }

    pub fn shares_network_with(&self, other: &Process) -> bool {
        let network = |process: &Process| process.proc_path("ns/net").read_link().ok();
        network(self) == network(other)
    }

    pub fn children(&self) -> Vec<Process> {
        let pids = self.threads().into_iter().flat_map(|thread| self.children_of_thread(thread));
        let is_ours =
            |child: &Process| child.stat().is_ok_and(|it| it.ppid.unsigned_abs() == self.pid());
        pids.filter_map(|pid| Self::open(pid).ok()).filter(is_ours).collect()
    }

    /// Called after using the pid, this shows that it still meant this process.
    pub fn ensure_alive(&self) -> io::Result<()> {
        if self.is_alive() { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    }

    pub fn is_alive(&self) -> bool {
        !self.ends_within(Duration::ZERO)
    }

    pub fn ends_within(&self, patience: Duration) -> bool {
        let mut watched = [PollFd::new(&self.pidfd, PollFlags::IN)];
        let patience = Timespec::try_from(patience).ok();
        rustix::io::retry_on_intr(|| poll(&mut watched, patience.as_ref())) == Ok(1)
    }

    /// A process that is gone already is no error.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.pidfd, signal);
    }

    pub async fn exited(&self) -> io::Result<()> {
        let pidfd = super::register(self.pidfd.try_clone()?, Interest::READABLE)?;
        pidfd.readable().await.map(drop)
    }
}

/// Lists processes or threads again after each round, and gives the new ones, until there are none.
/// So one that starts while the others are dealt with is not missed.
pub fn in_rounds(most: usize, list: impl Fn() -> Vec<u32>) -> impl Iterator<Item = Vec<u32>> {
    let mut seen: BTreeSet<u32> = BTreeSet::new();
    let fresh = move |_| Vec::from_iter(list().into_iter().filter(|id| seen.insert(*id)));
    (0..most).map(fresh).take_while(|fresh| !fresh.is_empty())
}

/// How a process ended, for as long as its parent has not collected that.
pub fn exit_status(process: ProcessIdentity) -> Option<ExitStatus> {
    let stat = stat_of(process.pid)
        .filter(|stat| stat.starttime == process.start_ticks && stat.state == 'Z');
    stat?.exit_code.map(ExitStatus::from_raw)
}

/// What the process's end would free. Nothing once it has begun to exit.
pub fn private_memory(pid: u32) -> Option<u64> {
    let pages = StatM::from_file(format!("/proc/{pid}/statm")).ok().filter(|it| it.size > 0)?;
    Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
}

/// The letter that /proc gives for each of its threads.
pub fn thread_states(pid: u32) -> Vec<char> {
    let threads = super::numbered_entries(format!("/proc/{pid}/task"));
    threads.filter_map(|thread| Some(stat_of(format!("{pid}/task/{thread}"))?.state)).collect()
}

pub fn set_cores(thread: u32, cores: &[u32]) -> io::Result<()> {
    let mut set = CpuSet::new();
    let cores = cores.iter().map(|core| *core as usize).filter(|core| *core < CpuSet::MAX_CPU);
    cores.for_each(|core| set.set(core));
    let thread = Pid::from_raw(thread as i32).ok_or(io::ErrorKind::NotFound)?;
    Ok(rustix::thread::sched_setaffinity(Some(thread), &set)?)
}

pub fn stat_of(task: impl std::fmt::Display) -> Option<Stat> {
    parse(&super::read_bytes(format!("/proc/{task}/stat")).ok()?).ok()
}

/// A process chooses its own name, which need not be UTF-8.
fn parse<T: FromRead>(bytes: &[u8]) -> io::Result<T> {
    T::from_read(String::from_utf8_lossy(bytes).as_bytes()).map_err(io::Error::other)
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

/// The value of `name` in a process's `environ`, and the offset of that value.
pub fn variable<'a>(environment: &'a [u8], name: &str) -> Option<(usize, &'a [u8])> {
    let mut offset: usize = 0;
    environment.split(|byte| *byte == 0).find_map(|entry| {
        offset += entry.len() + 1;
        let value = entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
        Some((offset - 1 - value.len(), value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_is_not_the_same_process() {
        let identity = Process::open(std::process::id()).unwrap().identity().unwrap();
        assert!(Process::find(identity).is_some());
        assert!(
            Process::find(ProcessIdentity { start_ticks: identity.start_ticks + 1, ..identity })
                .is_none()
        );
    }

    #[test]
    fn only_a_pidfd_names_a_process() {
        let own = Process::open(std::process::id()).unwrap();
        assert_eq!(Process::from_pidfd(own.as_fd()).unwrap().pid(), own.pid());
        assert!(Process::from_pidfd(std::fs::File::open("/dev/null").unwrap().as_fd()).is_err());
    }

    #[test]
    fn fuzz_status() {
        governor::fuzz::text(&["Name:\tUid: 0 0 0 0\nUid:\t7\t8\t9\t7\nNSpid:\t40\t1\n"], |text| {
            let status = Status::parse(text);
            assert!(status.is_none() || text.lines().any(|line| line.starts_with("Uid:")));
            status.is_some()
        });
    }
}
