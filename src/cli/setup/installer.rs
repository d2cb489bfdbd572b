//! The changes that `setup` can make. Each is announced, is skipped if it is made already, and
//! can be undone.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Group, User};

use super::journal::{Appendix, Journal};
use crate::host::{self, AtPath};

pub struct Installer {
    pub dry_run: bool,
    journal: Journal,
}

/// Empty if systemd does not know.
pub fn unit_property(unit: &str, property: &str) -> String {
    let output =
        Command::new("systemctl").args(["show", "--value", "--property", property, unit]).output();
    output
        .map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned())
        .unwrap_or_default()
}

fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        contents => contents.map(Some).at(path),
    }
}

impl Installer {
    pub fn open(dry_run: bool) -> Result<Self> {
        Ok(Self { dry_run, journal: Journal::load()? })
    }

    pub fn has_done_nothing(&self) -> bool {
        self.journal.is_empty()
    }

    pub fn has_written(&self, path: &Path) -> bool {
        self.journal.files.contains_key(path)
    }

    /// True if the file was not so already.
    pub fn write(&mut self, path: &Path, contents: &[u8], mode: u32) -> Result<bool> {
        let before = read_if_there(path)?;
        if before.as_deref() == Some(contents) {
            return Ok(false);
        }
        if self.announce(format_args!("write {}", path.display())) {
            self.make_parents(path)?;
            if !self.journal.files.contains_key(path) {
                let backup = before.map(|_| self.journal.next_backup());
                backup.as_ref().map(|backup| fs::copy(path, backup).at(backup)).transpose()?;
                self.journal.note(|journal| drop(journal.files.insert(path.to_owned(), backup)))?;
            }
            host::replace_file(path, contents, mode).at(path)?;
        }
        Ok(true)
    }

    /// Makes `lines` the end of a file of the user's. True if they were not.
    pub fn append(&mut self, path: &Path, lines: &str) -> Result<bool> {
        let before = read_if_there(path)?;
        if before.as_ref().is_some_and(|before| before.ends_with(lines.as_bytes())) {
            return Ok(false);
        }
        if self.announce(format_args!(
            "add `{}` to the end of {}",
            lines.lines().last().unwrap_or_default(),
            path.display()
        )) {
            let earlier = self.journal.appended.get(path);
            let created_file = earlier.map_or(before.is_none(), |earlier| earlier.created_file);
            let mut contents =
                without(before.unwrap_or_default(), earlier.map_or(lines, |earlier| &earlier.text));
            let text = if contents.last().is_none_or(|last| *last == b'\n') {
                lines.to_owned()
            } else {
                format!("\n{lines}")
            };
            contents.extend(text.as_bytes());
            self.make_parents(path)?;
            self.journal.note(|journal| {
                drop(journal.appended.insert(path.to_owned(), Appendix { text, created_file }))
            })?;
            rewrite(path, &contents)?;
        }
        Ok(true)
    }

    /// Keeps whatever the user has changed since. True if we had added anything.
    pub fn unappend(&mut self, path: &Path) -> Result<bool> {
        let Some(appendix) = self.journal.appended.get(path).cloned() else { return Ok(false) };
        self.announce(format_args!("restore {}", path.display()));
        match read_if_there(path)?.map(|contents| without(contents, &appendix.text)) {
            Some(rest) if rest.is_empty() && appendix.created_file => {
                fs::remove_file(path).at(path)?
            }
            Some(rest) => rewrite(path, &rest)?,
            None => {}
        }
        self.journal.note(|journal| drop(journal.appended.remove(path)))?;
        Ok(true)
    }

    /// True if we had written the file.
    pub fn restore(&mut self, path: &Path) -> Result<bool> {
        let Some(backup) = self.journal.files.get(path).cloned() else { return Ok(false) };
        self.announce(format_args!(
            "{} {}",
            if backup.is_some() { "restore" } else { "remove" },
            path.display()
        ));
        match backup {
            Some(backup) => host::replace_file(
                path,
                &fs::read(&backup).at(&backup)?,
                backup.metadata()?.permissions().mode() & 0o7777,
            )
            .at(path)?,
            None if path.exists() => fs::remove_file(path).at(path)?,
            None => {}
        }
        self.journal.note(|journal| drop(journal.files.remove(path)))?;
        Ok(true)
    }

