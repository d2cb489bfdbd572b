//! Finding a process's cgroups, and the limits around them.

use std::io;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroup, ProcessCGroups};
use rustix::fs::{Access, access, getxattr};

use super::{Branch, Cgroup};

/// systemd's own hierarchy is among them so that it counts a build to our scope and no other unit.
const V1_CONTROLLERS: [&str; 6] = ["cpu", "cpuset", "memory", "devices", "pids", "name=systemd"];

fn memberships(pid: u32) -> io::Result<Vec<ProcessCGroup>> {
    let text = crate::host::read_text(format!("/proc/{pid}/cgroup"))?;
    Ok(ProcessCGroups::from_buf_read(text.as_bytes()).map_err(io::Error::other)?.0)
}

fn locate(membership: &ProcessCGroup, mounts: &[MountInfo]) -> Option<Branch> {
    let unified = membership.hierarchy == 0;
    let has_option = |mount: &MountInfo, option: &str| match option.split_once('=') {
        Some((key, value)) => mount.super_options.get(key) == Some(&Some(value.to_owned())),
        None => mount.super_options.contains_key(option),
    };
    let serves = |mount: &&MountInfo| match membership.controllers.first() {
        Some(controller) if !unified => mount.fs_type == "cgroup" && has_option(mount, controller),
        _ => mount.fs_type == "cgroup2",
    };
    let name = Path::new(&membership.pathname);
    mounts.iter().filter(serves).find_map(|mount| {
        let below_mount =
            name.strip_prefix(&mount.root).ok().filter(|rest| !rest.starts_with(".."))?;
        Some(Branch {
            unified,
            controllers: membership.controllers.clone(),
            directory: mount.mount_point.join(below_mount).components().collect(),
            mount_point: mount.mount_point.clone(),
            name: name.to_owned(),
        })
    })
}

impl Cgroup {
    pub fn of_process(pid: u32) -> io::Result<Cgroup> {
        // A host can have hundreds of mounts, and parsing each is slow.
        let all = crate::host::read_text("/proc/self/mountinfo")?;
        let lines = all.lines().filter(|line| line.contains(" - cgroup"));
        let mounts: Vec<MountInfo> = lines.flat_map(MountInfo::from_line).collect();
        let mut branches: Vec<Branch> =
            memberships(pid)?.iter().filter_map(|membership| locate(membership, &mounts)).collect();
        branches.retain(|it| it.unified || V1_CONTROLLERS.iter().any(|name| it.has(name)));
        branches.sort_by_key(|branch| branch.unified);
        branches.iter_mut().for_each(Branch::learn_controllers);
        Ok(Cgroup { branches })
    }

    /// The cgroup with this name in each of the same hierarchies.
    pub fn at(&self, name: &Path) -> Cgroup {
        let relative = name.strip_prefix("/").unwrap_or(name);
        let mut cgroup = self.clone();
        for branch in &mut cgroup.branches {
            (branch.directory, branch.name) = (branch.mount_point.join(relative), name.to_owned());
            branch.learn_controllers();
        }
        cgroup
    }

    pub fn writable(mut self) -> Cgroup {
        self.branches.retain(|branch| access(&branch.directory, Access::WRITE_OK).is_ok());
        self
    }

    /// Whether the process, or thread, is in this cgroup or beneath it.
    pub fn holds(&self, pid: u32) -> bool {
        self.path_to(pid).is_some()
    }

    /// The way down from this cgroup to that of the process.
    pub(super) fn path_to(&self, pid: u32) -> Option<PathBuf> {
        let tracker = self.tracker()?;
        let same_hierarchy = |it: &ProcessCGroup| {
            tracker.either(it.hierarchy == 0, it.controllers == tracker.controllers)
        };
        let membership = memberships(pid).ok()?.into_iter().find(same_hierarchy)?;
        Path::new(&membership.pathname).strip_prefix(&tracker.name).ok().map(Path::to_owned)
    }

    /// Whether systemd has delegated it. In any other unit's cgroup, systemd would answer one
    /// build's out-of-memory kill by stopping the whole unit.
    pub fn is_delegated(&self) -> bool {
        let Some(branch) = self.unified() else { return false };
        let is_marked = |mark: &str| getxattr(&branch.directory, mark, &mut [0u8; 8][..]).is_ok();
        is_marked("user.delegate") || is_marked("trusted.delegate")
    }

    /// Whether systemd counts it to a user who has logged in.
    pub fn is_a_users(&self) -> bool {
        self.branches.iter().any(|branch| branch.name.starts_with("/user.slice"))
    }

    /// The slice of the system unit that it belongs to.
    pub fn slice(&self) -> Option<String> {
        let systemd = self.unified().or(self.branch("name=systemd"))?;
        let units = systemd.name.iter().skip(1).filter_map(|part| part.to_str());
        units.take_while(|unit| unit.ends_with(".slice")).last().map(str::to_owned)
    }

    /// The least memory limit of this cgroup and those above it.
    pub fn memory_bound(&self) -> Option<u64> {
        let branch = self.branch("memory")?;
        let file = branch.memory_limit_file();
        least_above(branch, |directory| number_in(&directory.join(file), 0))
    }

    /// The least CPU quota of this cgroup and those above it, in whole cores.
    pub fn cpu_bound(&self) -> Option<u64> {
        let branch = self.branch("cpu").or(self.unified())?;
        let (quota_file, period_file, period_field) =
            branch.either(("cpu.max", "cpu.max", 1), ("cpu.cfs_quota_us", "cpu.cfs_period_us", 0));
        least_above(branch, |directory| {
            let quota = number_in(&directory.join(quota_file), 0)?;
            Some(quota.checked_div(number_in(&directory.join(period_file), period_field)?)?.max(1))
        })
    }
}

fn least_above(branch: &Branch, limit_of: impl Fn(&Path) -> Option<u64>) -> Option<u64> {
    let above = branch.directory.ancestors().take_while(|it| it.starts_with(&branch.mount_point));
    above.filter_map(limit_of).min()
}

/// Nothing for `max` and -1, which mean no limit.
fn number_in(file: &Path, field: usize) -> Option<u64> {
    std::fs::read_to_string(file).ok()?.split_whitespace().nth(field)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use procfs::process::MountInfos;

    use super::*;

    #[test]
    fn a_hierarchy_is_found_however_it_is_mounted() {
        let MountInfos(mounts) = MountInfos::from_buf_read(
            &b"30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
               31 25 0:27 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd\n\
               32 25 0:28 /box /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"[..],
        )
        .unwrap();
        let directory = |line: &str| {
            let memberships = ProcessCGroups::from_buf_read(line.as_bytes()).unwrap();
            locate(&memberships.0[0], &mounts).map(|branch| branch.directory.display().to_string())
        };
        assert_eq!(directory("0::/a.slice").unwrap(), "/sys/fs/cgroup/unified/a.slice");
        assert_eq!(directory("1:name=systemd:/").unwrap(), "/sys/fs/cgroup/systemd");
        assert_eq!(directory("2:cpu,cpuacct:/box/a").unwrap(), "/sys/fs/cgroup/cpu,cpuacct/a");
        assert_eq!(directory("2:cpu,cpuacct:/other"), None);
        assert_eq!(directory("0::/../outside"), None);
        assert_eq!(directory("3:memory:/"), None);
    }
}
