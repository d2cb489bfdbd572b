//! What a builder's process starts with, and keeps through an `exec`.
//!
//! Some of that can be put back. The rest are its *traits*, and a change to one rules a restart out.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use rustix::process::{Pid, setpriority_process};

use crate::host::{self, Process};

/// Lines of /proc/PID/status. Namespaces and the root are not among the traits: without a
/// capability it cannot change those, unless it first enters a new user namespace, which is a
/// trait.
const TRAITS: [&str; 12] = [
    "Uid",
    "Gid",
    "Groups",
    "NSpgid",
    "NSsid",
    "CapInh",
    "CapPrm",
    "CapBnd",
    "NoNewPrivs",
    "Seccomp_filters",
    "THP_enabled",
    "Speculation_Store_Bypass",
];
const FILE_FLAGS: u32 = (libc::O_ACCMODE | libc::O_APPEND | libc::O_NONBLOCK) as u32;
const KINDS_OF_LIMIT: u32 = 16;
const LONGEST_PATH: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Start {
    /// The path that was executed, and then the words, each with its null byte.
    pub program: Vec<u8>,
    pub arguments: Vec<u8>,
    pub environment: Vec<u8>,
    pub directory: PathBuf,
    pub user: User,
    pub traits: BTreeMap<String, String>,
    /// Of descriptor 0, and of 1 and 2. It has no others.
    pub input_flags: u32,
    pub log_flags: u32,
    pub umask: u64,
    pub personality: u64,
    pub blocked_signals: u64,
    pub ignored_signals: u64,
    pub nice: i32,
    /// Soft and hard.
    pub limits: Vec<(u64, u64)>,
}

/// As the host numbers them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// A file of /proc that has a name and a value on each line.
struct Fields(String);

impl Fields {
    fn read(process: &Process, entry: &str) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&process.read(entry)?).into_owned()))
    }

    fn text(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    fn number(&self, name: &str, radix: u32) -> Result<u64> {
        let first = self.text(name).split('\t').next().unwrap_or_default();
        u64::from_str_radix(first, radix).with_context(|| format!("the kernel gives no {name}"))
    }
}

impl Start {
    /// For a process that is stopped before its first instruction.
    pub(super) fn read(process: &Process) -> Result<Self> {
        let (status, stat) = (Fields::read(process, "status")?, process.stat()?);
        ensure!(status.number("CapPrm", 16)? == 0, "its builder has privileges");
        let (own, daemon) = (process.proc_path("ns/ipc"), process.parent()?.proc_path("ns/ipc"));
        ensure!(own.read_link()? != daemon.read_link()?, "it shares its daemon's IPC objects");
        ensure!(has_usual_descriptors(process)?, "its builder starts with other open files");
        let flags = |entry: &str| {
            Fields::read(process, entry)?.number("flags", 8).map(|all| all as u32 & FILE_FLAGS)
        };
        let personality = host::read_text(process.proc_path("personality"))?;
        Ok(Self {
            program: program(process, stat.env_end.context("the kernel hides its environment")?)?,
            arguments: process.read("cmdline")?,
            environment: process.read("environ")?,
            directory: process.proc_path("cwd").read_link()?,
            user: User {
                uid: status.number("Uid", 10)? as u32,
                gid: status.number("Gid", 10)? as u32,
                groups: host::numbers_in(status.text("Groups").as_bytes()),
            },
            traits: traits(process, &status, &stat)?,
            input_flags: flags("fdinfo/0")?,
            log_flags: flags("fdinfo/2")?,
            umask: status.number("Umask", 8)?,
            personality: u64::from_str_radix(personality.trim(), 16)?,
            blocked_signals: status.number("SigBlk", 16)?,
            ignored_signals: status.number("SigIgn", 16)?,
            nice: stat.nice as i32,
            limits: Result::from_iter((0..KINDS_OF_LIMIT).map(|kind| limit(process, kind, None)))?,
        })
    }

