//! Easing a shortage of memory without killing: freezing single processes, and swapping out.

use std::io;

use super::Cgroup;

/// It has no controllers, so what is in it stays under the build's limits.
const BENCH: &str = "benched";

impl Cgroup {
    /// Freezes one of its processes, in a way that neither it nor its parent can notice.
    pub fn bench(&self, pid: u32) -> io::Result<()> {
        let bench = self.bench_cgroup().ok_or(io::ErrorKind::Unsupported)?;
        bench.create()?;
        bench.freeze()?;
        // One in a cgroup of the build's own making could not be put back there.
        let own = self
            .unified()
            .map(|branch| branch.read("cgroup.procs"))
            .transpose()?
            .unwrap_or_default();
        if own.lines().any(|line| line.parse() == Ok(pid)) {
            bench.attach_pid(pid)
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    pub fn unbench(&self, pid: u32) {
        // It cannot come back if the build has given controllers to cgroups of its own.
        if self.tracker_only().attach_pid(pid).is_err() && self.benched().contains(&pid) {
            self.bench_cgroup().inspect(|bench| drop(bench.thaw()));
        }
    }

    pub fn benched(&self) -> Vec<u32> {
        self.bench_cgroup().map(|bench| bench.members()).unwrap_or_default()
    }

    pub fn unbench_all(&self) {
        self.benched().into_iter().for_each(|pid| self.unbench(pid));
    }

    /// Blocks until the kernel has written out what it can.
    pub fn swap_out(&self, bytes: u64) {
        // It reports an error whenever it finds less than was asked for.
        let _ = self.branch("memory").map(|branch| match branch.unified {
            true => branch.write("memory.reclaim", &bytes.to_string()),
            false => branch.write("memory.force_empty", "0"),
        });
    }

    fn bench_cgroup(&self) -> Option<Cgroup> {
        self.has_unified().then(|| self.tracker_only().child(BENCH))
    }
}