    pub fn restore_everything(&mut self) -> Result<()> {
        for path in self.journal.files.keys().cloned().collect::<Vec<PathBuf>>() {
            self.restore(&path)?;
        }
        // One that has gained other files stays.
        self.journal.directories.iter().rev().for_each(|directory| drop(fs::remove_dir(directory)));
        for user in
            self.journal.users.iter().filter(|user| matches!(User::from_name(user), Ok(Some(_))))
        {
            self.run("userdel", &[user])?;
        }
        for group in self
            .journal
            .groups
            .iter()
            .filter(|group| matches!(Group::from_name(group), Ok(Some(_))))
        {
            self.run("groupdel", &[group])?;
        }
        std::mem::take(&mut self.journal).discard()
    }

    pub fn add_group(&mut self, name: &str) -> Result<()> {
        if Group::from_name(name)?.is_some() {
            return Ok(());
        }
        if !self.dry_run {
            self.journal.note(|journal| journal.groups.push(name.to_owned()))?;
        }
        self.run("groupadd", &["--system", "--", name])
    }

    /// Accounts with no login, until the group has `total`.
    pub fn add_build_users(&mut self, group: &Group, prefix: &str, total: usize) -> Result<()> {
        let unused = (1..)
            .map(|number: usize| format!("{prefix}-extra{number}"))
            .filter(|name| !matches!(User::from_name(name), Ok(Some(_))));
        let names: &[String] =
            &unused.take(total.saturating_sub(group.mem.len())).collect::<Vec<String>>();
        if names.is_empty()
            || !self.announce(format_args!(
                "add {} build users to the group {}",
                names.len(),
                group.name
            ))
        {
            return Ok(());
        }
        self.journal.note(|journal| journal.users.extend_from_slice(names))?;
        let mut command = Command::new("systemd-sysusers");
        command.arg("--inline");
        for name in names {
            command.args([
                format!("u {name} -:{} \"Build user\" /var/empty", group.name),
                format!("m {name} {}", group.name),
            ]);
        }
        succeed(&mut command)
    }

    pub fn restart_if_active(&self, unit: &str) -> Result<()> {
        if unit_property(unit, "ActiveState") == "active" {
            self.systemctl(&["restart", unit])
        } else {
            Ok(())
        }
    }

    pub fn systemctl(&self, arguments: &[&str]) -> Result<()> {
        self.run("systemctl", arguments)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<()> {
        if self.announce(format_args!("run {program} {}", arguments.join(" "))) {
            succeed(Command::new(program).args(arguments))?;
        }
        Ok(())
    }

    /// True if it is really to be done.
    fn announce(&self, action: std::fmt::Arguments<'_>) -> bool {
        print_line!("{}{action}", if self.dry_run { "would " } else { "" });
        !self.dry_run
    }

    fn make_parents(&mut self, path: &Path) -> Result<()> {
        let missing: Vec<&Path> =
            path.ancestors().skip(1).take_while(|directory| !directory.exists()).collect();
        self.journal.note(|journal| {
            journal
                .directories
                .extend(missing.iter().rev().map(|directory| directory.to_path_buf()))
        })?;
        Ok(missing
            .iter()
            .rev()
            .try_for_each(|directory| host::make_directory(directory, 0o755).at(directory))?)
    }
}

fn succeed(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

/// Keeps the file's mode and owner, and a link that leads to it.
fn rewrite(path: &Path, contents: &[u8]) -> Result<()> {
    let real = path.canonicalize().unwrap_or(path.to_owned());
    let before = real.metadata().ok();
    host::replace_file(&real, contents, before.as_ref().map_or(0o644, |file| file.mode() & 0o7777))
        .at(&real)?;
    Ok(std::os::unix::fs::chown(
        &real,
        before.as_ref().map(|file| file.uid()),
        before.as_ref().map(|file| file.gid()),
    )?)
}

/// A line break that we added stays if the user's own lines now follow it.
fn without(mut contents: Vec<u8>, text: &str) -> Vec<u8> {
    let text =
        if contents.ends_with(text.as_bytes()) { text } else { text.trim_start_matches('\n') };
    if let Some(start) =
        contents.windows(text.len().max(1)).rposition(|window| window == text.as_bytes())
    {
        contents.drain(start..start + text.len());
    }
    contents
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taking_our_lines_out_leaves_the_users() {
        assert_eq!(without(b"a = 1\nours\n".to_vec(), "\nours\n"), b"a = 1");
        assert_eq!(without(b"a = 1\nours\nb = 2\n".to_vec(), "\nours\n"), b"a = 1\nb = 2\n");
        assert_eq!(without(b"a = 1\n".to_vec(), "ours\n"), b"a = 1\n");
    }
}
