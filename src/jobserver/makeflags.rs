//! Telling make, ninja and cargo where the jobserver is.
//!
//! ninja takes only `--jobserver-auth=fifo:PATH`, which is fatal to a make before 4.4. For such a
//! make, inherited descriptors follow under an abbreviation of the same option: make expands it
//! and keeps the last value, while ninja does not recognise it.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;

const VARIABLE: &str = "MAKEFLAGS";
/// Takes precedence with cargo, so one from some outer build must not stay.
const CARGO_VARIABLE: &str = "CARGO_MAKEFLAGS";
/// Shell scripts take the lower ones for their own.
const LEAST_DESCRIPTOR: i32 = 20;

/// Returns the descriptors that `command` must inherit, which are to stay open until its `exec`.
pub fn export_jobserver(command: &mut Command, fifo: &Path) -> io::Result<Vec<OwnedFd>> {
    let mut options = format!(
        "-j --jobserver-auth=fifo:{}",
        fifo.display().to_string().replace('\\', "\\\\").replace(' ', "\\ ")
    );
    let mut inherited: Vec<OwnedFd> = Vec::new();
    command.env_remove(CARGO_VARIABLE);
    if make_for(command).is_some_and(|make| is_before_4_4(&make)) {
        let inheritable = || -> io::Result<OwnedFd> {
            let descriptor = rustix::io::fcntl_dupfd_cloexec(
                File::options().read(true).write(true).open(fifo)?,
                LEAST_DESCRIPTOR,
            )?;
            rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::empty())?;
            Ok(descriptor)
        };
        let (read, write) = (inheritable()?, inheritable()?);
        let descriptors = format!("{},{}", read.as_raw_fd(), write.as_raw_fd());
        options += &format!(" --jobserver-aut={descriptors}");
        // Build scripts hand cargo's form of the jobserver to make.
        command.env(CARGO_VARIABLE, format!("-j --jobserver-auth={descriptors}"));
        inherited.extend([read, write]);
    }
    command.env(VARIABLE, merge(&std::env::var(VARIABLE).unwrap_or_default(), &options));
    Ok(inherited)
}

/// The command itself if it is a make, and otherwise the one that it would find.
fn make_for(command: &Command) -> Option<PathBuf> {
    let program = Path::new(command.get_program());
    let is_make = program.file_name().is_some_and(|name| name == "make" || name == "gmake");
    let name = if is_make { program } else { Path::new("make") };
    if name.components().count() > 1 {
        return Some(name.to_owned());
    }
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
}

/// By what is in the program, since running it would cost more than all the rest of `run`. A
/// wrapper script counts as old, which works with every version.
fn is_before_4_4(make: &Path) -> bool {
    fs::read(make).is_ok_and(|program| memchr::memmem::find(&program, b"jobserver-style").is_none())
}

/// Keeps the user's other flags and variables.
fn merge(existing: &str, options: &str) -> String {
    let padded = format!(" {existing} ");
    let (flags, variables) = padded
        .split_once(" -- ")
        .map_or((existing, None), |(flags, variables)| (flags, Some(variables.trim())));
    let mut after_bare_jobs = false;
    let is_kept = |word: &&str| {
        let is_count = std::mem::replace(&mut after_bare_jobs, ["-j", "--jobs"].contains(word))
            && word.parse::<u64>().is_ok();
        !(is_count || word.starts_with("-j") || word.starts_with("--jobs"))
    };
    let kept = flags.split(' ').filter(|word| !word.is_empty()).filter(is_kept);
    kept.chain([options])
        .chain(variables.into_iter().flat_map(|variables| ["--", variables]))
        .collect::<Vec<&str>>()
        .join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_job_options_are_replaced() {
        assert_eq!(merge("", "NEW"), "NEW");
        assert_eq!(
            merge("ks -j8 --jobserver-auth=3,4 -l 5 -- CC=a\\ -j2", "NEW"),
            "ks -l 5 NEW -- CC=a\\ -j2"
        );
        assert_eq!(merge("-j 8 --no-print-directory", "NEW"), "--no-print-directory NEW");
        assert_eq!(merge("-- V=1", "NEW"), "NEW -- V=1");
    }

    #[test]
    fn fuzz_flags() {
        crate::fuzz::text(&["ks -j 8 --jobserver-auth=3,4 -l 5 -- CC=a\\ -j2"], |flags| {
            let merged = merge(flags, "--jobs=NEW");
            let options = merged.split(' ').take_while(|word| *word != "--");
            let ours: Vec<&str> =
                options.filter(|it| it.starts_with("-j") || it.starts_with("--jobs")).collect();
            assert_eq!(ours, ["--jobs=NEW"]);
            true
        });
    }
}
