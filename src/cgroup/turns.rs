//! Easing a shortage of memory without killing: freezing single processes, and swapping out.

use std::collections::BTreeSet;
use std::io;

use super::Cgroup;

/// It has no controllers, so what is in it stays under the build's limits. An agent that takes over
/// from another must find it by this name.
const FROZEN_PART: &str = "benched";

impl Cgroup {
    /// Freezes these of its processes and thaws the others, in a way that no parent can notice.
    /// One that cannot be frozen has most likely just ended.
    pub fn freeze_only(&self, wanted: &BTreeSet<u32>) {
        let (part, frozen) = (self.frozen_part(), self.frozen_processes());
        wanted.difference(&frozen).for_each(|pid| drop(self.freeze_process(*pid)));
        for pid in frozen.difference(wanted) {
            // It cannot come back if the build has given controllers to cgroups of its own.
            if self.tracker_only().attach_pid(*pid).is_err() && part.holds(*pid) {
                let _ = part.set_frozen(false);
            }
        }
    }

    pub fn frozen_processes(&self) -> BTreeSet<u32> {
        self.frozen_part().members().into_iter().collect()
    }

    /// Blocks until the kernel has written out what it can.
    pub fn swap_out(&self) {
        let bytes = self.memory().unwrap_or_default().resident;
        let Some(branch) = self.branch("memory") else { return };
        let (file, amount) = branch.either(("memory.reclaim", bytes), ("memory.force_empty", 0));
        // It reports an error whenever it finds less than was asked for.
        let _ = branch.write(file, &amount.to_string());
    }

    fn freeze_process(&self, pid: u32) -> io::Result<()> {
        let own = self.unified().ok_or(io::ErrorKind::Unsupported)?.read("cgroup.procs")?;
        // One in a cgroup of the build's own making could not be put back there.
        own.lines().find(|line| line.parse() == Ok(pid)).ok_or(io::ErrorKind::NotFound)?;
        let part = self.frozen_part();
        part.create()?;
        part.set_frozen(true)?;
        part.attach_pid(pid)
    }

    fn frozen_part(&self) -> Cgroup {
        self.tracker_only().child(FROZEN_PART)
    }
}
