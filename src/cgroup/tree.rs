//! The agent's subtree.
//!
//! ```text
//! supervisor/           the gate with its stand-in, and a private agent with its command
//! lobby/ID/             a sandbox that is being set up, or is frozen while it waits
//! builds/
//!   ID/                 a build that declares mem
//!   elastic/            the pool, limited to what those leave of the offer
//!     ID/               a build that does not
//! ```
//!
//! If a build's daemon is in a cgroup that has limits, there is a copy of that cgroup between
//! `builds` or `elastic` and the build, named like `@system.slice:nix-daemon.service`.
//!
//! The lobby is outside the limits because a full host has no memory to give a sandbox that only
//! waits. `builds` has no limit of its own: files that a finished build left in a tmpfs stay charged
//! to it, and would come out of the next build's guarantee.

use std::io;
use std::path::{Path, PathBuf};

use governor::{Location, Record};

use super::imposed::{IO_FILE, limit_in};
use super::{Branch, Cgroup};
use crate::host::Process;

const V2_CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
/// Against 100 for the cgroups beside ours, so that builds give way to other work.
const BACKGROUND_WEIGHT: u64 = 20;
const POOL: &str = "elastic";
const COPY_PREFIX: char = '@';

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree {
    /// The highest cgroup that we write to.
    pub given: Cgroup,
    pub root: Cgroup,
}

impl Tree {
    /// Makes the subtree `name` in `given`, or completes the one that is there. `residents` move
    /// into it, because v2 lets a cgroup have either processes or limited children.
    pub fn establish(given: Cgroup, name: &str, residents: &[&Process]) -> io::Result<Tree> {
        let mut tree = Tree { root: given.child(name), given };
        tree.root.create()?;
        if let Some(branch) = tree.root.branch("cpuset").filter(|branch| !branch.unified) {
            inherit_cpuset(branch)?;
        }
        residents.iter().try_for_each(|process| tree.lodge(process))?;
        tree.given.enable_controllers();
        tree.root.enable_controllers();
        for mut cgroup in [tree.builds(), tree.pool()] {
            cgroup.create()?;
            cgroup.enable_controllers();
        }
        tree.root.set_cpu_weight(BACKGROUND_WEIGHT)?;
        // The file is there only if the host weighs I/O at this level.
        let _ = tree.root.unified().map(|it| it.write("io.weight", &BACKGROUND_WEIGHT.to_string()));
        tree.lobby().create()?;
        Ok(tree)
    }

    /// False if `establish` was cut short, since it makes the lobby last.
    pub fn is_whole(&self) -> bool {
        self.root.exists() && self.lobby().exists()
    }

    pub fn lodge(&self, process: &Process) -> io::Result<()> {
        self.supervisor().create()?;
        self.supervisor().attach(process)
    }

    pub fn supervisor(&self) -> Cgroup {
        self.root.child("supervisor")
    }

    pub fn builds(&self) -> Cgroup {
        self.root.child("builds")
    }

    pub fn pool(&self) -> Cgroup {
        self.builds().child(POOL)
    }

    pub fn lobby(&self) -> Cgroup {
        self.root.child("lobby").tracker_only()
    }

    /// It is not usable if the build has none of ours.
    pub fn cgroup_of(&self, record: &Record) -> Cgroup {
        let copy = |location| self.copy(location, &record.origin.daemon_limits.cgroups);
        record.location().map(copy).unwrap_or_default().child(record.origin.id.to_string())
    }

    pub fn lobby_of(&self, id: u64) -> Cgroup {
        self.lobby().child(id.to_string())
    }

    /// The copy of the last of the cgroups `copied`, which lies within the copies of the others.
    pub fn copy(&self, location: Location, copied: &[PathBuf]) -> Cgroup {
        let top = match location {
            Location::Lobby => return self.lobby(),
            Location::Own => self.builds(),
            Location::Pool => self.pool(),
            Location::Daemon => Cgroup::default(),
        };
        copied.iter().fold(top, |parent, name| parent.child(name_of_copy(name)))
    }

    /// Makes the cgroups for the copies of `copied`. Their limits are written later.
    pub fn make_copies(&self, location: Location, copied: &[PathBuf]) -> io::Result<()> {
        let mut above: Vec<Cgroup> = vec![self.given.clone(), self.root.clone(), self.builds()];
        for (depth, name) in copied.iter().enumerate() {
            above.push(self.copy(location, &copied[..depth]));
            let mut copy = self.copy(location, &copied[..=depth]);
            copy.create()?;
            copy.enable_controllers();
            // The `io` controller has a cost, so it is enabled only to copy a limit.
            if self.root.at(name).unified().and_then(|it| limit_in(it, IO_FILE)).is_some() {
                let mut branches = above.iter().filter_map(Cgroup::unified);
                branches.try_for_each(|branch| branch.write("cgroup.subtree_control", "+io"))?;
            }
        }
        Ok(())
    }

