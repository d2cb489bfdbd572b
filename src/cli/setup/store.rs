//! Where a path really leads, since nothing in the store of Nix or Guix may be changed.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// As in the kernel.
const MOST_LINKS: usize = 40;

/// With every link followed, though the end need not exist.
pub fn real_path(path: &Path) -> PathBuf {
    follow(path, &mut { MOST_LINKS })
}

fn follow(path: &Path, links_left: &mut usize) -> PathBuf {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return path.canonicalize().unwrap_or(path.to_owned());
    };
    let parent = follow(parent, links_left);
    match parent.join(name).read_link() {
        Ok(target) if *links_left > 0 => {
            *links_left -= 1;
            follow(&parent.join(target), links_left)
        }
        _ => parent.join(name),
    }
}

/// The store that has the file, or the directory in which the file would be replaced.
pub fn store_of(path: &Path) -> Option<&'static str> {
    let paths = [real_path(path), real_path(path.parent()?)];
    let has = |store: PathBuf| paths.iter().any(|path| path.starts_with(&store));
    crate::host::STORES.into_iter().find(|store| has(real_path(Path::new(store))))
}

/// Fails if `path` leads into a store. `remedy` says what to change in the configuration that put
/// it there.
pub fn ensure_outside(path: &Path, remedy: &str) -> Result<()> {
    let Some(store) = store_of(path) else { return Ok(()) };
    let path = path.display();
    bail!("{path} leads into {store}, so nothing was changed; where it is configured, {remedy}")
}
