//! Offering this program to Nix as its `build-hook`.

use std::fs;
use std::io;
use std::path::Path;

use tracing::warn;

use super::Agent;

/// Called by this name, the program is the hook. Nix 2.8 can give a hook no arguments.
pub const BUILD_HOOK: &str = "build-hook";

impl Agent {
    /// The line for nix.conf, if there is to be one.
    pub(super) fn build_hook_setting(&self) -> String {
        let link = self.settings.paths.directory.join(BUILD_HOOK);
        // It is linked even when it is not wanted, for a daemon that has the older settings.
        match link_to_this_program(&link) {
            _ if !self.settings.config.nix_build_hook => String::new(),
            Ok(()) => format!("build-hook = {}\n", link.display()),
            Err(error) => {
                warn!("cannot make {}, so Nix keeps its own hook: {error}", link.display());
                String::new()
            }
        }
    }
}

fn link_to_this_program(link: &Path) -> io::Result<()> {
    let (program, draft) = (std::env::current_exe()?, link.with_extension("new"));
    // After an upgrade our own path reads as deleted, and the link leads to the new program.
    if !program.exists() && link.exists() {
        return Ok(());
    }
    let _ = fs::remove_file(&draft);
    std::os::unix::fs::symlink(program, &draft)?;
    fs::rename(draft, link)
}