    pub fn remove_empty_copies(&self) {
        let all = [self.builds(), self.pool()].into_iter().flat_map(with_copies);
        for copy in all.rev().filter(|cgroup| cgroup.is_copy() && cgroup.children().is_empty()) {
            let _ = copy.remove();
        }
    }

    /// The cgroup of every build, as the kernel has them.
    pub fn build_cgroups(&self) -> Vec<(u64, Cgroup)> {
        [self.lobby(), self.builds(), self.pool()].into_iter().flat_map(builds_in).collect()
    }

    /// The build that a process, or thread, belongs to.
    pub fn build_of(&self, pid: u32) -> Option<u64> {
        let path = self.root.path_to(pid)?;
        let mut parts = path.iter().filter_map(|part| part.to_str());
        parts.next().filter(|top| ["lobby", "builds"].contains(top))?;
        parts.find(|part| *part != POOL && !part.starts_with(COPY_PREFIX))?.parse().ok()
    }

    /// Removes the subtree once its builds are gone. Its residents move back.
    pub fn dismantle(&self) -> io::Result<()> {
        self.builds().remove()?;
        self.lobby().remove()?;
        if self.root.is_populated() {
            self.root.disable_controllers()?;
            self.given.disable_controllers()?;
            self.given.take_all_from(&self.root)?;
        }
        self.root.remove()
    }
}

fn name_of_copy(original: &Path) -> String {
    format!("{COPY_PREFIX}{}", original.to_string_lossy().trim_start_matches('/').replace('/', ":"))
}

/// `top` and the copies beneath it, parents first.
fn with_copies(top: Cgroup) -> Vec<Cgroup> {
    let copies = top.children().into_iter().map(|(_, child)| child).filter(Cgroup::is_copy);
    [top].into_iter().chain(copies.flat_map(with_copies)).collect()
}

pub fn builds_in(top: Cgroup) -> impl Iterator<Item = (u64, Cgroup)> {
    let children = with_copies(top).into_iter().flat_map(|parent| parent.children());
    children.filter_map(|(name, cgroup)| Some((name.parse().ok()?, cgroup)))
}

impl Cgroup {
    fn is_copy(&self) -> bool {
        let name = self.directory().and_then(Path::file_name);
        name.is_some_and(|name| name.to_string_lossy().starts_with(COPY_PREFIX))
    }

    /// Hands controllers down to the children, and forgets those that it may not.
    fn enable_controllers(&mut self) {
        self.branches.iter_mut().for_each(Branch::learn_controllers);
        let must_be_vacated = self.must_be_vacated();
        let Some(branch) = self.branches.last_mut().filter(|it| it.unified) else { return };
        let may_enable =
            !must_be_vacated || branch.read("cgroup.procs").is_ok_and(|it| it.is_empty());
        let enable = |names: &[&str]| {
            branch.write("cgroup.subtree_control", &format!("+{}", names.join(" +"))).is_ok()
        };
        let mut wanted = Vec::from(V2_CONTROLLERS);
        wanted.retain(|name| may_enable && branch.has(name));
        // Each write is slow, but the kernel refuses all of one if it refuses a part.
        if !wanted.is_empty() && !enable(&wanted) {
            wanted.retain(|name| enable(&[name]));
        }
        branch.controllers = wanted.into_iter().map(str::to_owned).collect();
    }

    /// Undoes `enable_controllers`, so that processes may live here again.
    fn disable_controllers(&self) -> io::Result<()> {
        let Some(branch) = self.unified() else { return Ok(()) };
        let disable = |name: &str| branch.write("cgroup.subtree_control", &format!("-{name}"));
        branch.read("cgroup.subtree_control")?.split_whitespace().try_for_each(disable)
    }

    /// Whether v2's rule against processes beside limited children keeps us from setting limits
    /// beneath it. Only the real root, which has no type, is exempt.
    pub fn must_be_vacated(&self) -> bool {
        self.branch("memory").is_none_or(|branch| branch.unified)
            && self.unified().is_some_and(|branch| branch.read("cgroup.type").is_ok())
    }
}

/// A new v1 CPU set is empty and admits no process.
fn inherit_cpuset(branch: &Branch) -> io::Result<()> {
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if branch.read(file)?.trim().is_empty() {
            branch.write(file, &branch.read(&format!("../{file}"))?)?;
        }
    }
    branch.write("cgroup.clone_children", "1")
}
