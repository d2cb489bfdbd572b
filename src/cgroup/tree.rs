//! The agent's subtree.
//!
//! ```text
//! supervisor/           the gate with its stand-in, and a private agent with its command
//! lobby/ID/             a sandbox that is being set up, or is frozen while it waits
//! builds/
//!   ID/                 a build that declares mem
//!   elastic/            limited to what those leave of the offer
//!     ID/               a build that does not
//!       benched/        those of its processes that are frozen for want of memory
//! ```
//!
//! The lobby is outside the limits because a full host has no memory to give a sandbox that only
//! waits. `builds` has no limit of its own: files that a finished build left in a tmpfs stay charged
//! to it, and would come out of the next build's guarantee.

use std::io;

use serde::{Deserialize, Serialize};

use super::{Branch, Cgroup};
use crate::host::Process;

const V2_CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
/// Against 100 for the cgroups beside ours, so that builds give way to other work.
const BACKGROUND_WEIGHT: u64 = 20;
const ELASTIC: &str = "elastic";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Lobby,
    /// Directly under `builds`.
    Own,
    Pool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    /// The highest cgroup that we write to.
    given: Cgroup,
    root: Cgroup,
}

impl Tree {
    /// Makes the subtree `name` in `given`, or completes the one that is there. `residents` move
    /// into it, because v2 lets a cgroup have either processes or limited children.
    pub fn establish(given: Cgroup, name: &str, residents: &[&Process]) -> io::Result<Tree> {
        let mut tree = Tree { root: given.child(name), given };
        tree.root.create()?;
        tree.root
            .branches
            .iter()
            .filter(|branch| !branch.unified && branch.has("cpuset"))
            .try_for_each(inherit_cpuset)?;
        for process in residents {
            tree.lodge(process)?;
        }
        for cgroup in [&mut tree.given, &mut tree.root] {
            cgroup.enable_controllers();
        }
        for mut cgroup in [tree.builds(), tree.pool()] {
            cgroup.create()?;
            cgroup.enable_controllers();
        }
        tree.root.set_cpu_weight(BACKGROUND_WEIGHT)?;
        // The file is there only if the host weighs I/O at this level.
        let _ = tree
            .root
            .unified()
            .map(|branch| branch.write("io.weight", &BACKGROUND_WEIGHT.to_string()));
        tree.lobby().create()?;
        Ok(tree)
    }

    /// False if `establish` was cut short, since it makes the lobby last.
    pub fn is_whole(&self) -> bool {
        self.root.exists() && self.lobby().exists()
    }

    pub fn lodge(&self, process: &Process) -> io::Result<()> {
        let supervisor = self.supervisor();
        supervisor.create()?;
        supervisor.attach(process)
    }

    pub fn root(&self) -> &Cgroup {
        &self.root
    }

    pub fn supervisor(&self) -> Cgroup {
        self.root.child("supervisor")
    }

    pub fn builds(&self) -> Cgroup {
        self.root.child("builds")
    }

    pub fn pool(&self) -> Cgroup {
        self.builds().child(ELASTIC)
    }

    pub fn lobby(&self) -> Cgroup {
        self.root.child("lobby").tracker_only()
    }

    pub fn cgroup(&self, place: Place, id: u64) -> Cgroup {
        let parent = match place {
            Place::Lobby => self.lobby(),
            Place::Own => self.builds(),
            Place::Pool => self.pool(),
        };
        parent.child(id.to_string())
    }

    /// The cgroup of every build, as the kernel has them.
    pub fn build_cgroups(&self) -> Vec<(u64, Cgroup)> {
        let children = [self.lobby(), self.builds(), self.pool()]
            .into_iter()
            .flat_map(|parent| parent.children());
        children.filter_map(|(name, cgroup)| Some((name.parse().ok()?, cgroup))).collect()
    }

    /// Takes down every fence, and lets every benched process go on.
    pub fn lift_relief(&self) {
        for (_, build) in self.pool().children() {
            let _ = build.limit_memory(None);
            build.unbench_all();
        }
    }

    /// Lets the running builds of the pool go on, and leaves the line as it is.
    pub fn release_pool(&self) {
        self.lift_relief();
        self.pool().children().iter().for_each(|(_, build)| drop(build.thaw()));
    }

    /// For when no agent is left to thaw anything.
    pub fn release_builds(&self) {
        self.lift_relief();
        self.build_cgroups().iter().for_each(|(_, build)| drop(build.thaw()));
    }

    /// The build that a process, or thread, belongs to.
    pub fn build_of(&self, pid: u32) -> Option<u64> {
        let path = self.root.path_to(pid)?;
        let mut parts = path.iter().filter_map(|part| part.to_str());
        parts.next().filter(|top| ["lobby", "builds"].contains(top))?;
        parts.find(|part| *part != ELASTIC)?.parse().ok()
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

impl Cgroup {
    /// Hands controllers down to the children, and forgets those that it may not.
    fn enable_controllers(&mut self) {
        self.learn_controllers();
        let may_enable = !self.must_be_vacated()
            || self.tracker().is_some_and(|branch| {
                branch.read("cgroup.procs").is_ok_and(|pids| pids.is_empty())
            });
        for branch in self.branches.iter_mut().filter(|branch| branch.unified) {
            let enabled = |controller: &&str| {
                may_enable
                    && branch.has(controller)
                    && branch.write("cgroup.subtree_control", &format!("+{controller}")).is_ok()
            };
            branch.controllers =
                V2_CONTROLLERS.into_iter().filter(enabled).map(str::to_owned).collect();
        }
    }

    /// Undoes `enable_controllers`, so that processes may live here again.
    fn disable_controllers(&self) -> io::Result<()> {
        let Some(branch) = self.unified() else { return Ok(()) };
        branch.controllers.iter().try_for_each(|controller| {
            branch.write("cgroup.subtree_control", &format!("-{controller}"))
        })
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
