//! The changes that `setup` can make. Each is announced, is skipped if it is made already, and
//! can be undone. None loses what a person wrote.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use nix::unistd::{Group, User};

use super::journal::{Appendix, Journal};
use super::store::{self, real_path, store_of};
use crate::daemon::{output_of, unit_property};
use crate::host::{AtPath, durable};

pub struct Installer {
    pub dry_run: bool,
    is_silent: bool,
    journal: Journal,
}

/// The user that the unit runs as, unless that is root.
pub fn user_of(unit: &str) -> Option<String> {
    Some(unit_property(unit, "User")).filter(|user| !["", "root", "0"].contains(&user.as_str()))
}

pub fn is_active(unit: &str) -> bool {
    unit_property(unit, "ActiveState") == "active"
}

pub fn is_loaded(unit: &str) -> bool {
    unit_property(unit, "LoadState") == "loaded"
}

fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        contents => contents.map(Some).at(path),
    }
}

impl Installer {
    pub fn open(journal: &Path, dry_run: bool) -> Result<Self> {
        store::ensure_outside(journal, "make it a plain directory")?;
        Ok(Self { dry_run, is_silent: false, journal: Journal::load(journal)? })
    }

    /// A dry run that says nothing, to find what would stop the real one halfway.
    pub fn rehearsal(journal: &Path) -> Result<Self> {
        Ok(Self { is_silent: true, ..Self::open(journal, true)? })
    }

    pub fn has_done_nothing(&self) -> bool {
        self.journal.is_empty()
    }

    pub fn has_written(&self, path: &Path) -> bool {
        self.journal.files.contains_key(path)
    }

    pub fn appended_files(&self) -> Vec<PathBuf> {
        self.journal.appended.keys().cloned().collect()
    }

    /// Returns whether the file has changed. A file that a person has edited is kept. That is an
    /// error if we have new settings for it which it lacks.
    pub fn write(&mut self, path: &Path, contents: &[u8], mode: u32) -> Result<bool> {
        let Some(edited) = self.edited(path)?.filter(|edited| edited != contents) else {
            return self.overwrite(path, contents, mode);
        };
        if !self.journal.last_wrote(path, contents) && !has_lines_of(&edited, contents) {
            store::ensure_outside(path, &remedy_for(contents))?;
            bail!(
                "{} is a link or was edited, and needs new contents, so nothing was changed; move it away, run setup again, and put your settings in a file of their own, as `systemctl edit` does",
                path.display()
            );
        }
        self.say(format_args!("keep {}, which was edited", path.display()));
        Ok(false)
    }

    /// As `write`, for settings that the agent works without. A person's file always stays.
    pub fn write_defaults(&mut self, path: &Path, contents: &[u8]) -> Result<bool> {
        match read_if_there(path)? {
            Some(own) if own != contents && !self.is_ours(path, &own) => {
                self.say(format_args!("keep {}, which was edited", path.display()));
                Ok(false)
            }
            _ => self.overwrite(path, contents, 0o644),
        }
    }

    /// As `write`, but another program at that path is moved aside.
    pub fn write_program(&mut self, path: &Path, contents: &[u8]) -> Result<bool> {
        if self.edited(path)?.is_some_and(|other| other != contents) {
            store::ensure_outside(path, &remedy_for(contents))?;
            self.move_aside(path)?;
        }
        self.overwrite(path, contents, 0o755)
    }

    /// What a person has put there since we wrote it. A link is always a person's.
    fn edited(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let contents = read_if_there(path)?;
        if path.is_symlink() {
            return Ok(Some(contents.unwrap_or_default()));
        }
        Ok(contents.filter(|it| self.has_written(path) && !self.is_ours(path, it)))
    }

    fn is_ours(&self, path: &Path, contents: &[u8]) -> bool {
        !path.is_symlink() && self.journal.knows(path, contents)
    }

    /// If the file was there before our first write, a copy is kept for `restore`.
    fn overwrite(&mut self, path: &Path, contents: &[u8], mode: u32) -> Result<bool> {
        let before = read_if_there(path)?;
        if before.as_deref() == Some(contents) {
            return Ok(false);
        }
        store::ensure_outside(path, &remedy_for(contents))?;
        if !self.announce(format_args!("write {}", path.display())) {
            return Ok(true);
        }
        if path.is_symlink() {
            self.move_aside(path)?;
        }
        self.make_parents(path)?;
        let mut backup: Option<PathBuf> = None;
        if before.is_some() && !self.has_written(path) {
            let copy = backup.insert(self.journal.next_backup()?);
            self.say(format_args!("keep what it had in {}", copy.display()));
            copy_file(path, copy)?;
        }
        self.journal.files.entry(path.to_owned()).or_insert(backup);
        self.journal.will_write(path, before.as_deref(), contents);
        self.journal.save()?;
        durable::replace_file(path, contents, mode, None).at(path)?;
        Ok(true)
    }

