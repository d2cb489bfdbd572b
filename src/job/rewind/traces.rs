//! Whether a job has done anything so far that beginning again would not undo.
//!
//! The kernel counts every byte that a process writes. If all of those are in its output file, which
//! the next try empties, then it has printed nothing, fed no pipe and appended to no other file.

use std::collections::BTreeSet;
use std::io;
use std::iter::successors;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use governor::tool::{BUILD_SYSTEMS, Call};
use procfs::process::Io;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, openat2};

use super::require;
use crate::host::{self, Process};
use crate::job::examine::{MOST_ANCESTORS, tool_of};

/// A rewind leaks the job's descriptors, and the next try must have room for as many again.
const MOST_DESCRIPTORS: usize = 256;

/// How things stood when a job last began. At first it has written nothing.
#[derive(Clone, Debug, Default)]
pub struct Start {
    written: u64,
    leaked: BTreeSet<u32>,
}

/// What kind of file it is, and which.
type Identity = (FileType, (u32, u32, u64));

impl Start {
    /// Returns how things will stand after the rewind.
    pub(super) fn check(&self, job: &Process, arguments: &[String]) -> io::Result<Self> {
        require(job.children_of_thread(job.pid()).is_empty(), "it has a child")?;
        let descriptors: BTreeSet<u32> = host::numbered_entries(job.proc_path("fd")).collect();
        require(descriptors.len() <= MOST_DESCRIPTORS, "it has too many files")?;
        let root = job.root()?;
        let directory = job.proc_path("cwd").read_link()?;
        let directory =
            directory.strip_prefix(job.proc_path("root").read_link()?).map_err(io::Error::other)?;
        let named = |path: &str, flags: OFlags| find(&root, &directory.join(path), flags);
        // A link that we cannot follow may lead through /proc to a descriptor.
        let is_stream = |path: &str| match named(path, OFlags::empty()) {
            Some((kind, _)) => !(kind.is_file() || kind.is_dir()),
            None => named(path, OFlags::NOFOLLOW).is_some(),
        };
        let values = arguments.iter().filter_map(|word| Some(word.split_once('=')?.1));
        let mut paths = arguments.iter().map(String::as_str).chain(values);
        require(!paths.any(is_stream), "it names a pipe or a device")?;
        require(!has_pipe_to_read(job), "it may have read a pipe")?;
        require(has_untouched_input(job), "it may have read its standard input")?;

        let output = Call::output_path(arguments).and_then(|path| named(path, OFlags::empty()));
        let is_output = |number: &u32| {
            output.is_some() && identify(CWD, &job.proc_path(&format!("fd/{number}"))) == output
        };
        let own = descriptors.difference(&self.leaked).copied().filter(|number| *number > 2);
        let in_output: u64 = own.filter(is_output).filter_map(|number| position(job, number)).sum();
        let written = job.parse::<Io>("io")?.wchar;
        require(
            written.checked_sub(self.written) == Some(in_output),
            "it has written to more than its output",
        )?;
        Ok(Self { written, leaked: descriptors })
    }
}

/// Whether its standard input is still open and unread. A compiler that is given no file reads
/// that, and then closes it.
fn has_untouched_input(job: &Process) -> bool {
    let input = |process: &Process| identify(CWD, &process.proc_path("fd/0"));
    let is_inherited = job.parent().is_ok_and(|parent| input(&parent) == input(job));
    is_inherited && input(job).is_some_and(|it| !it.0.is_socket()) && position(job, 0) == Some(0)
}

/// Whether it could have read from a pipe, as a source file that includes `/dev/stdin` would make
/// it. Pipes that a build system has opened are harmless: they hold its job slots, or nothing.
fn has_pipe_to_read(job: &Process) -> bool {
    let pipes_of = |process: &Process, first: u32| -> Vec<Identity> {
        let numbers = host::numbered_entries(process.proc_path("fd")).filter(|it| *it >= first);
        let links = numbers.map(|number| process.proc_path(&format!("fd/{number}")));
        // A link's mode says how its descriptor was opened.
        let readable =
            links.filter(|it| it.symlink_metadata().is_ok_and(|it| it.mode() & 0o400 > 0));
        readable.filter_map(|link| identify(CWD, &link)).filter(|it| it.0.is_fifo()).collect()
    };
    let mut pipes = pipes_of(job, 0);
    for ancestor in successors(job.parent().ok(), |it| it.parent().ok()).take(MOST_ANCESTORS) {
        if tool_of(ancestor.pid()).is_some_and(|name| BUILD_SYSTEMS.contains(&name.as_str())) {
            let harmless = pipes_of(&ancestor, 3);
            pipes.retain(|pipe| !harmless.contains(pipe));
        }
    }
    !pipes.is_empty()
}

/// As the job would find it, and never outside its root.
fn find(root: &OwnedFd, path: &Path, flags: OFlags) -> Option<Identity> {
    let (flags, within) = (flags | OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT);
    identify(&openat2(root, path, flags, Mode::empty(), within).ok()?, Path::new(""))
}

fn identify(directory: impl std::os::fd::AsFd, path: &Path) -> Option<Identity> {
    let file = host::cached_stat(directory, path).ok()?;
    let kind = FileType::from_raw_mode(file.stx_mode.into());
    Some((kind, (file.stx_dev_major, file.stx_dev_minor, file.stx_ino)))
}

fn position(job: &Process, descriptor: u32) -> Option<u64> {
    let text = host::read_text(job.proc_path(&format!("fdinfo/{descriptor}"))).ok()?;
    text.lines().next()?.strip_prefix("pos:")?.trim().parse().ok()
}
