//! Control groups, on v2, on v1 and on hybrid hosts.
//!
//! A `Cgroup` has the same name in every hierarchy that we use, so callers never ask which version
//! they have.

mod bpf;
mod device_filter;
mod imposed;
mod limits;
mod locate;
mod members;
mod scope;
mod swap;
mod tree;
mod usage;
mod watch;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use imposed::{Imposed, Remainder};
pub use limits::OutOfMemory;
pub use scope::{Scope, is_scope_active};
pub use tree::{Tree, builds_in};
pub use watch::{Alert, Watch, Watcher};

use crate::host::{AtPath, unless};

const MAX_DEPTH: &str = "15";
const MAX_DESCENDANTS: &str = "2048";

/// One branch for each hierarchy. If this user may use no hierarchy there are none, and every
/// operation does nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cgroup {
    /// The unified branch comes last, because a frozen process runs again once it leaves that one.
    pub branches: Vec<Branch>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    pub unified: bool,
    pub controllers: Vec<String>,
    pub mount_point: PathBuf,
    pub directory: PathBuf,
    /// As /proc/PID/cgroup spells it.
    pub name: PathBuf,
}

impl Branch {
    fn read(&self, file: &str) -> io::Result<String> {
        let path = self.directory.join(file);
        crate::host::read_text(&path).at(&path)
    }

    fn write(&self, file: &str, value: &str) -> io::Result<()> {
        let path = self.directory.join(file);
        let mut opened = fs::File::options().write(true).open(&path).at(&path)?;
        io::Write::write_all(&mut opened, value.as_bytes()).at(&path)
    }

    fn number(&self, file: &str) -> Option<u64> {
        self.read(file).ok()?.trim().parse().ok()
    }

    fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|known| known == controller)
    }

    fn either<T>(&self, on_v2: T, on_v1: T) -> T {
        if self.unified { on_v2 } else { on_v1 }
    }

    /// Reads which controllers a v2 cgroup has. Those of a v1 hierarchy never change.
    fn learn_controllers(&mut self) {
        if self.unified {
            let names = self.read("cgroup.controllers").unwrap_or_default();
            self.controllers = names.split_whitespace().map(str::to_owned).collect();
        }
    }
}

/// A number from a file of `key value` lines.
fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.trim().parse().ok())
}

fn subdirectories(directory: &Path) -> Vec<PathBuf> {
    // Each one adds a link to it. Most cgroups have none, and listing their many files is slow.
    if directory.metadata().is_ok_and(|found| found.nlink() == 2) {
        return Vec::new();
    }
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|it| it.path())
        .collect()
}

/// `directory` and all beneath it, parents first. A loop, since a build may nest its own deeply.
fn descendants(directory: &Path) -> Vec<PathBuf> {
    let mut found: Vec<PathBuf> = vec![directory.to_owned()];
    let mut visited: usize = 0;
    while let Some(next) = found.get(visited) {
        found.extend(subdirectories(next));
        visited += 1;
    }
    found
}

impl Cgroup {
    pub fn child(&self, name: impl AsRef<Path>) -> Cgroup {
        let descend = |branch: &Branch| Branch {
            directory: branch.directory.join(&name),
            name: branch.name.join(&name),
            ..branch.clone()
        };
        Cgroup { branches: self.branches.iter().map(descend).collect() }
    }

    pub fn children(&self) -> Vec<(String, Cgroup)> {
        let directories = self.directory().map(subdirectories).unwrap_or_default();
        let names = directories.iter().filter_map(|directory| directory.file_name()?.to_str());
        names.map(|name| (name.to_owned(), self.child(name))).collect()
    }

    pub fn is_usable(&self) -> bool {
        !self.branches.is_empty()
    }

    pub fn exists(&self) -> bool {
        self.is_usable() && self.branches.iter().all(|branch| branch.directory.is_dir())
    }

    pub fn has(&self, controller: &str) -> bool {
        self.branch(controller).is_some()
    }

    pub fn has_unified(&self) -> bool {
        self.unified().is_some()
    }

    pub fn directory(&self) -> Option<&Path> {
        self.tracker().map(|branch| branch.directory.as_path())
    }

    pub fn create(&self) -> io::Result<()> {
        let create = |path| unless(io::ErrorKind::AlreadyExists, fs::create_dir(path)).at(path);
        self.branches.iter().try_for_each(|branch| create(&branch.directory))
    }

    /// Also removes what the build made beneath it.
    pub fn remove(&self) -> io::Result<()> {
        let remove = |it: &PathBuf| unless(io::ErrorKind::NotFound, fs::remove_dir(it)).at(it);
        let mut outcome = Ok(());
        for Branch { directory, .. } in &self.branches {
            let deepest_first = |_| descendants(directory).iter().rev().try_for_each(remove);
            outcome = outcome.and(remove(directory).or_else(deepest_first));
        }
        outcome
    }

    /// Lets a user make cgroups beneath this one, and move processes between those.
    pub fn delegate_to(&self, uid: u32, gid: u32) -> io::Result<()> {
        let Some(branch) = self.unified() else { return Ok(()) };
        for file in ["", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"] {
            let path = branch.directory.join(file);
            std::os::unix::fs::chown(&path, Some(uid), Some(gid)).at(&path)?;
        }
        Ok(())
    }

    /// Bounds what a build can make beneath it, all of which we must walk and remove.
    pub fn limit_nesting(&self) -> io::Result<()> {
        let Some(branch) = self.unified() else { return Ok(()) };
        branch.write("cgroup.max.depth", MAX_DEPTH)?;
        branch.write("cgroup.max.descendants", MAX_DESCENDANTS)
    }

    /// This cgroup in one hierarchy alone: enough to find, freeze and kill, and cheaper to make.
    fn tracker_only(&self) -> Cgroup {
        let mut tracker = self.tracker().cloned();
        tracker.iter_mut().filter(|it| it.unified).for_each(|it| it.controllers.clear());
        Cgroup { branches: Vec::from_iter(tracker) }
    }

    fn tracker(&self) -> Option<&Branch> {
        self.branches.last()
    }

    fn unified(&self) -> Option<&Branch> {
        self.tracker().filter(|branch| branch.unified)
    }

    fn branch(&self, controller: &str) -> Option<&Branch> {
        self.branches.iter().find(|branch| branch.has(controller))
    }

    /// From the controller's file for this version.
    fn number(&self, controller: &str, on_v2: &str, on_v1: &str) -> Option<u64> {
        self.branch(controller).and_then(|branch| branch.number(branch.either(on_v2, on_v1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_keyed() {
        governor::fuzz::text(&["oom_kill 3\noom 2\n"], |text| {
            keyed(text, "oom")
                .inspect(|_| assert!(text.lines().any(|it| it.starts_with("oom "))))
                .is_some()
        });
    }
}