    /// Renames it to a name that neither systemd nor the bus reads.
    fn move_aside(&self, path: &Path) -> Result<()> {
        let name = |number: u32| PathBuf::from(format!("{}.saved-{number}", path.display()));
        let free = (1..).map(name).find(|name| name.symlink_metadata().is_err());
        let aside = free.context("no name is free")?;
        if self.announce(format_args!("move {} to {}", path.display(), aside.display())) {
            durable::rename(path, &aside).at(path)?;
        }
        Ok(())
    }

    /// Makes `lines` the end of a file of the user's. True if they were not.
    pub fn append(&mut self, path: &Path, lines: &str) -> Result<bool> {
        let before = read_if_there(path)?;
        if before.as_ref().is_some_and(|before| before.ends_with(lines.as_bytes())) {
            return Ok(false);
        }
        let remedy = format!("add these lines to its end, and run setup again:\n{lines}");
        store::ensure_outside(path, remedy.trim_end())?;
        let last = lines.lines().last().unwrap_or_default();
        if !self.announce(format_args!("add `{last}` to the end of {}", path.display())) {
            return Ok(true);
        }
        let earlier = self.journal.appended.get(path);
        let created_file = earlier.map_or(before.is_none(), |earlier| earlier.created_file);
        let theirs = without(before.unwrap_or_default(), earlier.map_or(lines, |it| &it.text));
        let line_break = if theirs.last().is_none_or(|last| *last == b'\n') { "" } else { "\n" };
        let text = format!("{line_break}{lines}");
        let contents = [&theirs, text.as_bytes()].concat();
        self.make_parents(path)?;
        self.journal.appended.insert(path.to_owned(), Appendix { text, created_file });
        self.journal.save()?;
        rewrite(path, &contents).map(|()| true)
    }

    /// Keeps whatever the user has changed since. True if we had added anything.
    pub fn unappend(&mut self, path: &Path) -> Result<bool> {
        let Some(appendix) = self.journal.appended.remove(path) else { return Ok(false) };
        if !self.leave_in_store(path) {
            self.announce(format_args!("restore {}", path.display()));
            match read_if_there(path)?.map(|contents| without(contents, &appendix.text)) {
                Some(rest) if rest.is_empty() && appendix.created_file => {
                    durable::remove_file(&real_path(path)).at(path)?
                }
                Some(rest) => rewrite(path, &rest)?,
                None => {}
            }
        }
        self.journal.save().map(|()| true)
    }

    /// True if we had written the file.
    pub fn restore(&mut self, path: &Path) -> Result<bool> {
        let Some(backup) = self.journal.files.get(path).cloned() else { return Ok(false) };
        if self.leave_in_store(path) {
            backup.inspect(|it| self.say(format_args!("keep its original in {}", it.display())));
            return self.journal.forget(path).map(|()| true);
        }
        if self.edited(path)?.is_some() {
            self.move_aside(path)?;
        }
        if let Some(backup) = &backup {
            self.announce(format_args!("restore {}", path.display()));
            self.make_parents(path)?;
            copy_file(backup, path)?;
        } else if path.exists() {
            self.announce(format_args!("remove {}", path.display()));
            durable::remove_file(path).at(path)?;
        }
        self.journal.forget(path)?;
        backup.map(|backup| durable::remove_file(&backup).at(&backup)).transpose()?;
        Ok(true)
    }

    /// An edited file is the person's from here on, and `restore` leaves it where it is.
    pub fn give_up_if_edited(&mut self, path: &Path) -> Result<()> {
        if self.has_written(path) && self.edited(path)?.is_some() {
            self.say(format_args!("keep {}, which was edited", path.display()));
            self.journal.forget(path)?;
        }
        Ok(())
    }

    /// True if something else has taken the file over since we changed it.
    fn leave_in_store(&self, path: &Path) -> bool {
        let Some(store) = store_of(path) else { return false };
        self.say(format_args!("leave {}, which leads into {store}", path.display()));
        true
    }

    pub fn restore_everything(&mut self) -> Result<()> {
        for path in self.journal.files.keys().cloned().collect::<Vec<PathBuf>>() {
            self.restore(&path)?;
        }
        // A directory that has gained other files is not removed.
        let directories = self.journal.directories.iter().rev().filter(|it| store_of(it).is_none());
        directories.for_each(|directory| drop(fs::remove_dir(directory)));
        for user in self.journal.users.iter().filter(|user| user_exists(user)) {
            self.run("userdel", &[user])?;
        }
        for group in self.journal.groups.iter().filter_map(|name| Group::from_name(name).ok()?) {
            if group.mem.is_empty() {
                self.run("groupdel", &[&group.name])?;
            } else {
                self.say(format_args!("keep the group {}, which has members", group.name));
            }
        }
        std::mem::take(&mut self.journal).discard()
    }

