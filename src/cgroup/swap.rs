//! Moving a frozen build to swap.

use super::Cgroup;

impl Cgroup {
    /// Blocks until the kernel has written out what it can.
    pub fn swap_out(&self) {
        let bytes = self.memory().unwrap_or_default().resident;
        let Some(branch) = self.branch("memory") else { return };
        let (file, amount) = branch.either(("memory.reclaim", bytes), ("memory.force_empty", 0));
        // It reports an error whenever it finds less than was asked for.
        let _ = branch.write(file, &amount.to_string());
    }
}
