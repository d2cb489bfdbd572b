//! A cgroup beneath our own, which gives a peer as much memory as the agent is offered.

use std::fs;
use std::path::PathBuf;

pub struct Limit {
    directory: PathBuf,
    is_v1: bool,
}

impl Limit {
    /// On cgroup v2 our own must be delegated, with the memory controller enabled for its children.
    pub fn new(mebibytes: u64) -> Self {
        let memberships = procfs::process::Process::myself().unwrap().cgroups().unwrap().0;
        let v1 = memberships.iter().find(|it| it.controllers.iter().any(|name| name == "memory"));
        let (top, own) = v1.map_or(("", memberships.last().unwrap()), |own| ("/memory", own));
        let directory =
            format!("/sys/fs/cgroup{top}{}/packages-{}", own.pathname, std::process::id());
        let limit = Self { directory: directory.into(), is_v1: v1.is_some() };
        fs::create_dir(&limit.directory).expect("we may make a cgroup beneath our own");
        fs::write(limit.file("memory.limit_in_bytes", "memory.max"), format!("{mebibytes}M"))
            .unwrap();
        let _ = fs::write(limit.file("memory.swappiness", "memory.swap.max"), "0");
        limit
    }

    /// Words that run the rest of a command line inside it.
    pub fn launcher(&self) -> Vec<String> {
        let enter = format!("echo $$ >{}/cgroup.procs; exec \"$@\"", self.directory.display());
        ["sh", "-ec", &enter, "-"].map(str::to_owned).into()
    }

    fn file(&self, on_v1: &str, on_v2: &str) -> PathBuf {
        self.directory.join(if self.is_v1 { on_v1 } else { on_v2 })
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        test_kit::wait_until("its cgroup is empty", || fs::remove_dir(&self.directory).is_ok());
    }
}