    pub fn add_group(&mut self, name: &str) -> Result<()> {
        if Group::from_name(name)?.is_some() {
            return Ok(());
        }
        if !self.dry_run {
            self.journal.groups.push(name.to_owned());
            self.journal.save()?;
        }
        self.run("groupadd", &["--system", "--", name])
    }

    /// Adds accounts with no login, until the group has `total` members.
    pub fn add_build_users(&mut self, group: &Group, prefix: &str, total: usize) -> Result<()> {
        let (count, group) = (total.saturating_sub(group.mem.len()), &group.name);
        if count == 0
            || !self.announce(format_args!("add {count} build users to the group {group}"))
        {
            return Ok(());
        }
        let mut command = Command::new("systemd-sysusers");
        command.arg("--inline");
        let names = (1u32..).map(|number| format!("{prefix}-extra{number}"));
        for name in names.filter(|name| !user_exists(name)).take(count) {
            command.arg(format!("u {name} -:{group} \"Build user\" /var/empty"));
            command.arg(format!("m {name} {group}"));
            self.journal.users.push(name);
        }
        self.journal.save()?;
        output_of(&mut command).map(drop)
    }

    pub fn restart_if_active(&self, unit: &str) -> Result<()> {
        if is_active(unit) { self.systemctl(&["restart", unit]) } else { Ok(()) }
    }

    pub fn systemctl(&self, arguments: &[&str]) -> Result<()> {
        self.run("systemctl", arguments)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<()> {
        if self.announce(format_args!("run {program} {}", arguments.join(" "))) {
            output_of(Command::new(program).args(arguments))?;
        }
        Ok(())
    }

    pub fn say(&self, line: std::fmt::Arguments<'_>) {
        if !self.is_silent {
            print_line!("{line}");
        }
    }

    /// True if it is really to be done.
    fn announce(&self, action: std::fmt::Arguments<'_>) -> bool {
        self.say(format_args!("{}{action}", if self.dry_run { "would " } else { "" }));
        !self.dry_run
    }

    fn make_parents(&mut self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent().filter(|parent| !parent.exists()) else { return Ok(()) };
        let missing: Vec<&Path> = parent.ancestors().take_while(|it| !it.exists()).collect();
        self.journal.directories.extend(missing.into_iter().rev().map(Path::to_owned));
        self.journal.save()?;
        Ok(durable::make_directory(parent, 0o755).at(parent)?)
    }
}

fn user_exists(name: &str) -> bool {
    matches!(User::from_name(name), Ok(Some(_)))
}

/// Keeps the file's mode and owner, and a link that leads to it.
fn rewrite(path: &Path, contents: &[u8]) -> Result<()> {
    let real = real_path(path);
    let before = real.metadata().ok();
    let mode = before.as_ref().map_or(0o644, |file| file.mode() & 0o7777);
    let owner = before.map(|file| (file.uid(), file.gid()));
    Ok(durable::replace_file(&real, contents, mode, owner).at(&real)?)
}

/// With its mode and owner.
fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let (contents, file) = (fs::read(from).at(from)?, from.metadata().at(from)?);
    let owner = Some((file.uid(), file.gid()));
    Ok(durable::replace_file(to, &contents, file.mode() & 0o7777, owner).at(to)?)
}

fn remedy_for(contents: &[u8]) -> String {
    match std::str::from_utf8(contents) {
        Ok(text) => format!("give it these lines, and run setup again:\n{}", text.trim_end()),
        Err(_) => "make it this version of the program, and run setup again".to_owned(),
    }
}

/// Whether `edited` has each line of `ours` that is no comment, in that order.
fn has_lines_of(edited: &[u8], ours: &[u8]) -> bool {
    let (edited, ours) = (String::from_utf8_lossy(edited), String::from_utf8_lossy(ours));
    let mut rest = edited.lines();
    let mut settings = ours.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    settings.all(|setting| rest.any(|line| line == setting))
}

/// Removes the last `text` from `contents`. A line break that we put before it stays if the user's
/// own lines now follow.
fn without(mut contents: Vec<u8>, text: &str) -> Vec<u8> {
    let text =
        if contents.ends_with(text.as_bytes()) { text } else { text.trim_start_matches('\n') };
    if let Some(start) = memchr::memmem::rfind(&contents, text.as_bytes()) {
        contents.drain(start..start + text.len());
    }
    contents
}

#[cfg(test)]
mod tests;
