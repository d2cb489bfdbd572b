//! Control groups, on v2, on v1 and on hybrid hosts.
//!
//! A `Cgroup` is one place in every hierarchy that we use, so callers never ask which version they
//! have. cgroups-rs is only ever pointed at directories that we made: its own constructors also
//! write to every ancestor, and those are not ours.

mod bpf;
mod device_filter;
mod imposed;
mod limits;
mod locate;
mod members;
mod relief;
mod scope;
mod tree;
mod usage;
mod watch;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use device_filter::DeviceNumber;
pub use imposed::{Imposed, Remainder};
pub use limits::{Limits, OutOfMemory, cpu_weight};
pub use scope::{Scope, is_scope_active};
pub use tree::{Place, Tree};
pub use watch::{Alert, Watch, Watcher};

use crate::host::AtPath;

const MAX_DEPTH: &str = "15";
const MAX_DESCENDANTS: &str = "2048";

/// It has no branches where this user may use no hierarchy, and then every operation does nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// The unified branch comes last, because a frozen process runs again once it leaves that one.
    branches: Vec<Branch>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Branch {
    unified: bool,
    controllers: Vec<String>,
    mount_point: PathBuf,
    directory: PathBuf,
    /// As /proc/PID/cgroup spells it.
    name: PathBuf,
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

    fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|known| known == controller)
    }
}

/// A number from a file of `key value` lines.
fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.trim().parse().ok())
}

fn subdirectories(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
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
        let directories =
            self.tracker().map(|branch| subdirectories(&branch.directory)).unwrap_or_default();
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
        for branch in &self.branches {
            match fs::create_dir(&branch.directory) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(error).at(&branch.directory);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Also removes what the build made beneath it.
    pub fn remove(&self) -> io::Result<()> {
        let remove = |directory: &Path| match fs::remove_dir(directory) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error).at(directory),
            _ => Ok(()),
        };
        let outcomes: Vec<io::Result<()>> = self
            .branches
            .iter()
            .map(|branch| {
                remove(&branch.directory).or_else(|_| {
                    descendants(&branch.directory).iter().rev().try_for_each(|each| remove(each))
                })
            })
            .collect();
        outcomes.into_iter().collect()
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

    /// The same place in one hierarchy alone: enough to find, freeze and kill, and cheaper to make.
    fn tracker_only(&self) -> Cgroup {
        let without_limits = |branch: &Branch| Branch {
            controllers: if branch.unified { Vec::new() } else { branch.controllers.clone() },
            ..branch.clone()
        };
        Cgroup { branches: self.tracker().map(without_limits).into_iter().collect() }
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
