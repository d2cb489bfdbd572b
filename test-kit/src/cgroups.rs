//! The kernel's own account of cgroups, to hold against the agent's.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use crate::harness::Guest;

const ROOT: &str = "/sys/fs/cgroup";
const BUILDS_SCOPE: &str = "buildgovernor.slice/buildgovernor-builds.scope";

/// Every cgroup of every hierarchy.
pub fn all() -> Vec<PathBuf> {
    descendants(Path::new(ROOT))
}

/// The cgroups of single builds. They are numbered, and the ones that stay are not.
pub fn of_builds() -> Vec<PathBuf> {
    let hierarchies = match Guest::here() {
        Guest::Current => vec![PathBuf::from(ROOT)],
        Guest::Old => children(Path::new(ROOT)),
    };
    let is_numbered = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.contains(|c: char| c.is_ascii_digit())
    };
    let scopes = hierarchies.iter().map(|root| root.join(BUILDS_SCOPE));
    scopes.flat_map(|scope| descendants(&scope)).filter(is_numbered).collect()
}

/// The most memory that all builds together have had since this was made, page cache included.
pub struct Peak(fs::File);

impl Peak {
    pub fn from_now() -> Peak {
        let (hierarchy, file) = match Guest::here() {
            Guest::Current => ("", "memory.peak"),
            Guest::Old => ("/memory", "memory.max_usage_in_bytes"),
        };
        let path = format!("{ROOT}{hierarchy}/{BUILDS_SCOPE}/buildgovernor/builds/{file}");
        let file = fs::File::options().read(true).write(true).open(path).unwrap();
        file.write_at(b"0", 0).unwrap();
        Peak(file)
    }

    pub fn bytes(self) -> u64 {
        std::io::read_to_string(self.0).unwrap().trim().parse().unwrap()
    }
}

/// Its place in the unified hierarchy. Empty once it has gone.
pub fn of_process(pid: Pid) -> String {
    let all =
        fs::read_to_string(format!("/proc/{}/cgroup", pid.as_raw_nonzero())).unwrap_or_default();
    all.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default().to_owned()
}

/// The tightest memory limit around a process, in bytes.
pub fn memory_limit(pid: Pid) -> Option<u64> {
    let (prefix, hierarchy, file) = match Guest::here() {
        Guest::Current => ("0::", "", "memory.max"),
        Guest::Old => (":memory:", "/memory", "memory.limit_in_bytes"),
    };
    let membership = fs::read_to_string(format!("/proc/{}/cgroup", pid.as_raw_nonzero())).unwrap();
    let (_, path) = membership.lines().find_map(|line| line.split_once(prefix))?;
    Path::new(&format!("{ROOT}{hierarchy}{path}"))
        .ancestors()
        .filter_map(|cgroup| fs::read_to_string(cgroup.join(file)).ok()?.trim().parse().ok())
        .min()
}

fn children(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect()
}

fn descendants(directory: &Path) -> Vec<PathBuf> {
    let mut found = children(directory);
    for child in found.clone() {
        found.extend(descendants(&child));
    }
    found
}