    pub(super) fn ignored_signals(process: &Process) -> Result<u64> {
        Fields::read(process, "status")?.number("SigIgn", 16)
    }

    pub(super) fn check(&self, process: &Process) -> Result<()> {
        let stat = process.stat()?;
        ensure!(stat.state != 'Z', "the main thread of its first process has ended");
        let now = traits(process, &Fields::read(process, "status")?, &stat)?;
        let changed = self.traits.iter().filter(|(name, value)| now.get(*name) != Some(value));
        let changed = governor::text::join(changed.map(|(name, _)| name), ", ");
        ensure!(changed.is_empty(), "its first process has changed its {changed}");
        Ok(())
    }

    pub(super) fn restore_limits(&self, process: &Process) -> Result<()> {
        for (kind, wanted) in (0..).zip(&self.limits) {
            if limit(process, kind, None)? != *wanted {
                limit(process, kind, Some(*wanted))?;
            }
        }
        Ok(setpriority_process(Pid::from_raw(process.pid() as i32), self.nice)?)
    }

    /// The kernel puts a script's interpreter before its arguments. `process` has just executed
    /// `arguments` as they are, which shows how many words that adds.
    pub(super) fn arguments_without_interpreter(&self, process: &Process) -> Result<&[u8]> {
        let ends = |words: &[u8]| Vec::from_iter(memchr::memchr_iter(0, words));
        let own: Vec<usize> = ends(&self.arguments);
        let added = ends(&process.read("cmdline")?).len().saturating_sub(own.len());
        let start = own.iter().take(added).next_back().map_or(0, |end| end + 1);
        Ok(&self.arguments[start..])
    }
}

fn traits(
    process: &Process,
    status: &Fields,
    stat: &procfs::process::Stat,
) -> io::Result<BTreeMap<String, String>> {
    let others = [
        ("user namespace", process.proc_path("ns/user").read_link()?.display().to_string()),
        ("terminal", stat.tty_nr.to_string()),
        ("scheduling policy", stat.policy.unwrap_or_default().to_string()),
    ];
    let lines = TRAITS.map(|name| (name, status.text(name).to_owned()));
    Ok(lines.into_iter().chain(others).map(|(name, value)| (name.to_owned(), value)).collect())
}

fn has_usual_descriptors(process: &Process) -> io::Result<bool> {
    let file = |number: u32| process.proc_path(&format!("fd/{number}")).metadata();
    let (input, output, errors) = (file(0)?, file(1)?, file(2)?);
    Ok(host::numbered_entries(process.proc_path("fd")).count() == 3
        && input.rdev() == Path::new("/dev/null").metadata()?.rdev()
        && (output.dev(), output.ino()) == (errors.dev(), errors.ino()))
}

/// The path that was executed. The kernel puts it right behind the environment, at `address`.
fn program(process: &Process, address: u64) -> Result<Vec<u8>> {
    let mut path: Vec<u8> = vec![0; LONGEST_PATH];
    File::open(process.proc_path("mem"))?.read_at(&mut path, address)?;
    path.truncate(memchr::memchr(0, &path).map_or(0, |end| end + 1));
    ensure!(path.starts_with(b"/"), "its builder is not named by a full path");
    Ok(path)
}

/// Sets a resource limit if there is a `new` one, and returns the old one.
#[allow(unsafe_code)]
fn limit(process: &Process, kind: u32, new: Option<(u64, u64)>) -> Result<(u64, u64)> {
    let (new, mut old) = (new.map(<[u64; 2]>::from), [0u64; 2]);
    let new = new.as_ref().map_or(std::ptr::null(), |pair| pair.as_ptr());
    // SAFETY: each pointer is null or leads to two 64-bit numbers, which is what this call takes.
    let result =
        unsafe { libc::syscall(libc::SYS_prlimit64, process.pid(), kind, new, old.as_mut_ptr()) };
    Errno::result(result).context("its limits are out of reach")?;
    Ok(old.into())
}
