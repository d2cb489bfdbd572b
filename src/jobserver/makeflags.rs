//! Telling make, ninja and cargo where the jobserver is, without knowing which of them will ask.
//!
//! ninja takes only `--jobserver-auth=fifo:PATH`, which is fatal to a make before 4.4. So inherited
//! descriptors follow, and only such a make reads them:
//!
//! - They are under an abbreviation of the same option. make expands it and keeps the last value,
//!   while ninja does not recognise it.
//! - `--jobserver-style` stands before them. An older make passes over that, while 4.4 takes the
//!   descriptors for its value, and so hands the FIFO on to any ninja that it starts.
//!
//! There is no `-j`, which would mean no limit to a make that understands none of this.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;

const VARIABLE: &str = "MAKEFLAGS";
/// Takes precedence with cargo, whose build scripts hand it to a make of any age.
const CARGO_VARIABLE: &str = "CARGO_MAKEFLAGS";
/// Shell scripts take the lower ones for their own.
const LEAST_DESCRIPTOR: i32 = 20;

/// Returns the descriptors that `command` must inherit, which are to stay open until its `exec`.
pub fn export_jobserver(command: &mut Command, fifo: &Path) -> io::Result<Vec<OwnedFd>> {
    let inheritable = || -> io::Result<OwnedFd> {
        let file = File::options().read(true).write(true).open(fifo)?;
        let descriptor = rustix::io::fcntl_dupfd_cloexec(file, LEAST_DESCRIPTOR)?;
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::empty())?;
        Ok(descriptor)
    };
    let (read, write) = (inheritable()?, inheritable()?);
    let descriptors = format!("{},{}", read.as_raw_fd(), write.as_raw_fd());
    let path = fifo.display().to_string().replace('\\', "\\\\").replace(' ', "\\ ");
    let options = format!(
        "--jobserver-auth=fifo:{path} --jobserver-style --jobserver-aut={descriptors} --jobserver-style=fifo"
    );
    command.env(CARGO_VARIABLE, format!("--jobserver-auth={descriptors}"));
    command.env(VARIABLE, merge(&std::env::var(VARIABLE).unwrap_or_default(), &options));
    Ok(vec![read, write])
}

/// Whether our own environment tells make to run one job at a time.
pub fn is_serial_by_request() -> bool {
    // make reads them in this order.
    let both = ["GNUMAKEFLAGS", VARIABLE].map(|name| std::env::var(name).unwrap_or_default());
    both.iter().filter_map(|flags| stated_jobs(flags)).next_back() == Some(1)
}

/// The last count in such forms as `-j1`, `-kj 1` and `--jobs=1`.
fn stated_jobs(flags: &str) -> Option<u64> {
    let words: Vec<&str> = flags.split_whitespace().take_while(|word| *word != "--").collect();
    let count_at = |index: usize| {
        let word = words.get(index)?;
        let attached = match word.strip_prefix("--") {
            Some(long) => long.strip_prefix("jobs=").or((long == "jobs").then_some(""))?,
            // These options take no value, so another may follow in the same word.
            None => {
                word.trim_start_matches(|c| "-bBdeikLmnpqrRsStvw".contains(c)).strip_prefix('j')?
            }
        };
        if attached.is_empty() { words.get(index + 1)? } else { attached }.parse().ok()
    };
    (0..words.len()).rev().find_map(count_at)
}

/// Keeps the user's other flags and variables.
fn merge(existing: &str, options: &str) -> String {
    let padded = format!(" {existing} ");
    let parts = padded.split_once(" -- ");
    let flags = parts.map_or(existing, |(flags, _)| flags);
    let mut after_bare_jobs = false;
    let is_kept = |word: &&str| {
        let is_count = std::mem::replace(&mut after_bare_jobs, ["-j", "--jobs"].contains(word))
            && word.parse::<u64>().is_ok();
        !(is_count || word.starts_with("-j") || word.starts_with("--jobs"))
    };
    let kept = flags.split(' ').filter(|word| !word.is_empty()).filter(is_kept);
    let variables = parts.into_iter().flat_map(|(_, variables)| ["--", variables.trim()]);
    governor::text::join(kept.chain([options]).chain(variables), " ")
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
    fn one_job_is_recognised_in_each_spelling() {
        for flags in ["-j1", "j1", "-j 1", "-ksj1", "--jobs=1", "--jobs 1", "-j8 -j1 -- A=b -j2"] {
            assert_eq!(stated_jobs(flags), Some(1), "{flags}");
        }
        for flags in ["", "-j", "-Iobj1", "--jobserver-auth=1", "-- A=b -j1"] {
            assert_eq!(stated_jobs(flags), None, "{flags}");
        }
    }

    #[test]
    fn fuzz_flags() {
        governor::fuzz::text(&["ks -j 8 --jobserver-auth=3,4 -l 5 -- CC=a\\ -j2"], |flags| {
            let merged = merge(flags, "--jobs=NEW");
            let options = merged.split(' ').take_while(|word| *word != "--");
            let ours: Vec<&str> =
                options.filter(|it| it.starts_with("-j") || it.starts_with("--jobs")).collect();
            assert_eq!(ours, ["--jobs=NEW"]);
            stated_jobs(flags).is_some()
        });
    }
}
